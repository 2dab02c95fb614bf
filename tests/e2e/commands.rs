//! Starting commands: what runs, where, with what, and what is refused.

use crate::prelude::*;

#[tokio::test]
async fn a_background_start_returns_a_running_task_with_its_pid() {
    let server = Server::start().await;
    let task = server.spawn(shell("echo $$ > pid; exec sleep 120")).await;
    assert!(task.task_id.starts_with("bash-") && task.task_id.len() == 13 && task.is_running() && task.background);
    assert_eq!((task.kind.as_str(), task.process().unwrap().pid), ("process", server.pid_in("pid").await));
    assert_eq!(task.deadline, None);
}

#[tokio::test]
async fn each_exit_has_its_own_status() {
    let server = Server::start().await;
    let cases = [
        ("true", TaskStatus::Completed, Some(0), 0),
        ("exit 42", TaskStatus::Failed, Some(42), 0),
        ("no_such_program_x", TaskStatus::Failed, Some(127), 0),
        ("kill -KILL $$", TaskStatus::Failed, None, 9),
    ];
    for (command, status, code, signal) in cases {
        let (task, _) = server.ended(&server.spawn(shell(command)).await.task_id).await;
        let process = task.process().unwrap();
        assert_eq!(
            (task.status(), process.exit_code, process.signal, task.stop_reason.as_str()),
            (status, code, signal, ""),
            "{command}"
        );
        assert!(task.ended_at.is_some() && process.peak_memory_bytes > 0);
        assert_eq!(server.notified().await.last().unwrap(), &format!("task:{}:{}", task.task_id, status.word()));
    }
}

#[tokio::test]
async fn bad_input_is_named_and_starts_nothing() {
    let server = Server::with("[tasks]\nmax_running = 1").await;
    server.write("file", "");
    let with = |spec| request(Spec::Process(spec));
    let touch = || process("touch ran; touch ../ran");
    let cases = [
        (shell(" \n"), Reason::InvalidArgument, "command is empty"),
        (shell("touch ran\0"), Reason::InvalidArgument, "NUL"),
        (shell(&"#".repeat((1 << 20) + 1)), Reason::TooLarge, "1048576"),
        (with(ProcessSpec { cwd: "missing".into(), ..touch() }), Reason::BadDirectory, "missing"),
        (with(ProcessSpec { cwd: "file".into(), ..touch() }), Reason::BadDirectory, "Not a directory"),
        (
            with(ProcessSpec { argv: vec!["no_such_program_x".into()], ..process("") }),
            Reason::SpawnFailed,
            "no_such_program_x",
        ),
        (with(ProcessSpec { argv: vec!["true".into()], ..touch() }), Reason::InvalidArgument, "not both"),
        (with(ProcessSpec { env: [("A=B".into(), "x".into())].into(), ..touch() }), Reason::InvalidArgument, "env"),
        (
            StartTaskRequest { timeout: Some(prost_types::Duration { seconds: -1, nanos: 0 }), ..with(touch()) },
            Reason::InvalidArgument,
            "timeout is negative",
        ),
        (StartTaskRequest::default(), Reason::InvalidArgument, "process"),
    ];
    for (request, reason, cause) in cases {
        for request in [request.clone(), behind(request)] {
            let error = server.try_run(request).await.unwrap_err();
            assert_eq!(error.reason, reason, "{error}");
            assert_has!(error, cause);
        }
    }
    let listed =
        rpc!(server, tasks.list_tasks, ListTasksRequest { active_only: Some(false), include_foreground: true })
            .await
            .unwrap();
    assert_eq!((listed.tasks, server.notified().await, server.work("ran").exists()), (vec![], vec![], false));
    assert!(server.spawn(shell("sleep 120")).await.is_running(), "no slot has leaked");
}

#[tokio::test]
async fn unknown_and_malformed_ids_are_told_apart() {
    let server = Server::start().await;
    let cases = [
        ("bash-00000000", Reason::TaskNotFound),
        ("../x", Reason::InvalidArgument),
        ("BASH-00000000", Reason::InvalidArgument),
        ("bash-0000000", Reason::InvalidArgument),
    ];
    for (id, reason) in cases {
        let errors = [
            rpc!(server, tasks.get_task_output, GetTaskOutputRequest { task_id: id.into() }).await.unwrap_err(),
            rpc!(server, tasks.read_output, ReadOutputRequest { task_id: id.into() }).await.unwrap_err(),
            rpc!(server, tasks.wait_for, WaitForRequest { task_ids: vec![id.into()] }).await.unwrap_err(),
            rpc!(server, tasks.stop_task, StopTaskRequest { task_id: id.into() }).await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.reason), [reason; 4], "{id}");
    }
    assert_eq!(server.commands_with_files(), [].into());
}

