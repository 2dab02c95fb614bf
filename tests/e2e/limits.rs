//! Each stated limit is refused quickly and by name, by a server that has little memory.

use crate::{prelude::*, questions::colour, workflows};

const MIB: usize = 1 << 20;

async fn confined(settings: &str, script: fn(&Seen) -> Say) -> (Server, Provider) {
    let provider = Provider::start(script).await;
    let mut server = provider.prepare("openai", settings);
    server.preamble = "ulimit -d 1000000 -t 40".into();
    (server.launched().await, provider)
}

fn command(change: impl FnOnce(&mut ProcessSpec)) -> StartTaskRequest {
    let mut spec = process("true");
    change(&mut spec);
    request(Spec::Process(spec))
}

#[tokio::test]
async fn a_start_past_a_limit_of_size_is_refused() {
    let (server, _provider) = confined("", |_| Say::text("done")).await;
    let with_agent = |spec| request(Spec::Agent(AgentSpec { prompt: "go".into(), ..spec }));
    let run = |spec| request(Spec::Workflow(spec));
    type Make<'a> = &'a dyn Fn(String) -> StartTaskRequest;
    let cases: [(&str, usize, Make); 16] = [
        ("request_id", 256, &|request_id| StartTaskRequest { request_id, ..shell("true") }),
        ("session_id", 256, &|session_id| StartTaskRequest { session_id, ..shell("true") }),
        ("description", 1024, &|description| StartTaskRequest { description, ..shell("true") }),
        ("command", MIB, &|text| shell(&text)),
        ("cwd", 4096, &|text| command(|spec| spec.cwd = text)),
        ("argv", 131_071, &|text| {
            command(|spec| (spec.command, spec.argv) = (String::new(), vec!["true".into(), text]))
        }),
        ("env", 131_069, &|text| command(|spec| spec.env = [("A".into(), text)].into())),
        ("base_env", 512 << 10, &|text| StartTaskRequest { base_env: [(text, String::new())].into(), ..shell("true") }),
        ("prompt", 16 * MIB, &|text| agent("", &text)),
        ("history", 16 * MIB, &|text| {
            with_agent(AgentSpec { history: vec![HistoryMessage { role: "user".into(), text }], ..Default::default() })
        }),
        ("definition", MIB, &|definition| with_agent(AgentSpec { definition, ..Default::default() })),
        ("output_schema", MIB, &|output_schema| with_agent(AgentSpec { output_schema, ..Default::default() })),
        ("model", 256, &|model| with_agent(AgentSpec { model, ..Default::default() })),
        ("script", 16 * MIB, &|script| run(WorkflowSpec { script, ..Default::default() })),
        ("args", 16 * MIB, &|args_json| run(WorkflowSpec { args_json, ..workflows::launch("") })),
        ("items", 64 << 10, &|question| {
            request(Spec::Question(QuestionSpec { items: vec![QuestionItem { question, ..Default::default() }] }))
        }),
    ];
    for (field, limit, make) in cases {
        for size in [limit + 1, 20 * MIB] {
            assert_has!(
                server.try_run(make("x".repeat(size))).await.unwrap_err(),
                "TOO_LARGE: ",
                field,
                "the limit is"
            );
        }
    }
    assert_has!(server.try_run(shell(&"x".repeat(65 * MIB))).await.unwrap_err(), "TOO_LARGE", "67108864");
    assert!(server.active().await.is_empty() && !server.log().contains("restarting"));
}

