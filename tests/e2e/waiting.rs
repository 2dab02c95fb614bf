//! `WaitFor`: endings, patterns and ports.

use crate::prelude::*;

fn ids(response: &WaitForResponse) -> Vec<&str> {
    response.ended.iter().map(|ended| ended.task.as_ref().unwrap().task_id.as_str()).collect()
}

#[tokio::test]
async fn a_wait_takes_the_notification_of_what_it_reports_and_no_other() {
    let server = Server::start().await;
    let (awaited, other) = (server.spawn(shell("echo ok")).await.task_id, server.spawn(shell("true")).await.task_id);
    tokio::join!(server.ended(&awaited), server.ended(&other));
    assert_eq!(server.notified().await.len(), 2, "peeking takes nothing");
    let waited =
        rpc!(server, tasks.wait_for, WaitForRequest { task_ids: vec![awaited.clone()], timeout: millis(700_000) })
            .await
            .unwrap();
    assert_eq!(
        (waited.outcome(), ids(&waited), waited.timeout),
        (WaitOutcome::Ended, vec![&*awaited], millis(600_000))
    );
    assert_eq!(
        (waited.ended[0].output.as_ref().unwrap().text.as_str(), server.notified().await),
        ("ok\n", vec![format!("task:{other}:completed")])
    );
}

#[tokio::test]
async fn with_no_ids_it_covers_running_and_unacknowledged_tasks_and_a_repeat_gives_the_same() {
    let server = Server::start().await;
    let wait = |request_id: &str| rpc!(server, tasks.wait_for, WaitForRequest { request_id: request_id.into() });
    assert_eq!(wait("a").await.unwrap().outcome(), WaitOutcome::NoTasks);
    let slow = server.spawn(shell("sleep 120")).await.task_id;
    let mut quick = Vec::new();
    for _ in 0..2 {
        quick.push(server.ended(&server.spawn(shell("true")).await.task_id).await.0.task_id);
    }
    let first = wait("b").await.unwrap();
    assert_eq!((ids(&first), &first.running[0].task_id), (vec![&*quick[0], &*quick[1]], &slow));
    assert_eq!((server.notified().await, wait("b").await.unwrap()), (vec![], first));
}

#[tokio::test]
async fn a_task_started_after_the_wait_does_not_end_it_and_an_awaited_ending_is_never_streamed() {
    let server = Server::with("[tasks]\nlost_caller_grace = '10m'").await;
    let awaited = server.spawn(shell(&gate("go"))).await.task_id;
    let mut stream = rpc!(server, sessions.watch_notifications, WatchNotificationsRequest {}).await.unwrap();
    // An unacknowledged ending is hidden while a wait holds it, which shows that the wait has begun.
    let marker = server.ended(&server.spawn(shell("true")).await.task_id).await.0.task_id;
    assert_eq!(stream.message().await.unwrap().unwrap().notifications.len(), 1);
    let wait = tokio::spawn(rpc!(server, tasks.wait_for, WaitForRequest { all: true }));
    eventually(async || server.notified().await, Vec::is_empty).await;

    let later = server.ended(&server.spawn(shell("true")).await.task_id).await.0.task_id;
    assert!(!wait.is_finished());
    server.write("go", "");
    assert_eq!(ids(&wait.await.unwrap().unwrap()), [&*marker, &*awaited]);
    let last = server.spawn(shell("true")).await.task_id;
    for expected in [later, last] {
        assert_eq!(stream.message().await.unwrap().unwrap().notifications[0].id, format!("task:{expected}:completed"));
    }
}

#[tokio::test]
async fn a_wait_that_times_out_or_is_cancelled_changes_nothing() {
    let server = Server::start().await;
    let task_id = server.spawn(shell(&gate("go"))).await.task_id;
    let waited = rpc!(server, tasks.wait_for, WaitForRequest { timeout: millis(20) }).await.unwrap();
    assert_eq!((waited.outcome(), waited.running.len()), (WaitOutcome::TimedOut, 1));
    assert!(
        tokio::time::timeout(Duration::from_millis(50), rpc!(server, tasks.wait_for, WaitForRequest {})).await.is_err()
    );
    assert!(server.get(&task_id).await.is_running());
    server.write("go", "");
    eventually(async || server.notified().await, |ids| *ids == [format!("task:{task_id}:completed")]).await;
}

#[tokio::test]
async fn a_pattern_matches_across_writes_and_colours_from_an_offset() {
    let server = Server::start().await;
    let task_id = server
        .spawn(shell(&format!("printf REA; {}; printf '\\033[1mDY\\nname? '; sleep 120", gate("go"))))
        .await
        .task_id;
    server.printed(&task_id, "REA").await;
    let (found, ()) = tokio::join!(server.printed(&task_id, "^READY$"), async { server.write("go", "") });
    assert_eq!((found.matched_line.as_str(), found.next_offset), ("READY", 10));
    let wait = |pattern: &str, offset| {
        rpc!(
            server,
            tasks.wait_for,
            WaitForRequest { task_ids: vec![task_id.clone()], pattern: pattern.into(), offset, timeout: millis(0) }
        )
    };
    assert_eq!(wait("READY", 0).await.unwrap().outcome(), WaitOutcome::Matched);
    assert_eq!(wait(r"name\? $", 10).await.unwrap().outcome(), WaitOutcome::Matched);
    let missed = wait("READY", 10).await.unwrap();
    assert_eq!((missed.outcome(), missed.running.len()), (WaitOutcome::TimedOut, 1));
    assert_has!(wait("(", 0).await.unwrap_err(), "INVALID_ARGUMENT", "pattern");
}

#[tokio::test]
async fn a_port_is_ready_only_once_it_accepts_and_an_ending_cuts_either_wait_short() {
    let server = Server::start().await;
    // Bound but not listening, so that no other test can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port().into();
    let wait = |task_id, port, pattern: &str, timeout| {
        rpc!(
            server,
            tasks.wait_for,
            WaitForRequest { task_ids: vec![task_id], port, pattern: pattern.into(), timeout: millis(timeout) }
        )
    };
    for (port, pattern) in [(port, ""), (0, "NEVER")] {
        let waited =
            wait(server.spawn(shell("sleep 0.1; exit 1")).await.task_id, port, pattern, 600_000).await.unwrap();
        assert_eq!(
            (waited.outcome(), waited.ended[0].task.as_ref().unwrap().status()),
            (WaitOutcome::Ended, TaskStatus::Failed)
        );
    }
    let task_id = server.spawn(shell("sleep 120")).await.task_id;
    assert_eq!(wait(task_id.clone(), port, "", 0).await.unwrap().outcome(), WaitOutcome::TimedOut);
    let (waited, _listener) =
        tokio::join!(wait(task_id, port, "", 600_000), async { (server.active().await, socket.listen(1).unwrap()) });
    assert_eq!(waited.unwrap().outcome(), WaitOutcome::Matched);
}
