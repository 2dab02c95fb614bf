//! Running short of disk, descriptors or memory fails only what it must, and nothing leaks.

use crate::prelude::*;

fn limited(command: &str, memory_bytes: i64, processes: i32) -> StartTaskRequest {
    request(Spec::Process(ProcessSpec { limits: Some(ProcessLimits { memory_bytes, processes }), ..process(command) }))
}

#[tokio::test]
async fn an_unusable_log_folder_fails_only_new_starts() {
    let server = Server::start().await;
    let running = server.spawn(shell("sleep 120")).await.task_id;
    // Permissions do not hold root back, but a missing folder does.
    let (logs, aside) = (server.state.join("commands"), server.state.join("aside"));
    std::fs::rename(&logs, &aside).unwrap();
    assert_has!(server.try_run(shell("touch ran")).await.unwrap_err(), "LOG_UNWRITABLE", "log");
    assert_eq!((server.stop(&running).await.status(), server.work("ran").exists()), (TaskStatus::Killed, false));
    std::fs::rename(aside, logs).unwrap();
    assert_eq!(server.run(shell("echo hi")).await.1.text, "hi\n");
}

#[tokio::test]
async fn too_few_descriptors_fail_only_the_starts_past_them() {
    let mut server = Server::prepare("");
    server.preamble = "ulimit -n 128".into();
    let server = server.launched().await;
    let starts = join_all((0..120).map(|_| server.try_run(behind(shell("exec sleep 120"))))).await;
    let (started, refused): (Vec<_>, Vec<_>) = starts.into_iter().partition(Result::is_ok);
    assert!(started.len() >= 90 && !refused.is_empty(), "{} started", started.len());
    refused.into_iter().for_each(|refusal| assert_has!(refusal.unwrap_err(), "RUNNER_EXHAUSTED", "descriptors"));
    for (task, _) in started.into_iter().flatten() {
        assert_eq!(server.stop(&task.task_id).await.status(), TaskStatus::Killed);
    }
    assert_eq!(server.run(shell("echo hi")).await.1.text, "hi\n");
}

#[tokio::test]
async fn a_log_that_cannot_grow_keeps_its_end_and_the_true_exit() {
    let mut server = Server::prepare("");
    server.preamble = "ulimit -Sf 40000".into();
    let server = server.launched().await;
    let (task, output) = server.run(shell("head -c 50000000 /dev/zero; echo; echo LAST; exit 3")).await;
    assert_eq!((task.process().unwrap().exit_code, output.total_bytes), (Some(3), 50_000_006));
    assert!(output.text.ends_with("LAST\n") && output.notice.contains("could not be stored"), "{output:?}");
}

#[tokio::test]
async fn a_limit_strikes_only_its_own_task_and_is_named_or_the_start_is_refused() {
    let server = Server::start().await;
    let bystander = server.spawn(shell("sleep 120")).await.task_id;
    let cases = [
        (limited("touch ran; python3 -c \"b = b'x' * (256 * 2**20)\"", 64 << 20, 0), "memory limit"),
        (limited("touch ran; exec sh -c 'for i in 1 2 3 4 5 6; do sleep 0.2 & done'", 0, 3), "limit of 3 processes"),
    ];
    for (request, named) in cases {
        match server.try_run(request).await {
            Ok((task, _)) => {
                assert!(task.status() == TaskStatus::Failed && task.stop_reason.contains(named), "{task:?}")
            }
            Err(error) => {
                assert!(std::env::var_os("SIDEWORK_TEST_CGROUPS").is_none(), "{error}");
                assert_eq!((error.reason, server.work("ran").exists()), (Reason::LimitUnenforceable, false));
            }
        }
    }
    assert!(server.get(&bystander).await.is_running());
    let [vast, usual] = [5_000_000, 100].map(|processes| server.try_run(limited("true", 0, processes)));
    assert_eq!(vast.await.is_ok(), usual.await.is_ok());

    let misled = Server::with("[runner]\ncgroup = '.'").await;
    assert_eq!(misled.try_run(limited("true", 1 << 30, 0)).await.unwrap_err().reason, Reason::LimitUnenforceable);
}

