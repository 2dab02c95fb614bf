//! Agents under agents: limits, who is told, and what dies with what.

use crate::{agent_life::parrot, prelude::*};

fn in_background(command: &str) -> Say {
    Say::call("Bash", json!({ "command": command, "run_in_background": true }))
}

async fn named(server: &Server, label: &str) -> Agent {
    let find = async || {
        rpc!(server, agents.list_agents, ListAgentsRequest {})
            .await
            .unwrap()
            .agents
            .into_iter()
            .find(|agent| agent.label == label)
    };
    eventually(find, Option::is_some).await.unwrap()
}

#[tokio::test]
async fn a_parent_has_twenty_five_running_children_at_most() {
    let (server, _provider) = parrot("").await;
    let settled: Vec<_> =
        join_all((0..25).map(|_| server.run(agent("", "go")))).await.iter().map(|(task, _)| agent_id(task)).collect();
    let starts = join_all((0..40).map(|_| server.try_run(behind(agent("", "hold"))))).await;
    let (accepted, refused): (Vec<_>, Vec<_>) = starts.into_iter().partition(Result::is_ok);
    assert_eq!(accepted.len(), 25);
    refused.into_iter().for_each(|refusal| assert_has!(refusal.unwrap_err(), "AGENT_LIMIT", "release one, or wait"));
    assert_eq!(server.run(StartTaskRequest { session_id: "other".into(), ..agent("", "go") }).await.1.text, "go");

    assert_eq!(server.send(&settled[0], "x").await.unwrap_err().reason, Reason::AgentLimit);
    server.tool_ok("release_agent", json!({ "agent_id": agent_id(&accepted[0].as_ref().unwrap().0) })).await;
    assert_eq!(server.converse(&settled[0], "x").await.1.text, "go,x");
}

#[tokio::test]
async fn depth_ends_at_three_and_the_trees_spend_adds_up() {
    let (server, _provider) = scripted(|seen| {
        if seen.step() == 0 { Say::child(&format!("{}+", seen.prompt()), false) } else { Say::text(seen.last()) }
    })
    .await;
    let (task, output) = server.run(agent("", "+")).await;
    assert_has!(output.text, "DEPTH_LIMIT");
    assert_eq!(named(&server, "+++").await.depth, 3);
    let root = server.agent(&agent_id(&task)).await;
    assert_eq!((root.usage.unwrap().steps, root.tree_usage.unwrap().steps), (2, 6));
    assert_has!(
        server.tool_ok("list_agents", json!({ "scope": "descendants" })).await,
        "agents: 3",
        "label: ++\nstatus: ready\nparent: agent-"
    );
}

#[tokio::test]
async fn a_trees_limit_holds_and_one_stop_ends_all_of_it_at_any_moment() {
    let (server, provider) = scripted_with("openai", "[agents]\nmax_per_tree = 6", |seen| match seen.step() {
        0 => Say::child("more", true)
            .and("Agent", json!({ "description": "d", "prompt": "more" }))
            .and("Bash", json!({ "command": "exec sleep 120" })),
        _ => Say::stall(),
    })
    .await;
    for requests in [1, 2, 4, 6] {
        let (before, session_id) = (provider.count(), format!("round {requests}"));
        let root = server.spawn(StartTaskRequest { session_id: session_id.clone(), ..agent("", "more") }).await;
        provider.reached(before + requests).await;
        if requests == 6 {
            eventually(async || server.strays().len(), |count| *count == 6).await;
            eventually(
                async || server.get(&root.task_id).await.agent().unwrap().tree_usage.unwrap().steps,
                |steps| *steps == 6,
            )
            .await;
        }
        assert_eq!(server.stop(&root.task_id).await.status(), TaskStatus::Killed);
        assert_eq!((server.active().await, server.strays().len()), (vec![], 0));
        assert!(rpc!(server, agents.list_agents, ListAgentsRequest { session_id }).await.unwrap().agents.len() <= 6);
    }
}

#[tokio::test]
async fn a_trees_steps_are_capped_together_even_through_a_workflow() {
    let (server, _provider) = scripted_with("openai", "[subagents]\nmax_tree_steps = 5", |seen| match (seen.prompt(), seen.step()) {
        ("root", 0) => Say::call("workflow", json!({ "script": "export const meta = { name: 'n', description: 'd' }; for (let i = 0; i < 9; i++) await agent('leaf')" })),
        _ => Say::text("done"),
    })
    .await;
    let (task, _) = server.run(agent("", "root")).await;
    assert_has!(task.stop_reason, "subagents.max_tree_steps");
    assert!(task.agent().unwrap().tree_usage.unwrap().steps <= 6);
}

