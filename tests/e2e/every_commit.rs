//! Each story is told again and again, with its service dying just before, and just after, each commit in turn.
//! On PostgreSQL each commit goes through in turn with its answer lost, as when the database crashes.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::{prelude::*, questions::colour, workflows};

/// Arms each commit of a service in turn, until a story ends before its fault has struck.
struct Faults {
    service: &'static str,
    sides: &'static [&'static str],
    struck: u32,
    armed: Option<PathBuf>,
}

impl Faults {
    fn of(service: &'static str) -> Faults {
        let sides: &[&str] =
            if std::env::var("SIDEWORK_TEST_POSTGRES").is_ok() { &["unanswered"] } else { &["before", "after"] };
        Faults { service, sides, struck: 0, armed: None }
    }

    /// Arms the next fault, and gives a name for that telling of the story.
    async fn next(&mut self, server: &Server) -> Option<String> {
        self.disarm();
        let place = format!("{}-{}", self.service, self.sides.first()?);
        server.healthy().await;
        let file = self.armed.insert(server.root.join(format!("crash/{place}-commit")));
        let draft = file.with_extension("new");
        fs::write(&draft, self.struck.to_string()).and(fs::rename(&draft, file)).unwrap();
        println!("{place}-{}", self.struck);
        Some(format!("{place}-{}", self.struck))
    }

    fn disarm(&mut self) {
        let Some(file) = self.armed.take() else { return };
        if fs::remove_file(&file).is_ok() {
            assert!(self.struck >= 3, "{file:?} struck only {} times", self.struck);
            (self.sides, self.struck) = (&self.sides[1..], 0);
        } else {
            self.struck += 1;
        }
    }
}

fn named(name: &str, start: StartTaskRequest) -> StartTaskRequest {
    StartTaskRequest { session_id: name.into(), ..start }
}

fn leased(lease: u64) -> StartTaskRequest {
    request(Spec::External(ExternalSpec { kind: "job".into(), lease: millis(lease), ..Default::default() }))
}

