//! Stops and deadlines: the two phases, the races, and the whole tree.

use crate::prelude::*;

const STUBBORN: &str = "trap '' TERM; echo ready; while :; do sleep 1; done";
const POLITE: &str = "trap 'echo bye; exit 0' TERM; echo ready; sleep 120 & wait";

async fn ready(server: &Server, request: StartTaskRequest) -> String {
    let task_id = server.spawn(request).await.task_id;
    server.printed(&task_id, "ready").await;
    task_id
}

fn ending(task: &Task) -> (TaskStatus, Option<i32>, i32) {
    (task.status(), task.process().unwrap().exit_code, task.process().unwrap().signal)
}

#[tokio::test]
async fn a_stop_asks_first_and_any_exit_after_it_is_killed() {
    let server = Server::start().await;
    let task_id = ready(&server, shell("echo ready; exec sleep 120")).await;
    let task = rpc!(server, tasks.stop_task, StopTaskRequest { task_id, reason: "  enough ".into() })
        .await
        .unwrap()
        .task
        .unwrap();
    assert_eq!(
        (ending(&task), task.stop_reason.as_str(), task.stopped_by.as_str()),
        ((TaskStatus::Killed, None, 15), "enough", "host")
    );

    let task = server.stop(&ready(&server, shell(POLITE)).await).await;
    assert_eq!(
        (ending(&task), server.view(&task.task_id).await.text.as_str()),
        ((TaskStatus::Killed, Some(0), 0), "ready\nbye\n")
    );
}

#[tokio::test]
async fn a_stubborn_command_is_forced_after_the_grace() {
    let server = Server::with("[tasks]\nkill_grace = '400ms'").await;
    let (task_id, began) = (ready(&server, shell(STUBBORN)).await, Instant::now());
    assert_eq!(ending(&server.stop(&task_id).await), (TaskStatus::Killed, None, 9));
    assert!(began.elapsed() >= Duration::from_millis(399));

    let task_id = ready(&server, shell(POLITE)).await;
    let task =
        rpc!(server, tasks.stop_task, StopTaskRequest { task_id, grace: millis(0) }).await.unwrap().task.unwrap();
    assert_eq!(ending(&task), (TaskStatus::Killed, None, 9));
}

#[tokio::test]
async fn a_pending_stop_shows_and_names_what_survives() {
    let server = Server::with("[tasks]\nkill_grace = '10m'").await;
    let task_id =
        ready(&server, shell("sh -c 'trap \"\" TERM; echo $$ > kid; echo ready; exec sleep 120' & wait")).await;
    let (kid, stop) = (
        server.pid_in("kid").await,
        tokio::spawn(rpc!(server, tasks.stop_task, StopTaskRequest { task_id: task_id.clone() })),
    );
    let task = eventually(
        async || server.get(&task_id).await,
        |task| task.stopping && task.process().unwrap().live_pids == [kid],
    )
    .await;
    assert!(task.is_running());
    rpc!(server, tasks.stop_task, StopTaskRequest { task_id, grace: millis(0) }).await.unwrap();
    assert_eq!((stop.await.unwrap().unwrap().task.unwrap().status(), is_alive(kid)), (TaskStatus::Killed, false));
}

#[tokio::test]
async fn an_ended_task_keeps_its_status_and_its_notification() {
    let server = Server::start().await;
    let (ended, _) = server.ended(&server.spawn(shell("exit 3")).await.task_id).await;
    assert_has!(server.tool_ok("TaskStop", json!({ "task_id": ended.task_id })).await, "status: failed");
    assert_eq!((server.stop(&ended.task_id).await, server.notified().await.len()), (ended, 1));
}

#[tokio::test]
async fn a_deadline_is_timed_out_however_the_command_then_exits() {
    let server = Server::with("[tasks]\nkill_grace = '200ms'").await;
    let timed = |command| server.run(StartTaskRequest { timeout: millis(1500), ..shell(command) });
    let ((polite, _), (stubborn, _)) = tokio::join!(timed(POLITE), timed(STUBBORN));
    assert_eq!(
        [ending(&polite), ending(&stubborn)],
        [(TaskStatus::TimedOut, Some(0), 0), (TaskStatus::TimedOut, None, 9)]
    );
    assert_eq!((polite.stop_reason.as_str(), polite.stopped_by.as_str()), ("", "deadline"));
}