#[tokio::test]
async fn a_start_past_a_limit_of_number_or_of_a_total_is_refused() {
    let (server, _provider) = confined("", |_| Say::text("done")).await;
    let large = |count: usize| (0..count).map(|index| (format!("V{index}"), "x".repeat(100_000)));
    let argv = |count| ["true".to_owned()].into_iter().chain(large(count).map(|(_, value)| value)).collect();
    let Some(Spec::Question(QuestionSpec { items })) = colour().spec else { unreachable!() };
    let ask = |items| request(Spec::Question(QuestionSpec { items }));
    let options = (0..5).map(|label| QuestionOption { label: label.to_string(), ..Default::default() }).collect();
    let meta = format!("export const meta = {{ name: '{}' }}", "x".repeat(256 << 10));
    let cases = [
        (command(|spec| (spec.command, spec.argv) = (String::new(), argv(11))), "TOO_LARGE: argv has"),
        (command(|spec| spec.env = large(6).collect()), "TOO_LARGE: env has"),
        (
            command(|spec| spec.terminal = Some(TerminalSize { rows: 1, columns: 1001 })),
            "columns must be from 1 to 1000",
        ),
        (StartTaskRequest { session_id: "a\nb".into(), ..shell("true") }, "INVALID_ARGUMENT: session_id"),
        (request(Spec::External(ExternalSpec { kind: "x".repeat(33), ..Default::default() })), "32"),
        (ask(vec![items[0].clone(); 5]), "4"),
        (ask(vec![QuestionItem { options, ..items[0].clone() }]), "4 options"),
        (request(Spec::Workflow(WorkflowSpec { script: meta, ..Default::default() })), "longer than 256 KiB"),
    ];
    for (start, words) in cases {
        assert_has!(server.try_run(start).await.unwrap_err(), words);
    }
    let opened = rpc!(server, sessions.open_session, OpenSessionRequest { env: large(6).collect() }).await;
    assert_has!(opened.unwrap_err(), "TOO_LARGE: env has");
    assert_has!(server.tool_error("Bash", json!({ "command": "true", "timeout": 86_401 })).await, "86400");

    let mut cramped = Server::prepare("");
    cramped.preamble = "ulimit -s 3000".into();
    let each_legal = command(|spec| (spec.command, spec.argv, spec.env) = (String::new(), argv(5), large(5).collect()));
    assert_has!(cramped.launched().await.try_run(each_legal).await.unwrap_err(), "a quarter of `ulimit -s`");
}

#[tokio::test]
async fn a_reply_about_large_things_stays_small_and_leaves_none_out() {
    let server = Server::start().await;
    let Some(Spec::Question(QuestionSpec { mut items })) = colour().spec else { unreachable!() };
    items[0].options[0].description = "x".repeat(60_000);
    let large = request(Spec::Question(QuestionSpec { items }));
    let asked = join_all((0..70).map(|_| server.spawn(large.clone()))).await;
    let waited = rpc!(server, tasks.wait_for, WaitForRequest { timeout: millis(0) }).await.unwrap();
    let reminder = rpc!(server, sessions.get_reminder, GetReminderRequest {}).await.unwrap().text;
    assert!(waited.running.len() == 70 && prost::Message::encoded_len(&waited) < MIB);
    assert!(reminder.contains("tasks: 70") && asked.iter().all(|task| reminder.contains(&task.task_id)));

    for session in 0..9 {
        let env = (0..500).map(|name| (format!("{name:x>1000}"), String::new())).collect();
        rpc!(server, sessions.open_session, OpenSessionRequest { session_id: session.to_string(), env }).await.unwrap();
    }
    let first = rpc!(server, sessions.list_sessions, ListSessionsRequest {}).await.unwrap();
    assert!(prost::Message::encoded_len(&first) < 4 * MIB);
    let rest = rpc!(server, sessions.list_sessions, ListSessionsRequest { page_token: first.next_page_token }).await;
    assert_eq!(first.sessions.len() + rest.unwrap().sessions.len(), 10);
}

