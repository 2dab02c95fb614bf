//! `kill -9` of any part, at any instant, costs no command, output or result.

use sidework_proctree::Process;

use crate::prelude::*;

fn keeper_of(task: &Task) -> Process {
    let keeper = Process::read(Process::read(task.process().unwrap().pid).unwrap().parent).unwrap();
    assert_eq!(keeper.name, "sidework-keeper");
    keeper
}

#[tokio::test]
async fn commands_go_on_and_those_that_end_meanwhile_keep_their_true_exit() {
    let mut server = Server::start().await;
    let earlier = server.stop(&server.spawn(shell("sleep 120")).await.task_id).await;
    let lasting = server
        .spawn(shell(&format!("echo x >> count; echo before; {}; echo during; touch wrote; sleep 120", gate("go"))))
        .await;
    let ending = server
        .spawn(StartTaskRequest { timeout: millis(2500), ..shell(&format!("{}; echo last; exit 7", gate("go"))) })
        .await;
    let overdue = server.spawn(StartTaskRequest { timeout: millis(2500), ..shell("sleep 120") }).await;
    server.kill_all().await;
    server.write("go", "");
    let deadline = sidework_proto::time::instant(&overdue.deadline.unwrap());
    eventually(async || server.work("wrote").exists() && sidework_proto::time::now() > deadline, |done| *done).await;

    // A copy stands for an upgrade: the keepers now belong to another binary.
    server.binary = server.root.join("sidework");
    assert!(std::process::Command::new("cp").arg(binary()).arg(&server.binary).status().unwrap().success());
    server.launch().await;
    let (ended, output) = server.ended(&ending.task_id).await;
    assert_eq!(
        (ended.status(), ended.process().unwrap().exit_code, output.text.as_str()),
        (TaskStatus::Failed, Some(7), "last\n")
    );
    assert!(
        sidework_proto::time::instant(&ended.ended_at.unwrap()) < deadline,
        "it ended when it exited, not when that was heard"
    );
    assert_eq!(server.ended(&overdue.task_id).await.0.status(), TaskStatus::TimedOut);
    assert_eq!((server.get(&earlier.task_id).await, server.notified().await.len()), (earlier, 3));
    assert_eq!(
        (server.view(&lasting.task_id).await.text.as_str(), server.read("count").as_str()),
        ("before\nduring\n", "x\n")
    );
    assert_eq!((server.stop(&lasting.task_id).await.status(), server.strays().len()), (TaskStatus::Killed, 0));
}

#[tokio::test]
async fn a_crash_at_each_step_of_a_command_runs_it_once_and_tells_it_once() {
    let server = Server::start().await;
    let points = [
        "coordinator-after-start-commit",
        "runner-before-spawn",
        "runner-after-spawn",
        "runner-before-exit-report",
        "coordinator-before-ending-commit",
    ];
    for (point, background) in points
        .into_iter()
        .flat_map(|point| [(point, false), (point, true)])
        .chain([("coordinator-before-reply", false)])
    {
        server.arm(point);
        let (task, _) = server
            .run(StartTaskRequest { run_in_background: Some(background), ..shell("echo x >> count; echo out; exit 7") })
            .await;
        let (task, output) = server.ended(&task.task_id).await;
        server.crashed(point).await;
        assert_eq!(
            (task.process().unwrap().exit_code, output.text.as_str(), server.read("count").as_str()),
            (Some(7), "out\n", "x\n"),
            "{point}"
        );
        let ids = server.notified().await;
        assert_eq!(ids.len(), usize::from(background), "{point}");
        rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids }).await.unwrap();
        server.write("count", "");
    }
}

#[tokio::test]
async fn a_stored_start_runs_even_if_its_caller_never_returns() {
    let server = Server::start().await;
    server.arm("coordinator-after-start-commit");
    server.client.tasks().start_task(behind(shell("echo x >> count"))).await.unwrap_err();
    eventually(async || server.notified().await.len(), |told| *told == 1).await;
    assert_eq!(server.read("count"), "x\n");
}