#[tokio::test]
async fn a_command_runs_in_its_folder_or_else_the_sessions() {
    let server = Server::start().await;
    server.write("project/sub dir/file", "");
    rpc!(server, sessions.open_session, OpenSessionRequest { workspace: "project".into() }).await.unwrap();
    for (cwd, expected) in [("", "project"), ("sub dir", "project/sub dir"), (server.work("").to_str().unwrap(), "")] {
        let (_, output) = server.run(request(Spec::Process(ProcessSpec { cwd: cwd.into(), ..process("pwd") }))).await;
        assert_eq!(output.text.trim_end(), server.work(expected).to_str().unwrap());
    }
    let missing = rpc!(server, sessions.open_session, OpenSessionRequest { workspace: "gone".into() }).await;
    assert_eq!(missing.unwrap_err().reason, Reason::WorkspaceMissing);
}

#[tokio::test]
async fn the_environment_is_layered_and_its_values_are_erased() {
    let mut server = Server::prepare("");
    server.env.extend(
        [("PLAIN", "runner"), ("LAYER", "runner"), ("GH_TOKEN", "hidden-1"), ("GIT_TERMINAL_PROMPT", "1")]
            .map(|(k, v)| (k.into(), v.into())),
    );
    let server = server.launched().await;
    let env = [("LAYER".into(), "session".into()), ("DEPLOY_TOKEN".into(), "secret-of-session".into())].into();
    let opened = rpc!(server, sessions.open_session, OpenSessionRequest { env }).await.unwrap();
    let spec = ProcessSpec {
        env: [("OWN".into(), "secret-of-task".into())].into(),
        ..process("cat; env | sed s/secret.of/passed/")
    };
    let (task, output) = server.run(request(Spec::Process(spec))).await;
    assert_has!(output.text, "PLAIN=runner", "LAYER=session", "DEPLOY_TOKEN=passed-session", "OWN=passed-task");
    assert_has!(output.text, "NO_COLOR=1", "TERM=dumb", "SHELL=/", "GIT_TERMINAL_PROMPT=1", "PAGER=cat");
    assert!(
        !output.text.contains("hidden-1")
            && !output.text.contains("SIDEWORK_")
            && !format!("{task:?}{opened:?}").contains("secret-of")
    );

    let base_env = [("CALLER".into(), "yes".into()), ("CALLER_API_KEY".into(), "hidden-2".into())].into();
    let (_, output) = server
        .run(StartTaskRequest { base_env, ..shell("echo $CALLER,$CALLER_API_KEY,$PLAIN,$GIT_TERMINAL_PROMPT") })
        .await;
    assert_eq!(output.text, "yes,,,0\n");

    rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap();
    let holders = async || {
        files(&server.state)
            .into_iter()
            .filter(|(_, bytes)| bytes.windows(9).any(|part| part == b"secret-of"))
            .map(|(path, _)| path)
            .collect::<Vec<_>>()
    };
    eventually(holders, Vec::is_empty).await;
}

#[tokio::test]
async fn the_child_inherits_no_descriptor_mask_or_ignored_signal() {
    let mut server = Server::prepare("");
    server.preamble = "exec 7</dev/null; trap '' HUP QUIT USR2; ulimit -Sn 777".into();
    let server = server.launched().await;
    let argv = |words: &[&str]| {
        request(Spec::Process(ProcessSpec { argv: words.iter().map(|word| word.to_string()).collect(), ..process("") }))
    };
    assert_has!(
        server.run(argv(&["cat", "/proc/self/status"])).await.1.text,
        "SigBlk:\t0000000000000000",
        "SigIgn:\t0000000000000000"
    );
    assert_eq!(server.run(shell("ls /proc/$$/fd; ulimit -n")).await.1.text, "0\n1\n2\n777\n");
    assert_eq!(server.run(argv(&["printf", "%s|", "a b", "$HOME", ""])).await.1.text, "a b|$HOME||");
}