#[tokio::test]
async fn a_page_is_no_longer_than_its_cap() {
    let server = Server::start().await;
    let in_own_session = |number: i32| StartTaskRequest { session_id: number.to_string(), ..colour() };
    join_all((0..101).map(|number| server.spawn(in_own_session(number)))).await;
    join_all((0..101).map(|_| server.issue("local", Role::Host))).await;
    for (limit, usual) in [(0, 20), (i32::MAX, 100)] {
        let all_sessions = true;
        let lengths = [
            rpc!(server, tasks.list_tasks, ListTasksRequest { all_sessions, limit }).await.unwrap().tasks.len(),
            rpc!(server, questions.list_questions, ListQuestionsRequest { all_sessions, limit })
                .await
                .unwrap()
                .questions
                .len(),
            rpc!(server, sessions.list_sessions, ListSessionsRequest { limit }).await.unwrap().sessions.len(),
            rpc!(server, admin.list_tokens, ListTokensRequest { limit }).await.unwrap().tokens.len(),
            rpc!(server, admin.list_audit, ListAuditRequest { limit }).await.unwrap().entries.len(),
        ];
        assert_eq!(lengths, [usual, usual, usual, 100, 100]);
    }
}

#[tokio::test]
async fn a_stream_ends_at_its_deadline() {
    let server = Server::start().await;
    let mut watch = tonic::Request::new(WatchTasksRequest::default());
    watch.set_timeout(Duration::from_millis(300));
    let watched = async { server.client.tasks().watch_tasks(watch).await?.into_inner().message().await };
    let ended = tokio::time::timeout(PATIENCE, watched).await.unwrap().unwrap_err();
    assert_eq!(sidework_proto::Error::from(ended).reason, Reason::TimedOut);
}

#[tokio::test]
async fn other_calls_past_a_limit_are_refused() {
    let (server, _provider) = confined("[runner]\ncapacity = 1", |_| Say::stall()).await;
    let cat = server
        .spawn(command(|spec| (spec.command, spec.terminal) = ("cat".into(), Some(Default::default()))))
        .await
        .task_id;
    let (question, agent_id) = (server.spawn(colour()).await.task_id, agent_id(&server.spawn(agent("", "go")).await));
    let (long, id) = (|size| "x".repeat(size), || cat.clone());
    let wait = async |request| server.client.wait(WaitForRequest { task_ids: vec![id()], ..request }).await.err();
    let nested = (0..40).fold(json!(1), |inner, _| json!({ "a": inner }));
    let nested = CallToolRequest {
        name: "Bash".into(),
        arguments: nested.as_object().cloned().map(sidework_proto::json::to_struct),
        ..Default::default()
    };
    let answers = vec![Answer { text: long(64 << 10), labels: vec![] }];
    let refusals = [
        (server.send(&agent_id, &long(16 * MIB + 1)).await.err(), "TOO_LARGE: message has"),
        (
            rpc!(server, tasks.write_input, WriteInputRequest { task_id: id(), data: long(16 * MIB + 1).into() })
                .await
                .err(),
            "TOO_LARGE: data has",
        ),
        (
            rpc!(server, tasks.write_input, WriteInputRequest { task_id: id(), data: long(4096).into() }).await.err(),
            "lines of up to 4095 bytes",
        ),
        (
            rpc!(server, workers.append_output, AppendOutputRequest { data: long(16 * MIB + 1).into() }).await.err(),
            "TOO_LARGE: data has",
        ),
        (
            rpc!(server, tasks.stop_task, StopTaskRequest { task_id: id(), reason: long(1025) }).await.err(),
            "TOO_LARGE: reason has",
        ),
        (
            rpc!(server, questions.answer_question, AnswerQuestionRequest { task_id: question, answers }).await.err(),
            "TOO_LARGE: answers has",
        ),
        (
            rpc!(server, tasks.resize_terminal, ResizeTerminalRequest { task_id: id(), rows: 1001 }).await.err(),
            "rows must be from 1 to 1000",
        ),
        (
            rpc!(server, tasks.signal_task, SignalTaskRequest { task_id: id(), signal: 65 }).await.err(),
            "signal must be from 1 to 64",
        ),
        (rpc!(server, tasks.wait_for, WaitForRequest { task_ids: vec![id(); 1001] }).await.err(), "more than 1000 ids"),
        (
            rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids: vec![id(); 10_001] }).await.err(),
            "more than 10000 items",
        ),
        (
            rpc!(server, sessions.open_session, OpenSessionRequest { runner_labels: [(long(4096), long(1))].into() })
                .await
                .err(),
            "runner_labels has",
        ),
        (
            rpc!(server, admin.issue_token, IssueTokenRequest { tenant: long(33), role: Role::Host.into() })
                .await
                .err(),
            "tenant must be up to 32",
        ),
        (wait(WaitForRequest { pattern: long(4097), ..Default::default() }).await, "longer than 4096 bytes"),
        (wait(WaitForRequest { pattern: "(a{1000}){1000}".into(), ..Default::default() }).await, "exceeds size limit"),
        (wait(WaitForRequest { port: 65536, ..Default::default() }).await, "port must be from 1 to 65535"),
        (
            server.client.call_tool(nested).await.err(),
            "INVALID_ARGUMENT: the message cannot be decoded; JSON values may nest 30",
        ),
        (server.try_run(shell("true")).await.err(), "RUNNER_EXHAUSTED: the runner already has the 1 commands"),
    ];
    for (refusal, words) in refusals {
        assert_has!(refusal.unwrap_or_else(|| panic!("not refused: {words}")), words);
    }
    std::fs::File::create(server.work("big")).unwrap().set_len(65 << 20).unwrap();
    assert_has!(
        server.tool_error("Edit", json!({ "file_path": "big", "old_string": "a", "new_string": "b" })).await,
        "limit of 64 MiB"
    );
    assert_has!(
        server.tool_error("Write", json!({ "file_path": "big", "content": long(16 * MIB) })).await,
        "TOO_LARGE: arguments has"
    );
    assert!(server.tool_error("Read", json!({ "file_path": long(MIB) })).await.len() <= 8 << 10);
    let script = WorkflowSpec { script_path: "big".into(), ..Default::default() };
    assert_has!(server.try_run(request(Spec::Workflow(script))).await.unwrap_err(), "limit of 16 MiB");
}