#[tokio::test]
async fn a_child_reports_to_the_agent_that_waits_for_it_and_the_host_hears_only_of_its_own() {
    let latch = Latch::default();
    let held = latch.clone();
    let (server, provider) = scripted(move |seen| {
        let heard = seen.texts("user").iter().filter(|text| text.starts_with("<notification")).count();
        match (seen.prompt(), seen.step()) {
            ("b", step) => Say::text(format!("b{step}")).after(&held),
            (_, 0) => Say::child("b", true),
            _ if heard == 1 && seen.texts("tool").len() == 1 => Say::call(
                "send_message",
                json!({ "agent_id": field(seen.texts("tool")[0], "agent_id"), "message": "again" }),
            ),
            _ => Say::text(format!("heard {heard}")),
        }
    })
    .await;
    let task = server.spawn(agent("", "a")).await;
    server.agent_in_state(&agent_id(&task), AgentState::Idle).await;
    latch.open();
    assert_eq!(
        (server.ended(&task.task_id).await.1.text.as_str(), server.notified().await),
        ("heard 2", vec![format!("task:{}:completed", task.task_id)])
    );
    assert_has!(provider.last().all_text(), "\nb0\n", "\nb1\n");
}

#[tokio::test]
async fn an_agent_is_reminded_once_of_its_commands_and_then_they_pass_to_its_owner() {
    let (server, provider) = scripted(|seen| {
        if seen.step() == 0 { in_background(&format!("{}; echo 42", gate("go"))) } else { Say::text("finished") }
    })
    .await;
    let text = server.tool_ok("Agent", json!({ "description": "d", "prompt": "go" })).await;
    let command = server.first_active("process").await;
    assert_has!(provider.last().last(), "<system-reminder>", command.task_id);
    assert_has!(text, "status: completed", format!("now yours to wait for or stop: {}", command.task_id));
    assert_eq!((provider.count(), command.owner.as_str()), (3, ""));
    server.write("go", "");
    server.ended(&command.task_id).await;
    assert_has!(server.notifications().await[0].text, "\n42\n");
}

#[tokio::test]
async fn a_failed_turn_stops_its_commands_and_says_so() {
    let (server, _provider) =
        scripted(
            |seen| if seen.step() == 0 { in_background("exec sleep 120") } else { Say::fault(Fault::Status(400, "")) },
        )
        .await;
    assert_has!(
        server.tool_error("Agent", json!({ "description": "d", "prompt": "go" })).await,
        "unfinished tasks were stopped: bash-"
    );
    assert_eq!(server.strays().len(), 0);
}

#[tokio::test]
async fn an_agent_cannot_see_await_or_stop_anothers_task() {
    let (server, _provider) = scripted(|seen| match seen.step() {
        0 => ["TaskOutput", "TaskStop"]
            .into_iter()
            .fold(Say::call("WaitFor", json!({ "task_id": seen.prompt(), "timeout": 60 })), |say, tool| {
                say.and(tool, json!({ "task_id": seen.prompt() }))
            })
            .and("TaskList", "{}"),
        _ => Say::text(seen.texts("tool").join("\n")),
    })
    .await;
    let hosts = server.spawn(shell("sleep 120")).await.task_id;
    let text = server.run(agent("", &hosts)).await.1.text;
    assert!(text.matches("TASK_NOT_FOUND").count() == 3 && text.ends_with("active_background_tasks: 0"), "{text}");
    assert!(server.get(&hosts).await.is_running());
}

#[tokio::test]
async fn an_interrupt_spares_background_work_and_a_release_does_not() {
    let (server, _provider) = scripted(|seen| match (seen.prompt(), seen.step()) {
        ("parent", 0) => Say::child("grandchild", true),
        ("parent", 1) => Say::bash("echo $$ > front; exec sleep 120"),
        ("parent", _) => Say::text("resumed"),
        ("ready", _) => Say::text("done"),
        _ => Say::stall(),
    })
    .await;
    let (task, ready) = (server.spawn(agent("", "parent")).await, agent_id(&server.run(agent("", "ready")).await.0));
    let (parent, grandchild, front) =
        (agent_id(&task), named(&server, "grandchild").await, server.pid_in("front").await);
    for agent_id in [&parent, &ready] {
        assert_eq!(server.tool_ok("interrupt_agent", json!({ "agent_id": agent_id })).await, "accepted: true");
    }
    assert_eq!((server.ended(&task.task_id).await.0.status(), is_alive(front)), (TaskStatus::Killed, false));
    assert_has!(
        server.tool_ok("list_agents", json!({ "scope": "descendants" })).await,
        "parent\nstatus: idle",
        "grandchild\nstatus: running",
        "ready\nstatus: ready"
    );
    assert_has!(
        server.tool_error("release_agent", json!({ "agent_id": grandchild.agent_id })).await,
        "not-direct-child"
    );

    let next = server.send(&parent, "go on").await.unwrap().task.unwrap();
    assert_eq!(server.get(&grandchild.task_id).await.parent_task_id, next.task_id);
    server.tool_ok("release_agent", json!({ "agent_id": parent })).await;
    assert_eq!((server.active().await, server.agent(&parent).await.state()), (vec![], AgentState::Released));
    assert_has!(server.cli(&["agents"]).await.1, format!("{parent}  released"), format!("{ready}  ready"));
}