#[tokio::test]
async fn any_text_that_a_shell_takes_runs_unchanged() {
    let server = Server::start().await;
    let body = "é 'q' \"$x\" \\ `y`\n".repeat(50_000);
    let command = format!("cat > copy <<'END'\n{body}END\necho $# $LINENO; exit 3 # a comment");
    assert!(command.len() > 850_000);
    let (task, output) = server.run(shell(&command)).await;
    assert_eq!((task.process().unwrap().exit_code, output.text.as_str()), (Some(3), "0 50003\n"));
    assert!(server.read("copy") == body && task.process().unwrap().command_truncated);
    assert_eq!(server.run(shell("-x 2>/dev/null; echo after")).await.1.text, "after\n");
}

#[tokio::test]
async fn signalling_its_own_group_hurts_no_other_task() {
    let server = Server::start().await;
    let other = server.spawn(shell("sleep 120")).await;
    let (task, _) = server.run(shell("kill -TERM $PPID; kill -KILL 0")).await;
    assert_eq!((task.status(), task.process().unwrap().signal), (TaskStatus::Failed, 9));
    assert_eq!(server.get(&other.task_id).await.process().unwrap().live_pids.len(), 1);
}

#[tokio::test]
async fn a_repeated_request_runs_once() {
    let server = Server::start().await;
    let request =
        StartTaskRequest { request_id: "once".into(), ..shell(&format!("echo x >> count; {}; echo done", gate("go"))) };
    let release = async { (server.first_active("process").await, server.write("go", "")) };
    let (first, second, _) = tokio::join!(server.run(request.clone()), server.run(request.clone()), release);
    let late = server.run(request.clone()).await;
    assert_eq!(
        [&first, &second].map(|(task, output)| (&task.task_id, output.text.as_str())),
        [(&late.0.task_id, "done\n"); 2]
    );
    assert_eq!((late.1.text.as_str(), server.read("count").as_str()), ("done\n", "x\n"));

    let changed = StartTaskRequest { request_id: "once".into(), ..shell("true") };
    assert_eq!(server.try_run(changed.clone()).await.unwrap_err().reason, Reason::RequestConflict);
    assert_ne!(server.run(StartTaskRequest { session_id: "other".into(), ..changed }).await.0.task_id, late.0.task_id);
}

#[tokio::test]
async fn the_limit_counts_tasks_started_in_the_background_and_is_checked_first() {
    let server = Server::with("[tasks]\nmax_running = 1").await;
    let (detached, _) = server.run(StartTaskRequest { detach_after: millis(1), ..shell("sleep 120") }).await;
    assert_eq!(detached.background_reason(), BackgroundReason::AutoDetached);
    let raced = join_all((0..4).map(|_| server.try_run(behind(shell("echo $$ >> ran; exec sleep 120"))))).await;
    let (accepted, refused): (Vec<_>, Vec<_>) = raced.into_iter().partition(Result::is_ok);
    assert_eq!(
        refused.into_iter().map(|refusal| refusal.unwrap_err().reason.as_str()).collect::<Vec<_>>(),
        ["task.limit_exceeded"; 3]
    );
    let winner = &accepted[0].as_ref().unwrap().0;
    assert_eq!(server.pid_in("ran").await, winner.process().unwrap().pid);
    server.stop(&winner.task_id).await;
    assert_eq!(server.run(shell("true")).await.0.status(), TaskStatus::Completed);
    server.spawn(shell("true")).await;
}

#[tokio::test]
async fn a_detach_returns_the_output_so_far_and_loses_none() {
    let server = Server::start().await;
    let detach = async {
        let task_id = server.first_active("process").await.task_id;
        server.printed(&task_id, "early").await;
        rpc!(server, tasks.detach_task, DetachTaskRequest { task_id }).await.unwrap();
    };
    let ((task, output), ()) =
        tokio::join!(server.run(shell(&format!("echo early; {}; echo late", gate("go")))), detach);
    assert_eq!(
        (task.is_running(), task.background_reason(), output.text.as_str()),
        (true, BackgroundReason::Detached, "early\n")
    );
    server.write("go", "");
    assert_eq!(server.raw(&task.task_id).await, b"early\nlate\n");
    assert_eq!(server.notified().await, [format!("task:{}:completed", task.task_id)]);
}