#[tokio::test]
async fn cpu_and_memory_are_reported_live_and_at_the_end() {
    let server = Server::start().await;
    let work = "python3 -c \"\nimport time\nb = b'x' * (50 << 20)\nwhile time.process_time() < 0.2: pass\nprint('ready', flush=True); time.sleep(120)\"; true";
    let task_id = server.spawn(shell(work)).await.task_id;
    server.printed(&task_id, "ready").await;
    let cpu = |task: &Task| Duration::try_from(task.process().unwrap().cpu_time.unwrap()).unwrap();
    let live = server.get(&task_id).await;
    assert!(cpu(&live) >= Duration::from_millis(150) && live.process().unwrap().memory_bytes > 50 << 20, "{live:?}");
    let ended = server.stop(&task_id).await;
    assert!(
        cpu(&ended) >= Duration::from_millis(150) && ended.process().unwrap().peak_memory_bytes > 50 << 20,
        "{ended:?}"
    );
}

#[tokio::test]
async fn nothing_leaks_however_tasks_end() {
    let server = Server::start().await;
    let round = async || {
        server.run(shell("echo x")).await;
        server
            .run(request(Spec::Process(ProcessSpec { terminal: Some(TerminalSize::default()), ..process("echo x") })))
            .await;
        server.run(StartTaskRequest { timeout: millis(1), ..shell("exec sleep 120") }).await;
        server
            .try_run(request(Spec::Process(ProcessSpec { cwd: "missing".into(), ..process("true") })))
            .await
            .unwrap_err();
        let task_id = server
            .spawn(request(Spec::Process(ProcessSpec { open_stdin: true, separate_stderr: true, ..process("cat") })))
            .await
            .task_id;
        tokio::join!(server.raw(&task_id), server.stop(&task_id));
    };
    let descriptors = async || {
        let count = |process: &sidework_proctree::Process| {
            std::fs::read_dir(format!("/proc/{}/fd", process.pid)).map_or(0, Iterator::count)
        };
        server.processes().iter().map(count).sum::<usize>()
    };
    round().await;
    let before = descriptors().await;
    for _ in 0..25 {
        round().await;
    }
    eventually(descriptors, |now| *now <= before + 12).await;
    assert!(
        sidework_proctree::descendants(server.launcher_pid())
            .iter()
            .all(|process| !process.zombie && process.name.starts_with("sidework"))
    );
}

/// Needs the right to mount, so `.ci/run` names a small file system for it.
#[tokio::test]
#[ignore = "needs SIDEWORK_TEST_SMALL_DISK"]
async fn a_full_disk_refuses_starts_and_loses_no_ending() {
    let disk = std::path::PathBuf::from(std::env::var("SIDEWORK_TEST_SMALL_DISK").unwrap());
    let mut server = Server::prepare("");
    server.state = disk.join("state");
    let server = server.launched().await;
    let task_id =
        server.spawn(shell(&format!("echo early; {}; seq 100000; touch finished; exit 3", gate("go")))).await.task_id;
    server.printed(&task_id, "early").await;
    assert!(std::io::copy(&mut std::io::repeat(1), &mut std::fs::File::create(disk.join("filler")).unwrap()).is_err());
    let mut refusals = Box::pin(
        futures::stream::iter(0..5).then(|_| server.try_run(shell("true"))).filter_map(async |start| start.err()),
    );
    assert_has!(refusals.next().await.unwrap(), "DISK_FULL");
    server.write("go", "");
    eventually(async || server.work("finished").exists(), |finished| *finished).await;
    assert_has!(server.view(&task_id).await.notice, "No space left");

    std::fs::remove_file(disk.join("filler")).unwrap();
    assert_eq!(server.ended(&task_id).await.0.process().unwrap().exit_code, Some(3));
    assert_eq!(server.run(shell("echo hi")).await.1.text, "hi\n");
}

#[tokio::test]
async fn a_pipe_that_has_gone_quiet_gives_its_memory_back() {
    let server = Server::start().await;
    let burst = "import fcntl, os, time
size = lambda: fcntl.fcntl(1, fcntl.F_GETPIPE_SZ)
while size() == 65536: os.write(1, bytes(1 << 20))
while size() > 65536: time.sleep(0.02)";
    server.write("burst.py", burst);
    let task_id = server.spawn(shell("python3 burst.py")).await.task_id;
    assert_eq!(server.ended(&task_id).await.0.status(), TaskStatus::Completed);
}