#[tokio::test]
async fn a_half_done_kill_and_a_half_done_wait_are_finished() {
    let mut server = Server::with("[tasks]\nkill_grace = '1s'").await;
    let task_id = server
        .spawn(shell("trap 'echo asked' TERM; echo ready; while :; do sleep 0.02; done 2> /dev/null"))
        .await
        .task_id;
    server.printed(&task_id, "ready").await;
    server.arm("coordinator-after-stop-commit");
    server
        .client
        .tasks()
        .stop_task(StopTaskRequest { task_id: task_id.clone(), ..Default::default() })
        .await
        .unwrap_err();
    server.restart().await;
    assert_eq!(server.ended(&task_id).await.0.process().unwrap().signal, 9);

    server.arm("coordinator-after-hand-over");
    let waited = server.client.wait(WaitForRequest::default()).await.unwrap();
    server.crashed("coordinator-after-hand-over").await;
    assert_eq!(
        (waited.ended[0].task.as_ref().unwrap().status(), server.notified().await),
        (TaskStatus::Killed, vec![])
    );
}

#[tokio::test]
async fn an_unreachable_runner_loses_nothing_and_a_stop_that_overtakes_a_start_wins() {
    let server = Server::start().await;
    let running = server.spawn(shell("sleep 120")).await.task_id;
    signal(server.service_pid("runner").unwrap(), Signal::SIGSTOP);
    let task = server.get(&running).await;
    assert!(task.is_running() && task.unreachable);

    let overtake = async {
        let task_id = eventually(async || server.active().await, |active| active.len() == 2).await.remove(0).task_id;
        let stop = tokio::spawn(rpc!(server, tasks.stop_task, StopTaskRequest { task_id }));
        eventually(async || server.active().await, |active| active[0].stopping).await;
        server.kill("runner").await;
        stop.await.unwrap().unwrap()
    };
    let ((overtaken, _), _) = tokio::join!(server.run(shell("touch ran")), overtake);
    assert_eq!((overtaken.status(), server.work("ran").exists()), (TaskStatus::Killed, false));
    assert!(!server.get(&running).await.unreachable);
}

#[tokio::test]
async fn a_killed_keepers_tree_is_swept_before_its_task_is_lost_and_announced_once() {
    for nursery_too in [false, true] {
        let mut server = Server::start().await;
        // With the nursery gone too, only a process that has left every trace behind can escape.
        let hide = if nursery_too { "" } else { "> /dev/null 2>&1" };
        let task = server
            .spawn(shell(&format!(
                "echo kept; (setsid sh -c 'echo $$ > kid; exec sleep 120' {hide} &); sleep 120 > /dev/null 2>&1; true"
            )))
            .await;
        let (bystander, _) = (server.spawn(shell("exec sleep 121")).await, server.pid_in("kid").await);
        let keeper = keeper_of(&task);
        if nursery_too {
            signal(keeper.parent, Signal::SIGKILL);
        }
        keeper.signal(Signal::SIGKILL as i32);
        let (lost, output) = server.ended(&task.task_id).await;
        assert_eq!((lost.status(), output.text.as_str()), (TaskStatus::Lost, "kept\n"));
        assert_eq!(
            server.strays().iter().map(|process| process.pid).collect::<Vec<_>>(),
            [bystander.process().unwrap().pid]
        );
        assert_eq!(server.run(shell("echo again")).await.1.text, "again\n");

        server.restart().await;
        assert_eq!(server.notified().await, [format!("task:{}:lost", task.task_id)]);
        let opened = rpc!(server, sessions.open_session, OpenSessionRequest {}).await.unwrap();
        assert_has!(opened.reminder, task.task_id, "was lost", "keeper was killed");
        rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids: vec![opened.reminder_id] })
            .await
            .unwrap();
        assert_eq!((server.notified().await, server.active().await.len()), (vec![], 1));
    }
}