#[tokio::test]
async fn the_deadline_counts_from_the_start_and_outlasts_a_detach() {
    let server = Server::start().await;
    let (task, _) =
        server.run(StartTaskRequest { detach_after: millis(1), timeout: millis(1500), ..shell("sleep 120") }).await;
    let instant = |at: Option<prost_types::Timestamp>| sidework_proto::time::instant(&at.unwrap());
    assert_eq!((task.background, instant(task.deadline) - instant(task.started_at)), (true, 1500));
    assert_eq!(server.ended(&task.task_id).await.0.status(), TaskStatus::TimedOut);
}

#[tokio::test]
async fn a_stream_gives_the_task_its_live_output_and_its_end() {
    let server = Server::start().await;
    let mut events = Box::pin(server.client.run(shell(&format!("echo one; {}; echo two; exit 5", gate("go")))));
    assert!(events.try_next().await.unwrap().unwrap().task.unwrap().process().unwrap().pid > 0);
    assert_eq!(events.try_next().await.unwrap().unwrap().data, "one\n");
    server.write("go", "");
    let rest: Vec<_> = events.try_collect().await.unwrap();
    assert_eq!(
        (rest.len(), &rest[0].data[..], rest[1].task.as_ref().unwrap().process().unwrap().exit_code),
        (2, &b"two\n"[..], Some(5))
    );
    assert_eq!(server.notified().await, [""; 0]);
}

#[tokio::test]
async fn a_task_whose_caller_is_lost_is_detached_and_notified_even_if_it_has_ended() {
    let server = Server::with("[tasks]\nlost_caller_grace = '300ms'").await;
    let mut expected = Vec::new();
    for ends_first in [false, true] {
        let mut events = Box::pin(server.client.run(shell(&format!("{}; rm go; echo result", gate("go")))));
        let task_id = events.try_next().await.unwrap().unwrap().task.unwrap().task_id;
        drop(events);
        if !ends_first {
            assert!(eventually(async || server.get(&task_id).await, |task| task.background).await.is_running());
        }
        server.write("go", "");
        expected.push(format!("task:{task_id}:completed"));
        let told = eventually(async || server.notifications().await, |told| told.len() == expected.len()).await;
        assert_eq!(told.last().unwrap().task.as_ref().unwrap().background_reason(), BackgroundReason::CallerLost);
    }
    assert_eq!(server.notified().await, expected);
}

#[tokio::test]
async fn lists_show_active_tasks_unless_asked_and_page_newest_first() {
    let server = Server::start().await;
    let foreground = server.run(shell("true")).await.0.task_id;
    let mut ids = Vec::new();
    for command in ["true", "sleep 120", "true", "sleep 120", "true"] {
        ids.insert(0, server.spawn(shell(command)).await.task_id);
    }
    join_all([0, 2, 4].map(|index| server.ended(&ids[index]))).await;
    let names = |tasks: Vec<Task>| tasks.into_iter().map(|task| task.task_id).collect::<Vec<_>>();
    assert_eq!(names(server.active().await), [&*ids[1], &*ids[3]]);

    let (mut paged, mut page_token) = (Vec::new(), String::new());
    for more in [true, true, false] {
        let page = rpc!(server, tasks.list_tasks, ListTasksRequest { active_only: Some(false), limit: 2, page_token })
            .await
            .unwrap();
        assert_eq!(!page.next_page_token.is_empty(), more);
        (page_token, _) = (page.next_page_token, paged.extend(names(page.tasks)));
    }
    assert_eq!(paged, ids);
    let everything =
        rpc!(server, tasks.list_tasks, ListTasksRequest { active_only: Some(false), include_foreground: true })
            .await
            .unwrap();
    assert_eq!(everything.tasks.last().unwrap().task_id, foreground);
    assert_eq!(
        rpc!(server, tasks.list_tasks, ListTasksRequest { session_id: "other".into() }).await.unwrap().tasks,
        []
    );
}

#[tokio::test]
async fn a_watcher_sees_the_active_tasks_and_then_each_change() {
    let server = Server::start().await;
    let task_id = server.spawn(shell("sleep 120")).await.task_id;
    let mut changes = rpc!(server, tasks.watch_tasks, WatchTasksRequest {}).await.unwrap();
    let mut next =
        async || changes.message().await.unwrap().unwrap().task.map(|task| (task.status(), task.stopping)).unwrap();
    assert_eq!(next().await, (TaskStatus::Running, false));
    server.stop(&task_id).await;
    assert_eq!([next().await, next().await], [(TaskStatus::Running, true), (TaskStatus::Killed, false)]);
}
