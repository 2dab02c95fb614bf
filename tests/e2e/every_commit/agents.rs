//! Agents and workflows.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use super::*;
use crate::workflows;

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