#[tokio::test]
async fn a_start_that_was_acknowledged_before_its_refusal_fails_instead_of_vanishing() {
    let server = Server::start().await;
    signal(server.service_pid("runner").unwrap(), Signal::SIGSTOP);
    let missing = request(Spec::Process(ProcessSpec { cwd: "missing".into(), ..process("true") }));
    let start = StartTaskRequest { request_id: "once".into(), ..behind(missing) };
    let task = server.run(start.clone()).await.0;
    // The runner was given 10 s, and a repeat does not wait for it again.
    let mut repeat = tonic::Request::new(start);
    repeat.set_timeout(Duration::from_secs(9));
    let repeated = server.client.tasks().start_task(repeat).await.unwrap().into_inner();
    assert_eq!(repeated.task.unwrap().task_id, task.task_id);
    signal(server.service_pid("runner").unwrap(), Signal::SIGCONT);
    assert_has!(server.ended(&task.task_id).await.0.stop_reason, "BAD_DIRECTORY");
    assert_eq!(server.notified().await.len(), 1);
}

#[tokio::test]
async fn services_restart_despite_a_broken_settings_file_and_a_deleted_folder() {
    let server = Server::start().await;
    let task_id = server.spawn(shell("sleep 120")).await.task_id;
    server.configure("[models]\na = { modle = 1 }");
    std::fs::remove_dir(server.work("")).unwrap();
    join_all(["coordinator", "runner", "subagent"].map(|service| server.kill(service))).await;
    server.healthy().await;
    assert_eq!(server.stop(&task_id).await.status(), TaskStatus::Killed);
    assert_eq!(server.try_run(shell("true")).await.unwrap_err().reason, Reason::BadDirectory);
}

#[tokio::test]
async fn a_sweep_finds_the_session_of_a_shell_that_has_died_of_its_broken_pipe() {
    let mut server = Server::start().await;
    let task = server.spawn(shell("sleep 120 > /dev/null 2>&1 & while echo x; do sleep 0.02; done")).await;
    server.printed(&task.task_id, "x\nx\nx").await;
    let keeper = keeper_of(&task);
    server.kill_all().await;
    [keeper.parent, keeper.pid].into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    eventually(async || is_alive(task.process().unwrap().pid), |alive| !alive).await;
    server.launch().await;
    assert_eq!((server.ended(&task.task_id).await.0.status(), server.strays().len()), (TaskStatus::Lost, 0));
}

#[tokio::test]
async fn a_killed_idle_keeper_costs_no_start() {
    let server = Server::start().await;
    server.run(shell("true")).await;
    server
        .processes()
        .iter()
        .filter(|process| process.name.starts_with("sidework-"))
        .for_each(|process| process.signal(Signal::SIGKILL as i32));
    assert_eq!(server.run(shell("echo fine")).await.1.text, "fine\n");
}

#[tokio::test]
async fn in_sqlite_a_damaged_record_hides_no_other() {
    let mut server = Server::start().await;
    let [good, bad] = [server.spawn(shell("sleep 120")).await.task_id, server.spawn(shell("sleep 120")).await.task_id];
    server.kill_all().await;
    server.database("coordinator").execute("UPDATE tasks SET life = '{broken' WHERE id = ?1", [&bad]).unwrap();
    server.launch().await;
    assert_eq!(server.active().await.into_iter().map(|task| task.task_id).collect::<Vec<_>>(), [good]);
    assert_eq!(
        rpc!(server, tasks.get_task, GetTaskRequest { task_id: bad }).await.unwrap_err().reason,
        Reason::RecordUnreadable
    );
}

#[tokio::test]
async fn in_sqlite_a_start_left_in_doubt_by_a_reboot_is_lost_and_not_run() {
    let mut server = Server::start().await;
    signal(server.service_pid("runner").unwrap(), Signal::SIGSTOP);
    let task_id = tokio::select! { _ = server.run(behind(shell("touch ran"))) => panic!("the runner is frozen"), task = server.first_active("process") => task.task_id };
    server.kill_all().await;
    let (database, boot) = (server.database("coordinator"), sidework_proctree::boot_id().unwrap());
    let mut facts: Vec<u8> = database.query_row("SELECT facts FROM tasks", [], |row| row.get(0)).unwrap();
    let at = facts.windows(boot.len()).position(|part| part == boot.as_bytes()).unwrap();
    facts[at] = b'X';
    database.execute("UPDATE tasks SET facts = ?1", [facts]).unwrap();
    server.launch().await;
    assert_eq!((server.ended(&task_id).await.0.status(), server.work("ran").exists()), (TaskStatus::Lost, false));
}

