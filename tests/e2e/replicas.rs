//! Two servers on one PostgreSQL database, and what each must learn of the other.

use crate::{prelude::*, questions::colour};

const QUICK_BEATS: &str = "[cluster]\nping = '200ms'";

async fn beside(first: &Server, mut second: Server) -> Server {
    second.env.push(("SIDEWORK_STORE_URL".into(), first.store_url()));
    second.launched().await
}

async fn psql(server: &Server, sql: &str) {
    let sql = format!("SET search_path TO sidework_coordinator; {sql}");
    let done = tokio::process::Command::new("psql").args([&server.store_url(), "-qc", &sql]).status().await;
    assert!(done.unwrap().success());
}

/// Runs `sql`, and then tells every replica that it has missed some news.
async fn behind_their_backs(server: &Server, sql: &str) {
    psql(server, &format!("{sql}; NOTIFY sidework_coordinator, E'test\\n?'")).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn catching_up_takes_no_start_for_a_deletion_and_misses_no_deletion() {
    let server = Server::start().await;
    let starts = futures::stream::iter(0..200).for_each_concurrent(8, async |_| {
        assert_eq!(server.run(shell("true")).await.0.status(), TaskStatus::Completed);
    });
    tokio::select! {
        () = starts => {}
        () = async { loop { behind_their_backs(&server, "").await } } => {}
    }

    let delete = async {
        let task_id = server.first_active("question").await.task_id;
        behind_their_backs(&server, &format!("DELETE FROM tasks WHERE id = '{task_id}'")).await;
    };
    let mut tasks = server.client.tasks();
    let waiting = tasks.start_task(StartTaskRequest { run_in_background: Some(false), ..colour() });
    let (waited, ()) = tokio::join!(tokio::time::timeout(PATIENCE, waiting), delete);
    assert_eq!(waited.unwrap().unwrap_err().code(), tonic::Code::NotFound);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn a_session_is_idle_only_once_no_replica_has_a_call_open() {
    let first = Server::with(QUICK_BEATS).await;
    let second = beside(&first, Server::prepare(QUICK_BEATS)).await;
    let present = rpc!(second, sessions.watch_notifications, WatchNotificationsRequest { session_id: "busy".into() });
    let present = present.await.unwrap();
    let mut tasks = Vec::new();
    for (session_id, idle) in [("busy", 2000), ("left", 3000)] {
        let (session_id, idle_timeout) = (session_id.to_owned(), millis(idle));
        rpc!(first, sessions.open_session, OpenSessionRequest { session_id: session_id.clone(), idle_timeout })
            .await
            .unwrap();
        tasks.push(first.spawn(StartTaskRequest { session_id, ..colour() }).await.task_id);
    }
    // Neither of these calls counts as its host's presence.
    let closed = async |task_id| eventually(async || first.get(task_id).await, |task| !task.is_running()).await;
    assert_eq!(closed(&tasks[1]).await.stopped_by, "session_close");
    assert!(first.get(&tasks[0]).await.is_running());
    drop(present);
    assert_eq!(closed(&tasks[0]).await.stopped_by, "session_close");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn a_transcript_can_be_followed_from_a_server_that_is_not_writing_it() {
    let latch = Latch::default();
    let held = latch.clone();
    let (first, provider) = scripted(move |_| Say::text("at last").after(&held)).await;
    let agent_id = agent_id(&first.spawn(agent("", "go")).await);
    provider.reached(1).await;
    let second = beside(&first, provider.prepare("openai", "")).await;
    let mut entries = rpc!(second, agents.attach_agent, AttachAgentRequest { agent_id }).await.unwrap();
    let mut read_to = async |text: &str| {
        while tokio::time::timeout(PATIENCE, entries.message()).await.unwrap().unwrap().unwrap().entry.unwrap().text
            != text
        {}
    };
    read_to("go").await;
    latch.open();
    read_to("at last").await;
    assert_eq!(provider.count(), 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; .ci/run runs it"]
async fn a_first_runner_that_joins_in_the_middle_of_a_placement_is_not_taken_for_unfit() {
    let server = Server::start().await;
    // With this view, a placement's first look finds no runner, and its second finds one.
    let sql = "ALTER TABLE runners RENAME TO joined; CREATE SEQUENCE reads;
        CREATE FUNCTION is_there() RETURNS boolean LANGUAGE sql AS $$
            SELECT CASE WHEN current_query() LIKE '%tenant = $1%' OR current_query() LIKE '%runners LIMIT 1%'
                THEN nextval('sidework_coordinator.reads') > 1 ELSE true END $$;
        CREATE VIEW runners AS SELECT * FROM joined WHERE is_there()";
    psql(&server, sql).await;
    assert_eq!(server.run(shell("echo placed")).await.1.text, "placed\n");
}