#[tokio::test]
async fn between_a_stop_and_a_deadline_the_first_stands() {
    let server = Server::with("[tasks]\nkill_grace = '10m'").await;
    let timed = || StartTaskRequest { timeout: millis(2000), ..shell(STUBBORN) };
    let (stopped, late) = tokio::join!(ready(&server, timed()), ready(&server, timed()));
    let stop = |task_id, grace| rpc!(server, tasks.stop_task, StopTaskRequest { task_id, grace: millis(grace) });
    let first = tokio::spawn(stop(stopped, 2500));
    eventually(async || server.get(&late).await, |task| task.stopping).await;
    assert_eq!(stop(late, 0).await.unwrap().task.unwrap().status(), TaskStatus::TimedOut);
    assert_eq!(first.await.unwrap().unwrap().task.unwrap().status(), TaskStatus::Killed);
}

#[tokio::test]
async fn nothing_escapes_a_stop_a_deadline_or_a_close() {
    let escapes = r#"
        sh -c 'sleep 120 & echo $! > child; wait' &
        setsid sh -c 'trap "" TERM; echo $$ > session; exec sleep 120' &
        (setsid sh -c 'sleep 120 & echo $! > orphan' &) > /dev/null 2>&1
        sh -c 'echo $$ > frozen; kill -STOP $$' &
        setsid sh -c 'trap "" TERM; echo $$ > breeder; for i in $(seq 300); do setsid sleep 120 & sleep 0.02; done' &
        echo 'trap "" TERM; echo $$ > hopper; sleep 0.01; [ -e hop ] && sh hop &' > hop; setsid sh hop
        wait"#;
    let attempt = async |how: &str| {
        let server = Server::with("[tasks]\nkill_grace = '200ms'").await;
        let bystander = server.spawn(StartTaskRequest { session_id: "other".into(), ..shell("exec sleep 121") }).await;
        let task_id = server
            .spawn(StartTaskRequest { timeout: millis(if how == "deadline" { 3000 } else { 0 }), ..shell(escapes) })
            .await
            .task_id;
        join_all(["child", "session", "orphan", "frozen", "breeder", "hopper"].map(|name| server.pid_in(name))).await;
        match how {
            "stop" => drop(server.stop(&task_id).await),
            "close" => drop(rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap()),
            _ => {}
        }
        let (task, _) = server.ended(&task_id).await;
        let left: Vec<_> = server.strays().iter().map(|process| process.pid).collect();
        assert_eq!(left, [bystander.process().unwrap().pid], "{how}");
        task.status()
    };
    assert_eq!(
        join_all(["stop", "deadline", "close"].map(attempt)).await,
        [TaskStatus::Killed, TaskStatus::TimedOut, TaskStatus::Killed]
    );
}

#[tokio::test]
async fn a_stopped_process_is_woken_to_hear_the_stop() {
    let server = Server::with("[tasks]\nkill_grace = '10m'").await;
    let task = server.spawn(shell("trap 'exit 4' TERM; kill -STOP $$; sleep 120")).await;
    let state = async || std::fs::read_to_string(format!("/proc/{}/status", task.process().unwrap().pid)).unwrap();
    eventually(state, |status| status.contains("(stopped)")).await;
    assert_eq!(ending(&server.stop(&task.task_id).await), (TaskStatus::Killed, Some(4), 0));
}

#[tokio::test]
async fn leftovers_are_counted_still_log_and_die_on_stop() {
    let server = Server::start().await;
    let (task, output) =
        server.run(shell(&format!("({}; echo later; exec sleep 120) & echo $! > kid; echo done", gate("go")))).await;
    assert_eq!((ending(&task), output.text.as_str()), ((TaskStatus::Completed, Some(0), 0), "done\n"));
    assert!(task.process().unwrap().leftover_processes >= 1);
    server.write("go", "");
    eventually(async || server.view(&task.task_id).await.text, |text| text == "done\nlater\n").await;
    assert_eq!(server.active().await[0].task_id, task.task_id);

    let stopped = server.stop(&task.task_id).await;
    assert_eq!((stopped.status(), stopped.process().unwrap().leftover_processes), (TaskStatus::Completed, 0));
    assert!(!is_alive(server.pid_in("kid").await) && server.active().await.is_empty());
}

#[tokio::test]
async fn output_that_passes_through_a_child_is_drained() {
    let server = Server::start().await;
    let (task, output) = server.run(shell("exec > >(cat); echo done")).await;
    assert_eq!((task.status(), output.text.as_str()), (TaskStatus::Completed, "done\n"));
    eventually(async || server.active().await, Vec::is_empty).await;
}