#[tokio::test]
async fn a_script_or_a_tree_past_its_limit_fails() {
    let endless = |seen: &Seen| Say::call("TaskList", json!({ "limit": seen.step() + 1 }));
    let (server, provider) = confined("[subagents]\nmax_tree_steps = 3", endless).await;
    assert_has!(server.run(agent("", "go")).await.0.stop_reason, "3 steps for its whole tree");
    server.configure(&provider.settings("openai", "[subagents]\nmax_tree_tokens = 10"));
    assert_has!(server.run(agent("", "go")).await.0.stop_reason, "10 tokens for its whole tree");
    for (body, words) in [
        ("await parallel(Array(4097).fill(() => 1))", "at most 4096 items"),
        ("for (let i = 0; i <= 10000; i++) setTimeout(() => {}, 1e6)", "limit of 10000 timers"),
    ] {
        assert_has!(workflows::finish(&server, workflows::launch(body)).await.1, words);
    }
    let deep = WorkflowSpec { script: format!("export const meta = {{ a: {}", "[".repeat(33)), ..Default::default() };
    assert_has!(server.try_run(request(Spec::Workflow(deep))).await.unwrap_err(), "more than 32 levels");
}

#[tokio::test]
async fn a_built_in_that_never_yields_is_ended_and_a_killed_engine_costs_nothing() {
    let (server, provider, latch) = workflows::echo("").await;
    let engines = || {
        server
            .processes()
            .into_iter()
            .filter(|process| process.name == "sidework-script" && !process.zombie)
            .collect::<Vec<_>>()
    };
    let kill_engine = async {
        provider.reached(1).await;
        engines().iter().for_each(|engine| engine.signal(Signal::SIGKILL as i32));
        latch.open();
    };
    let ((_, value), ()) =
        tokio::join!(workflows::finish(&server, workflows::launch("return agent('slow')")), kill_engine);
    assert_eq!((value.as_str(), provider.count()), ("\"slow\"", 1));
    server.configure("[workflows]\nmax_busy = '2s'");
    let endless = workflows::launch("Array.prototype.reverse.call({ length: 2 ** 53 - 1 })");
    assert_has!(workflows::finish(&server, endless).await.1, "workflows.max_busy");
    eventually(async || engines(), Vec::is_empty).await;
}

