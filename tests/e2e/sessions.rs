//! Sessions: closing, keeping alive, idling, and the two reminders.

use crate::prelude::*;

async fn sleeper(server: &Server, session_id: &str) -> Task {
    server
        .spawn(StartTaskRequest { session_id: session_id.into(), description: "nap".into(), ..shell("exec sleep 120") })
        .await
}

#[tokio::test]
async fn closing_stops_only_its_own_tasks_and_the_restore_reminder_tells_of_them_until_acknowledged() {
    let mut server = Server::start().await;
    let (own, other) = (sleeper(&server, "").await, sleeper(&server, "b").await);
    assert_eq!(rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap().running, []);
    let closed = server.get(&own.task_id).await;
    assert_eq!(
        (closed.status(), closed.stopped_by.as_str(), server.notified().await),
        (TaskStatus::Killed, "session_close", vec![])
    );
    assert!(!is_alive(own.process().unwrap().pid) && is_alive(other.process().unwrap().pid));

    server.restart().await;
    let open = || rpc!(server, sessions.open_session, OpenSessionRequest {});
    let first = open().await.unwrap();
    assert_has!(first.reminder, format!("{} \"nap\" (bash) was stopped", own.task_id));
    assert_eq!(open().await.unwrap(), first);
    rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids: vec![first.reminder_id] }).await.unwrap();
    assert_eq!(open().await.unwrap().reminder, "");
    let sessions = rpc!(server, sessions.list_sessions, ListSessionsRequest { limit: 1 }).await.unwrap();
    assert_eq!((sessions.sessions[0].session_id.as_str(), sessions.next_page_token.as_str()), ("b", "b"));
}

#[tokio::test]
async fn a_start_is_refused_while_its_session_closes_and_reopens_it_afterwards() {
    let server = Server::with("[tasks]\nkill_grace = '10m'").await;
    let task_id = server.spawn(shell(&format!("trap '' TERM; echo ready; {}", gate("go")))).await.task_id;
    server.printed(&task_id, "ready").await;
    let close = tokio::spawn(rpc!(server, sessions.close_session, CloseSessionRequest {}));
    eventually(async || server.get(&task_id).await, |task| task.stopping).await;
    assert_eq!(server.try_run(shell("true")).await.unwrap_err().reason, Reason::SessionClosing);
    server.write("go", "");
    assert!(close.await.unwrap().unwrap().session.unwrap().closed_at.is_some());
    server.run(shell("true")).await;
    assert_eq!(rpc!(server, sessions.list_sessions, ListSessionsRequest {}).await.unwrap().sessions[0].closed_at, None);
}

#[tokio::test]
async fn a_shutdown_stops_all_but_what_is_kept_alive() {
    let mut server = Server::start().await;
    let open = |server: &Server| {
        rpc!(
            server,
            sessions.open_session,
            OpenSessionRequest { session_id: "kept".into(), keep_alive_on_exit: Some(true) }
        )
    };
    open(&server).await.unwrap();
    let (kept, plain) = (sleeper(&server, "kept").await, sleeper(&server, "").await);
    assert_eq!(
        rpc!(server, sessions.close_session, CloseSessionRequest { session_id: "kept".into() })
            .await
            .unwrap()
            .running
            .len(),
        1
    );
    signal(server.launcher_pid(), Signal::SIGTERM);
    assert!(server.exited().await.success());
    assert!(is_alive(kept.process().unwrap().pid) && !is_alive(plain.process().unwrap().pid));

    server.launch().await;
    assert_eq!((server.get(&plain.task_id).await.stopped_by.as_str(), server.notified().await.len()), ("shutdown", 1));
    assert_has!(open(&server).await.unwrap().reminder, kept.task_id, "is still running");
    let spared = sleeper(&server, "").await;
    assert_eq!(server.cli(&["shutdown", "--keep-tasks"]).await.0, 0);
    server.exited().await;
    server.launch().await;
    assert_eq!(
        [server.stop(&spared.task_id).await.status(), server.stop(&kept.task_id).await.status()],
        [TaskStatus::Killed; 2]
    );
}

#[tokio::test]
async fn a_command_that_a_shutdown_stops_just_after_its_caller_left_is_still_notified() {
    let mut server = Server::with("[tasks]\nlost_caller_grace = '2s'").await;
    let task_id = tokio::select! {
        _ = server.run(shell("sleep 120")) => panic!("it does not end"),
        task = server.first_active("process") => task.task_id,
    };
    server.cli(&["shutdown"]).await;
    server.exited().await;
    server.launch().await;
    eventually(async || server.notified().await, |told| *told == [format!("task:{task_id}:killed")]).await;
}

#[tokio::test]
async fn an_idle_session_closes_unless_a_stream_is_open() {
    let server = Server::start().await;
    let mut streams = Vec::new();
    let mut tasks = Vec::new();
    for session_id in ["watched", "left"] {
        streams.push(
            rpc!(server, sessions.watch_notifications, WatchNotificationsRequest { session_id: session_id.into() })
                .await
                .unwrap(),
        );
        rpc!(
            server,
            sessions.open_session,
            OpenSessionRequest { session_id: session_id.into(), idle_timeout: millis(300) }
        )
        .await
        .unwrap();
        tasks.push(sleeper(&server, session_id).await.task_id);
    }
    for index in [1, 0] {
        assert!(server.get(&tasks[index]).await.is_running());
        streams.pop();
        assert_has!(
            eventually(async || server.get(&tasks[index]).await, |task| !task.is_running()).await.stop_reason,
            "idle"
        );
    }
}

#[tokio::test]
async fn the_reminder_after_a_compaction_lists_what_runs_and_is_empty_otherwise() {
    let server = Server::start().await;
    let reminder = async || rpc!(server, sessions.get_reminder, GetReminderRequest {}).await.unwrap().text;
    assert_eq!(reminder().await, "");
    let task_id = sleeper(&server, "").await.task_id;
    assert_has!(reminder().await, "active_background_tasks: 1", task_id, "TaskList", "TaskOutput", "TaskStop");
    server.stop(&task_id).await;
    assert_eq!(reminder().await, "");
}

#[tokio::test]
async fn repeats_that_race_a_refusal_all_hear_its_cause() {
    let server = Server::start().await;
    for round in 0..10 {
        let spec = ProcessSpec { cwd: "missing".into(), ..process("true") };
        let start = StartTaskRequest { request_id: round.to_string(), ..request(Spec::Process(spec)) };
        for outcome in join_all((0..10).map(|_| server.try_run(start.clone()))).await {
            assert_eq!(outcome.unwrap_err().reason, Reason::BadDirectory);
        }
    }
}

#[tokio::test]
async fn in_sqlite_a_reader_only_delays_the_erasing_of_a_secret() {
    let server = Server::start().await;
    rpc!(server, sessions.open_session, OpenSessionRequest { env: [("A".into(), "hunter2".into())].into() })
        .await
        .unwrap();
    let reader = server.database("coordinator");
    reader.execute_batch("BEGIN; SELECT count(*) FROM sessions").unwrap();
    rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap();
    // This outlasts the first try.
    server.run(shell("sleep 1")).await;
    reader.execute_batch("COMMIT").unwrap();
    let holds = |name: &str| {
        std::fs::read(server.state.join(name)).is_ok_and(|bytes| bytes.windows(7).any(|part| part == b"hunter2"))
    };
    eventually(async || ["coordinator.db", "coordinator.db-wal"].map(holds), |found| *found == [false; 2]).await;
}