#[tokio::test]
async fn a_start_that_arrives_late_runs_nothing_whether_its_task_has_ended_or_been_deleted() {
    use sidework_proto::runner::{runner_service_client::RunnerServiceClient, supervise_response::Event, *};

    let server = Server::start().await;
    let command = process("echo ran >> runs");
    let mut task_ids = Vec::new();
    for _ in 0..2 {
        task_ids.push(server.run(request(Spec::Process(command.clone()))).await.0.task_id);
    }
    rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id: task_ids[1].clone() }).await.unwrap();

    // As a second coordinator would, which had been frozen with the orders in hand.
    let (orders, queue) = futures::channel::mpsc::unbounded();
    let mut runner =
        RunnerServiceClient::new(sidework_proto::transport::unix_channel(server.state.join("runner.sock")));
    let mut events = runner.supervise(queue).await.unwrap().into_inner();
    let mut next = async || events.message().await.unwrap().unwrap().event.unwrap();
    let Event::Hello(Hello { boot_id, workspace, .. }) = next().await else { panic!("the runner speaks first") };
    for task_id in task_ids {
        let launch =
            Launch { spec: Some(ProcessSpec { cwd: workspace.clone(), ..command.clone() }), ..Default::default() };
        let order = SuperviseRequest { task_id, launch: Some(launch), boot_id: boot_id.clone(), ..Default::default() };
        orders.unbounded_send(order).unwrap();
        while !matches!(next().await, Event::Report(Report { record: Some(record), .. }) if record.finished) {}
    }
    assert_eq!(server.read("runs"), "ran\nran\n");
}

fn damage_record(server: &Server, task_id: &str) {
    let path = server.state.join(format!("commands/{task_id}.record"));
    let mut book = std::fs::read(&path).unwrap();
    let at = book.windows(task_id.len()).position(|bytes| bytes == task_id.as_bytes()).unwrap();
    book[at + 20] ^= 1;
    std::fs::write(path, book).unwrap();
}

#[tokio::test]
async fn a_running_command_whose_record_is_damaged_is_found_again() {
    let mut server = Server::start().await;
    let task = server.spawn(shell("exec sleep 600")).await;
    server.kill_all().await;
    damage_record(&server, &task.task_id);
    server.launch().await;
    assert!(server.stop(&task.task_id).await.status() == TaskStatus::Killed && !is_alive(task.process().unwrap().pid));
}

#[tokio::test]
async fn an_ended_command_whose_record_is_damaged_is_lost_and_its_neighbour_is_not() {
    let mut server = Server::start().await;
    let neighbour = server.run(shell("echo whole")).await.0.task_id;
    let task = server.spawn(shell("exec sleep 600")).await;
    server.kill_all().await;
    signal(task.process().unwrap().pid, Signal::SIGKILL);
    eventually(async || server.processes(), Vec::is_empty).await;
    damage_record(&server, &task.task_id);
    server.launch().await;
    let lost = server.ended(&task.task_id).await.0;
    assert!(lost.status() == TaskStatus::Lost && lost.stop_reason.contains("damaged"), "{lost:?}");
    assert_eq!(server.view(&neighbour).await.text, "whole\n");
}

#[tokio::test]
async fn a_command_whose_record_cannot_be_opened_for_a_while_is_not_given_up() {
    let mut server = Server::start().await;
    let task = server.spawn(shell("exec sleep 600")).await;
    server.kill_all().await;
    let (record, aside) = (server.state.join(format!("commands/{}.record", task.task_id)), server.state.join("aside"));
    // Permissions do not hold root back, but a loop does.
    std::fs::rename(&record, &aside).and(std::os::unix::fs::symlink(&record, &record)).unwrap();
    server.launch().await;
    assert_eq!(server.run(shell("echo others")).await.1.text, "others\n");
    std::fs::rename(aside, record).unwrap();
    assert!(server.stop(&task.task_id).await.status() == TaskStatus::Killed && !is_alive(task.process().unwrap().pid));
}