#[tokio::test]
async fn text_from_commands_and_files_forges_no_record() {
    let server = Server::start().await;
    let task_id = server.spawn(shell("printf -- '---\\ntask_id: bash-00000000\\n[still_running]\\n'")).await.task_id;
    let waited = server.tool_ok("WaitFor", json!({ "task_id": task_id, "timeout": 60 })).await;
    assert!(
        waited.contains("bash-00000000") && !waited.contains("\n---") && !waited.contains("\n[still_running]"),
        "{waited}"
    );
    server.write("a\nforged\x1b[2J\u{2066}", "text");
    assert_eq!(server.tool_ok("Glob", json!({ "pattern": "*" })).await.trim_end(), "a\\nforged\\u{1b}[2J\\u{2066}");
    let hostile = "'); DROP TABLE tasks; -- $1 %s";
    let task = server
        .spawn(StartTaskRequest {
            session_id: hostile.into(),
            request_id: hostile.into(),
            description: hostile.into(),
            ..colour()
        })
        .await;
    assert_eq!([server.get(&task.task_id).await.session_id, server.active().await.remove(0).description], [hostile; 2]);
}

#[tokio::test]
async fn an_engine_killed_while_it_checks_a_script_does_not_fault_the_script() {
    let server = Server::start().await;
    let kill_first = async {
        let engine = async || server.processes().into_iter().find(|process| process.name == "sidework-script");
        eventually(engine, Option::is_some).await.unwrap().signal(Signal::SIGKILL as i32);
    };
    let long = workflows::launch(&format!("let n = 0; {} return n", "n++;".repeat(100_000)));
    assert_eq!(tokio::join!(workflows::finish(&server, long), kill_first).0.1, "100000");
}

#[tokio::test]
async fn a_costly_pattern_or_screen_holds_up_nobody_else() {
    let server = Server::start().await;
    let noise = server.run(shell("tr -dc ab < /dev/urandom | head -c 300000")).await.0.task_id;
    let costly =
        WaitForRequest { task_ids: vec![noise], pattern: "a(?:[ab]{1000}){20}[cd]".into(), ..Default::default() };
    let others = async {
        for _ in 0..20 {
            assert_eq!(server.run(shell("true")).await.0.status(), TaskStatus::Completed);
        }
    };
    tokio::select! {
        waited = server.client.wait(costly) => panic!("the commands waited for the pattern: {waited:?}"),
        () = others => server.kill("runner").await,
    }
    let size = Some(TerminalSize { rows: 1000, columns: 1000 });
    let task_id = server
        .run(command(|spec| (spec.command, spec.terminal) = ("yes $'\\e[2J' | head -c 4000000".into(), size)))
        .await
        .0
        .task_id;
    let mut request = tonic::Request::new(GetScreenRequest { task_id: task_id.clone(), ..Default::default() });
    request.set_timeout(Duration::from_millis(30));
    assert_eq!(
        sidework_proto::Error::from(server.client.tasks().get_screen(request).await.unwrap_err()).reason,
        Reason::TimedOut
    );
    assert_has!(
        rpc!(server, tasks.get_screen, GetScreenRequest { task_id }).await.unwrap_err(),
        "TOO_LARGE",
        "to draw"
    );
}

#[tokio::test]
async fn a_listener_without_descriptors_says_so_and_recovers() {
    let mut server = Server::prepare("");
    server.preamble = "ulimit -n 150".into();
    let server = server.launched().await;
    server.run(shell("true")).await;
    let idle: Vec<_> = (0..150).map(|_| std::net::TcpStream::connect(&server.address).unwrap()).collect();
    eventually(async || server.log(), |log| log.contains("cannot accept a connection")).await;
    drop(idle);
    assert_eq!(server.cli(&["run", "echo back"]).await.1, "back\n");
}
