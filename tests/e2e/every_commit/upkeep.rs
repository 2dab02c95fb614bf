//! What the server does by itself: idle sessions, expiry, shutdown and recovery.

use super::*;
use crate::questions::colour;

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_an_idle_session() {
    // On PostgreSQL each ping is a commit, and tells other replicas which sessions are in use.
    let server = Server::with("[cluster]\nping = '250ms'").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        rpc!(server, sessions.open_session, OpenSessionRequest { session_id: name.into(), idle_timeout: millis(50) })
            .await
            .unwrap();
        let task_id = server.spawn(named(name, colour())).await.task_id;
        // A wait would keep the session in use.
        assert_has!(
            eventually(async || server.get(&task_id).await, |task| !task.is_running()).await.stop_reason,
            "idle"
        );
        assert_eq!(told(&server, name).await, [], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_expiry() {
    let server = Server::with("[tasks]\nretention = '100ms'").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task_id = server.spawn(named(name, shell(&gate(name)))).await.task_id;
        let write = async |content: &str| {
            let arguments = json!({ "file_path": format!("{name}.txt"), "content": content });
            let arguments = arguments.as_object().cloned().map(sidework_proto::json::to_struct);
            let (session_id, request_id) = (name.into(), name.into());
            rpc!(server, tools.call_tool, CallToolRequest { session_id, request_id, name: "Write".into(), arguments })
                .await
        };
        write("first").await.unwrap();
        server.write(name, "");
        let get = async || rpc!(server, tasks.get_task, GetTaskRequest { task_id: task_id.clone() }).await.err();
        assert_eq!(eventually(get, Option::is_some).await.unwrap().reason, Reason::TaskNotFound, "{name}");
        assert!(!server.commands_with_files().contains(&task_id) && told(&server, name).await.is_empty(), "{name}");
        // The request id is taken for as long as its reply is kept.
        eventually(async || write("second").await, Result::is_ok).await.unwrap();
        let closed = rpc!(server, sessions.close_session, CloseSessionRequest { session_id: name.into() }).await;
        assert!(closed.err().is_none_or(|error| error.reason == Reason::SessionNotFound), "{name}");
        let list = async || rpc!(server, sessions.list_sessions, ListSessionsRequest {}).await.unwrap().sessions;
        eventually(list, Vec::is_empty).await;
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_shutdown() {
    let mut server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task = server.spawn(named(name, shell("exec sleep 600"))).await;
        // The server may leave before it has answered.
        let asking = tokio::spawn(rpc!(server, server.shutdown, ShutdownRequest {}));
        server.exited().await;
        asking.abort();
        faults.disarm();
        server.launch().await;
        assert_eq!(server.ended(&task.task_id).await.0.stopped_by, "shutdown", "{name}");
        assert!(!is_alive(task.process().unwrap().pid), "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Killed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_recovering_a_task_whose_caller_has_gone() {
    let server = Server::with("[tasks]\nlost_caller_grace = '50ms'").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let mut events = Box::pin(server.client.run(named(name, shell(&gate(name)))));
        let task_id = events.try_next().await.unwrap().unwrap().task.unwrap().task_id;
        server.kill("coordinator").await;
        drop(events);
        eventually(async || server.get(&task_id).await, |task| task.background).await;
        server.write(name, "");
        server.ended(&task_id).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Completed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn in_sqlite_of_setting_damaged_rows_aside() {
    let mut server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let [whole, active] = [server.spawn(colour()).await.task_id, server.spawn(colour()).await.task_id];
        let overdue = server.run(shell("true")).await.0.task_id;
        server.kill_all().await;
        let damage = "UPDATE tasks SET life = '{broken', wake_at = 0 WHERE id IN (?1, ?2)";
        server.database("coordinator").execute(damage, [&active, &overdue]).unwrap();
        server.launch().await;
        let due = "SELECT count(*) FROM tasks WHERE wake_at = 0";
        let due = async || server.database("coordinator").query_row(due, [], |row| row.get::<_, i64>(0)).unwrap();
        eventually(due, |due| *due == 0).await;
        assert_eq!(server.active().await.iter().map(|task| &task.task_id).collect::<Vec<_>>(), [&whole], "{name}");
        server.stop(&whole).await;
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn in_sqlite_of_making_the_stores() {
    let provider = Provider::start(|_| Say::text("made")).await;
    for place in ["coordinator-before", "coordinator-after", "subagent-before", "subagent-after"] {
        let (server, point) = (provider.prepare("openai", ""), format!("{place}-commit"));
        server.arm(&point);
        let server = server.launched().await;
        server.crashed(&point).await;
        assert_eq!(server.run(agent("", "go")).await.1.text, "made", "{place}");
    }
}