/// Takes the session's notifications, and gives the status in each.
async fn told(server: &Server, name: &str) -> Vec<TaskStatus> {
    let list = || rpc!(server, sessions.list_notifications, ListNotificationsRequest { session_id: name.into() });
    let notifications = list().await.unwrap().notifications;
    let ids = notifications.iter().map(|notification| notification.id.clone()).collect();
    rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids }).await.unwrap();
    assert_eq!(list().await.unwrap().notifications, [], "{name}");
    notifications.iter().map(|notification| notification.task.as_ref().unwrap().status()).collect()
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_commands() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let start = StartTaskRequest {
            request_id: name.into(),
            ..named(name, shell(&format!("echo a >> {name}; echo out; exit 3")))
        };
        let (task, output) = server.run(start.clone()).await;
        assert_eq!(server.run(start).await.0.task_id, task.task_id, "{name}");
        assert_eq!((task.process().unwrap().exit_code, output.text.as_str()), (Some(3), "out\n"), "{name}");
        let waited = server.spawn(named(name, shell(&format!("echo b >> {name}")))).await.task_id;
        assert_eq!(
            server
                .client
                .wait(WaitForRequest { task_ids: vec![waited], ..Default::default() })
                .await
                .unwrap()
                .ended
                .len(),
            1
        );
        let stopped = server.spawn(named(name, shell("exec sleep 600"))).await;
        assert!(
            server.stop(&stopped.task_id).await.status() == TaskStatus::Killed
                && !is_alive(stopped.process().unwrap().pid)
        );
        assert_eq!(
            (told(&server, name).await, server.read(name)),
            (vec![TaskStatus::Killed], "a\nb\n".into()),
            "{name}"
        );
        let deleted = rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id: task.task_id.clone() }).await;
        assert!(
            deleted.err().is_none_or(|error| error.reason == Reason::TaskNotFound)
                && !server.commands_with_files().contains(&task.task_id)
        );
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_questions_external_tasks_file_tools_and_sessions() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        rpc!(server, sessions.open_session, OpenSessionRequest { session_id: name.into(), model: "m".into() })
            .await
            .unwrap();
        let (task_id, answers) =
            (server.spawn(named(name, colour())).await.task_id, vec![Answer { text: "Teal".into(), labels: vec![] }]);
        rpc!(
            server,
            questions.answer_question,
            AnswerQuestionRequest { task_id: task_id.clone(), answers, request_id: name.into() }
        )
        .await
        .unwrap();
        assert_eq!(server.view(&task_id).await.text, r#"{"answers":{"Colour?":"Teal"}}"#);
        server
            .ended(&server.spawn(StartTaskRequest { timeout: millis(1), ..named(name, colour()) }).await.task_id)
            .await;

        let task_id = server.spawn(named(name, leased(60_000))).await.task_id;
        rpc!(
            server,
            workers.append_output,
            AppendOutputRequest { task_id: task_id.clone(), epoch: 1, data: "a".into(), offset: Some(0) }
        )
        .await
        .unwrap();
        let outcome = WorkOutcome::Failed.into();
        rpc!(
            server,
            workers.settle_task,
            SettleTaskRequest { task_id: task_id.clone(), epoch: 1, outcome, result: "b".into() }
        )
        .await
        .unwrap();
        assert_eq!(server.view(&task_id).await.text, "ab");

        server.write(name, "a");
        let (said, _) = server.tool("Edit", json!({ "file_path": name, "old_string": "a", "new_string": "aa" })).await;
        assert!(
            server.read(name) == "aa" || (server.read(name) == "a" && said.contains("may or may not")),
            "{name}: {said}"
        );
        let cut_short = server.spawn(named(name, colour())).await.task_id;
        rpc!(server, sessions.close_session, CloseSessionRequest { session_id: name.into() }).await.unwrap();
        assert_eq!(server.get(&cut_short).await.stopped_by, "session_close");
        assert_eq!(
            told(&server, name).await,
            [TaskStatus::Completed, TaskStatus::TimedOut, TaskStatus::Failed],
            "{name}"
        );
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_tokens_and_runners() {
    let server = Server::start().await;
    let runner_id = server.run(shell("true")).await.0.process().unwrap().runner_id.clone();
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let holder = server.issue("local", Role::Host).await;
        for resume in [false, true] {
            rpc!(server, admin.drain_runner, DrainRunnerRequest { runner_id: runner_id.clone(), resume })
                .await
                .unwrap();
            let started = holder.client.start(named(name, shell("true"))).await;
            assert_eq!(started.err().map(|error| error.reason), (!resume).then_some(Reason::NoRunner), "{name}");
        }
        let _ = rpc!(server, admin.revoke_token, RevokeTokenRequest { token_id: holder.token_id.clone() }).await;
        assert_eq!(holder.client.start(shell("true")).await.unwrap_err().reason, Reason::Unauthenticated, "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_input_and_signals() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let reader = ProcessSpec { open_stdin: true, ..process("cat; echo closed; exec sleep 600") };
        let task_id = server.spawn(named(name, request(Spec::Process(reader)))).await.task_id;
        for _ in 0..2 {
            let (task_id, request_id) = (task_id.clone(), name.into());
            rpc!(server, tasks.write_input, WriteInputRequest { task_id, request_id, data: "a".into() }).await.unwrap();
        }
        rpc!(server, tasks.write_input, WriteInputRequest { task_id: task_id.clone(), close: true }).await.unwrap();
        assert_eq!(server.printed(&task_id, "closed").await.matched_line, "aclosed", "{name}");
        let signalled =
            rpc!(server, tasks.signal_task, SignalTaskRequest { task_id: task_id.clone(), signal: 15 }).await;
        assert!(signalled.err().is_none_or(|error| error.reason == Reason::WrongState), "{name}");
        assert_eq!(server.ended(&task_id).await.0.process().unwrap().signal, 15, "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Failed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_detach_and_a_lost_caller() {
    let server = Server::with("[tasks]\nlost_caller_grace = '50ms'").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let mut task_ids = Vec::new();
        for detaches in [true, false] {
            let mut events = Box::pin(server.client.run(named(name, shell(&gate(name)))));
            let task_id = events.try_next().await.unwrap().unwrap().task.unwrap().task_id;
            if detaches {
                rpc!(server, tasks.detach_task, DetachTaskRequest { task_id: task_id.clone() }).await.unwrap();
                events.try_collect::<Vec<_>>().await.unwrap();
            } else {
                drop(events);
            }
            eventually(async || server.get(&task_id).await, |task| task.background).await;
            task_ids.push(task_id);
        }
        server.write(name, "");
        join_all(task_ids.iter().map(|task_id| server.ended(task_id))).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Completed; 2], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_lease_that_is_renewed_and_lapses() {
    let server = Server::start().await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task_id = server.spawn(named(name, leased(100))).await.task_id;
        let renewed = rpc!(server, workers.renew_claim, RenewClaimRequest { task_id: task_id.clone(), epoch: 1 }).await;
        assert!(renewed.err().is_none_or(|error| error.reason == Reason::ClaimLost), "{name}");
        assert_has!(server.ended(&task_id).await.0.stop_reason, "silent for its whole lease");
        assert_eq!(told(&server, name).await, [TaskStatus::Lost], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_turn_whose_worker_freezes() {
    let thawed = Arc::new(AtomicBool::new(false));
    let answers = thawed.clone();
    let script = move |_: &Seen| if answers.load(Ordering::SeqCst) { Say::text("done") } else { Say::stall() };
    let (server, provider) = scripted_with("anthropic", "[cluster]\nlease = '300ms'", script).await;
    let worker = server.service_pid("subagent").unwrap();
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        thawed.store(false, Ordering::SeqCst);
        let asked = provider.count();
        let task_id = server.spawn(named(name, agent("", name))).await.task_id;
        provider.reached(asked + 1).await;
        signal(worker, Signal::SIGSTOP);
        // Nothing shows that the turn's lease has lapsed, except that a later and longer one has.
        server.ended(&server.spawn(leased(400)).await.task_id).await;
        thawed.store(true, Ordering::SeqCst);
        signal(worker, Signal::SIGCONT);
        assert_eq!(server.ended(&task_id).await.1.text, "done", "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Completed], "{name}");
    }
}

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

/// That commit comes only after a long wait for the runner, so it is aimed at and not counted up to.
#[tokio::test]
#[ignore = "waits out a frozen runner; .ci/run runs it"]
async fn in_sqlite_of_accepting_a_command_whose_runner_is_away() {
    let story = async |point: &str| {
        let server = Server::start().await;
        let runner = server.service_pid("runner").unwrap();
        signal(runner, Signal::SIGSTOP);
        let strike = async {
            server.first_active("process").await;
            server.arm(point);
            server.crashed(point).await;
            signal(runner, Signal::SIGCONT);
        };
        let (task, ()) = tokio::join!(server.spawn(shell("echo ran >> runs")), strike);
        server.ended(&task.task_id).await;
        assert_eq!((told(&server, "").await, server.read("runs")), (vec![TaskStatus::Completed], "ran\n".into()));
    };
    tokio::join!(story("coordinator-before-commit"), story("coordinator-after-commit"));
}

/// A server that other runners can find again after its coordinator has died.
async fn cluster(settings: &str) -> Server {
    let mut server = Server::prepare(settings).clustered().await;
    server.env.push(("SIDEWORK_CLUSTER_LISTEN".into(), server.logged("cluster")));
    server.restart().await;
    server
}

async fn join_as(server: &Server, name: &str) -> JoinedRunner {
    server.join(name, "local", &[("SIDEWORK_RUNNER_LABELS", name)]).await
}

/// Starts a command on a new runner, and kills that runner.
async fn stranded(server: &Server, name: &str) -> Task {
    let (mut runner, runner_labels) = (join_as(server, name).await, [(name.into(), String::new())].into());
    rpc!(server, sessions.open_session, OpenSessionRequest { session_id: name.into(), runner_labels }).await.unwrap();
    let task = server.spawn(named(name, shell("exec sleep 600"))).await;
    runner.process.kill().await.unwrap();
    task
}

async fn remove_runner(server: &Server, runner_id: &str) {
    let remove =
        async || rpc!(server, admin.remove_runner, RemoveRunnerRequest { runner_id: runner_id.into() }).await.err();
    eventually(remove, |error| error.as_ref().is_none_or(|error| error.reason == Reason::RunnerNotFound)).await;
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_runner_that_is_lost_and_returns() {
    let server = cluster("[cluster]\nrunner_lost_after = '1s'").await;
    // Were they to go, their loss would be among the next story's commits.
    let mut returned = Vec::new();
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task = stranded(&server, name).await;
        assert_eq!(server.ended(&task.task_id).await.0.status(), TaskStatus::Lost, "{name}");
        returned.push(join_as(&server, name).await);
        eventually(async || is_alive(task.process().unwrap().pid), |alive| !alive).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Lost], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_runner_that_is_removed() {
    let server = cluster("").await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let task = stranded(&server, name).await;
        remove_runner(&server, &task.process().unwrap().runner_id).await;
        assert_eq!(told(&server, name).await, [TaskStatus::Lost], "{name}");
        assert_eq!(rpc!(server, admin.list_runners, ListRunnersRequest {}).await.unwrap().runners.len(), 1, "{name}");
    }
}

async fn appending_agents() -> (Server, Provider) {
    scripted(|seen| {
        if seen.step() == 0 {
            Say::bash(format!("echo x >> {}; echo out", seen.prompt()))
        } else {
            Say::text(seen.last())
        }
    })
    .await
}

async fn of_an_agent_in(service: &'static str) {
    let (server, _provider) = appending_agents().await;
    let mut faults = Faults::of(service);
    while let Some(name) = faults.next(&server).await.as_deref() {
        let (turn, output) = server.ended(&server.spawn(named(name, agent("", name))).await.task_id).await;
        let agent_id = agent_id(&turn);
        assert_eq!(
            [output.text, server.converse(&agent_id, "more").await.1.text, server.read(name)],
            ["out", "more", "x\n"],
            "{name}"
        );
        assert_eq!(told(&server, name).await, [TaskStatus::Completed; 2], "{name}");
        rpc!(server, agents.release_agent, ReleaseAgentRequest { agent_id: agent_id.clone() }).await.unwrap();
        assert_eq!(server.send(&agent_id, "late").await.unwrap_err().reason, Reason::Released);
        let _ = rpc!(server, agents.delete_agent, DeleteAgentRequest { agent_id: agent_id.clone() }).await;
        assert_eq!(server.send(&agent_id, "later").await.unwrap_err().reason, Reason::AgentNotFound);
    }
}

async fn of_a_workflow_in(service: &'static str) {
    let (server, _provider) = appending_agents().await;
    let mut faults = Faults::of(service);
    while let Some(name) = faults.next(&server).await.as_deref() {
        let run =
            request(Spec::Workflow(workflows::launch(&format!("phase('one'); return await agent('{name}') + '!'"))));
        let output = server.ended(&server.spawn(named(name, run)).await.task_id).await.1;
        assert_eq!((output.text.as_str(), server.read(name).as_str()), ("\"out!\"", "x\n"), "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Completed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_an_agent_in_the_coordinator() {
    of_an_agent_in("coordinator").await;
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_an_agent_in_the_subagent_service() {
    of_an_agent_in("subagent").await;
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_workflow_in_the_coordinator() {
    of_a_workflow_in("coordinator").await;
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_workflow_in_the_subagent_service() {
    of_a_workflow_in("subagent").await;
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_worktree_and_an_auto_release() {
    let (server, _provider) = scripted(|_| Say::text("done")).await;
    server.define("apart", "isolation: worktree\nautoReleaseMs: 1");
    server.git("git init -q; git commit -q --allow-empty -m start");
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let turn = server.ended(&server.spawn(named(name, agent("apart", name))).await.task_id).await.0;
        let agent = server.agent_in_state(&agent_id(&turn), AgentState::Released).await;
        assert!(agent.auto_released && !std::path::Path::new(&agent.workspace).exists(), "{name}: {agent:?}");
        assert_eq!(turn.agent().unwrap().notices, [""; 0], "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Completed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_an_interrupt_and_a_refusal_at_the_gate() {
    let (server, provider) =
        scripted(|seen| if seen.last() == "go on" { Say::text(seen.all_text()) } else { Say::stall() }).await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        fs::create_dir(server.work(name)).unwrap();
        let (asked, spec) =
            (provider.count(), AgentSpec { prompt: "begin".into(), cwd: name.into(), ..Default::default() });
        let turn = server.spawn(named(name, request(Spec::Agent(spec)))).await;
        let agent_id = agent_id(&turn);
        provider.reached(asked + 1).await;
        rpc!(server, agents.interrupt_agent, InterruptAgentRequest { agent_id: agent_id.clone() }).await.unwrap();
        server.ended(&turn.task_id).await;
        fs::remove_dir(server.work(name)).unwrap();
        assert_eq!(server.send(&agent_id, "refused").await.unwrap_err().reason, Reason::WorkspaceMissing, "{name}");
        fs::create_dir(server.work(name)).unwrap();
        assert_eq!(server.converse(&agent_id, "go on").await.1.text, "begin\ngo on", "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Killed, TaskStatus::Completed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_parent_that_waits_for_its_child() {
    let (server, _provider) = scripted(|seen| match (seen.prompt().strip_prefix("child "), seen.step()) {
        (Some(name), 0) => Say::bash(gate(name)),
        (None, 0) => Say::child(&format!("child {}", seen.prompt()), true),
        _ => Say::text(seen.all_text().matches("<notification ").count()),
    })
    .await;
    let mut faults = Faults::of("coordinator");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let turn = server.spawn(named(name, agent("", name))).await;
        server.agent_in_state(&agent_id(&turn), AgentState::Idle).await;
        server.write(name, "");
        assert_eq!(server.ended(&turn.task_id).await.1.text, "1", "{name}");
        assert_eq!(told(&server, name).await, [TaskStatus::Completed], "{name}");
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_a_compaction() {
    let (server, _provider) = scripted(|seen| match seen.step() {
        _ if seen.tools.is_empty() => Say::text("NOTES"),
        _ if seen.prompt().contains("NOTES") => Say::text("done"),
        0 => Say { text: "long ".repeat(8000), ..Say::bash(format!("echo x >> {}", seen.prompt())) },
        _ => Say::fault(Fault::TooLong),
    })
    .await;
    let mut faults = Faults::of("subagent");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let (turn, output) = server.ended(&server.spawn(named(name, agent("", name))).await.task_id).await;
        let transcript = server.cli(&["agents", "attach", &agent_id(&turn)]).await.1;
        assert_eq!(
            (output.text.as_str(), server.read(name).as_str(), transcript.matches("was compacted").count()),
            ("done", "x\n", 1),
            "{name}"
        );
    }
}

#[tokio::test]
#[ignore = "restarts a service dozens of times; .ci/run runs it"]
async fn of_an_acp_agent() {
    let server = Server::start().await;
    crate::acp::define(&server, "other", "");
    let mut faults = Faults::of("subagent");
    while let Some(name) = faults.next(&server).await.as_deref() {
        let (turn, output) = server.ended(&server.spawn(named(name, agent("other", "one"))).await.task_id).await;
        assert_eq!(output.text, "You are other. one;", "{name}: {turn:?}");
        assert_eq!((told(&server, name).await, server.strays().len()), (vec![TaskStatus::Completed], 0), "{name}");
    }
}
