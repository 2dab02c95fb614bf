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
        let (task, output) = server.run(named(name, shell(&format!("echo a >> {name}; echo out; exit 3")))).await;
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
                && !server.state.join("tasks").join(task.task_id).exists()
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

        let external = request(Spec::External(ExternalSpec { kind: "job".into(), ..Default::default() }));
        let task_id = server.spawn(named(name, external)).await.task_id;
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
