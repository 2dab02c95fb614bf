//! One agent's life: foreground or background, messages, interrupts, release and one-shots.

use crate::prelude::*;

const SWITCH: &str = "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS";

/// Repeats all that it has been told, but stalls when the last of that is `hold`.
pub async fn parrot(more: &str) -> (Server, Provider) {
    scripted_with("anthropic", more, |seen| {
        if seen.last() == "hold" { Say::stall() } else { Say::text(seen.texts("user").join(",")) }
    })
    .await
}

fn call(subagent_type: &str, background: Option<bool>) -> serde_json::Value {
    json!({ "description": "d", "prompt": "go", "subagent_type": subagent_type, "run_in_background": background })
}

#[tokio::test]
async fn the_flag_beats_the_definition_and_the_switch_cancels_only_the_definition() {
    let (server, _provider) = parrot("").await;
    server.define("eager", "background: true");
    let mut wakes = 0;
    for (switch, on) in [("", false), ("0", false), ("FALSE", false), ("1", true), ("no", true)] {
        rpc!(server, sessions.open_session, OpenSessionRequest { env: [(SWITCH.into(), switch.into())].into() })
            .await
            .unwrap();
        for (subagent_type, flag, behind) in [
            ("", None, false),
            ("", Some(true), true),
            ("eager", None, !on),
            ("eager", Some(false), false),
            ("eager", Some(true), true),
        ] {
            let text = server.tool_ok("Agent", call(subagent_type, flag)).await;
            assert_has!(
                text,
                "agent_id: agent-",
                if behind { "status: async_launched" } else { "status: completed\nauto_release: after 30m" }
            );
            assert!(behind || text.ends_with("[summary]\ngo"));
            server.ended(&field(&text, "task_id")).await;
            wakes += usize::from(behind);
            assert_eq!(server.notified().await.len(), wakes, "{switch:?} {subagent_type} {flag:?}");
        }
    }
}

#[tokio::test]
async fn a_promoted_wait_returns_while_the_turn_goes_on() {
    let latch = Latch::default();
    let held = latch.clone();
    let (server, provider) = scripted(move |_| Say::text("the result").after(&held)).await;
    let promote = async {
        provider.reached(1).await;
        rpc!(server, tasks.detach_task, DetachTaskRequest { task_id: server.first_active("agent").await.task_id })
            .await
            .unwrap()
    };
    let (text, _) = tokio::join!(server.tool_ok("Agent", call("", None)), promote);
    assert_has!(text, "status: async_launched", "backgroundedByUser: true");
    latch.open();
    let (task, _) = server.ended(&field(&text, "task_id")).await;
    assert_eq!((provider.count(), server.notified().await.len()), (1, 1));
    assert_has!(server.notifications().await[0].text, "the result");
    let window = server.agent(&agent_id(&task)).await.release_at.unwrap().seconds - task.ended_at.unwrap().seconds;
    assert_eq!(window, 2 * 3600);
}

#[tokio::test]
async fn a_follow_up_keeps_the_history_and_resume_refuses_what_it_cannot_continue() {
    let (mut server, _provider) = parrot("").await;
    let agent_id = field(&server.tool_ok("Agent", call("", None)).await, "agent_id");
    let resume = |agent_id: &str, prompt: &str| json!({ "description": "d", "prompt": prompt, "resume": agent_id });
    assert!(server.tool_ok("Agent", resume(&agent_id, "two")).await.ends_with("go,two"));
    server.restart().await;
    let sent = server.tool_ok("send_message", json!({ "agent_id": agent_id, "message": "three" })).await;
    assert_eq!(
        (server.ended(&field(&sent, "task_id")).await.1.text.as_str(), server.notified().await.len()),
        ("go,two,three", 1)
    );

    assert_has!(
        server
            .tool_error(
                "Agent",
                json!({ "description": "d", "prompt": "x", "resume": agent_id, "subagent_type": "plan" })
            )
            .await,
        "subagent_type"
    );
    assert_has!(server.tool_error("Agent", resume("agent-00000000", "x")).await, "AGENT_NOT_FOUND");
    let foreign = crate::prelude::agent_id(
        &server.run(StartTaskRequest { session_id: "other".into(), ..agent("", "go") }).await.0,
    );
    assert_has!(server.tool_error("Agent", resume(&foreign, "x")).await, "not your direct child");
    server.send(&agent_id, "hold").await.unwrap();
    assert_has!(server.tool_error("Agent", resume(&agent_id, "x")).await, "still running");
    assert_eq!(server.active().await.len(), 1);
}

#[tokio::test]
async fn a_message_that_races_the_final_reply_is_read_once_and_each_turn_is_told_once() {
    let (server, _provider) = parrot("").await;
    let mut turns = std::collections::HashSet::new();
    for round in 0..20 {
        let first = server.spawn(agent("", "go")).await;
        tokio::time::sleep(Duration::from_millis(round)).await;
        let (second, output) = server.converse(&agent_id(&first), "more").await;
        assert_eq!(output.text, "go,more");
        turns.extend([first.task_id, second.task_id]);
    }
    assert_eq!(server.notified().await.len(), turns.len());
}

#[tokio::test]
async fn a_released_agent_stays_released_and_a_deleted_one_is_gone() {
    let (mut server, provider) = parrot("").await;
    let task = server.spawn(agent("", "hold")).await;
    provider.reached(1).await;
    assert_has!(server.cli(&["tasks"]).await.1, "No active tasks", "sidework agents");
    for expected in ["is released. Its transcript", "nothing was done"] {
        assert_has!(server.tool_ok("release_agent", json!({ "agent_id": agent_id(&task) })).await, expected);
    }
    assert_eq!((server.get(&task.task_id).await.status(), server.notified().await), (TaskStatus::Killed, vec![]));
    for _ in 0..2 {
        let refusal = server
            .client
            .agents()
            .send_message(SendMessageRequest { agent_id: agent_id(&task), message: "x".into(), ..Default::default() })
            .await
            .unwrap_err();
        assert!(refusal.code() == tonic::Code::FailedPrecondition && refusal.message().starts_with("RELEASED: "));
        server.restart().await;
    }
    assert_eq!(server.cli(&["agents", "delete", &agent_id(&task)]).await.0, 0);
    assert_eq!(server.send(&agent_id(&task), "x").await.unwrap_err().reason, Reason::AgentNotFound);
}

#[tokio::test]
async fn a_close_cuts_a_turn_short_and_the_agent_goes_on_afterwards() {
    let (server, provider) = parrot("").await;
    server.define("brief", "autoReleaseMs: 1");
    let task = server.spawn(agent("brief", "hold")).await;
    provider.reached(1).await;
    rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap();
    let agent = server.agent(&agent_id(&task)).await;
    assert_eq!((agent.state(), agent.cut_short, agent.release_at), (AgentState::Ready, true, None));
    assert_has!(
        rpc!(server, sessions.open_session, OpenSessionRequest {}).await.unwrap().reminder,
        "(subagent)",
        format!("resume=\"{}\"", agent.agent_id)
    );
    assert_eq!(server.converse(&agent.agent_id, "go on").await.1.text, "hold,go on");
}

#[tokio::test]
async fn the_release_timer_is_renewed_by_a_message_kept_by_a_restart_and_paused_by_a_close() {
    let (mut server, _provider) =
        parrot("[agents]\nrelease_foreground_after = '50ms'\nrelease_background_after = '1h'").await;
    server.define("lasting", "autoReleaseMs: 0");
    server.define("brief", "autoReleaseMs: 1500");
    let (plain, lasting) =
        (agent_id(&server.run(agent("", "go")).await.0), agent_id(&server.run(agent("lasting", "go")).await.0));
    assert!(server.agent_in_state(&plain, AgentState::Released).await.auto_released);
    assert_has!(server.send(&plain, "x").await.unwrap_err(), "AUTO_RELEASED: ", "autoReleaseMs");
    assert_eq!(server.agent(&lasting).await.release_at, None);

    let behind = agent_id(&server.ended(&server.spawn(agent("", "go")).await.task_id).await.0);
    let release_at =
        async |server: &Server, id| sidework_proto::time::instant(&server.agent(id).await.release_at.unwrap());
    let first = release_at(&server, &behind).await;
    server.restart().await;
    assert_eq!(release_at(&server, &behind).await, first);
    server.converse(&behind, "x").await;
    assert!(release_at(&server, &behind).await > first);

    let brief = agent_id(&server.run(agent("brief", "go")).await.0);
    rpc!(server, sessions.close_session, CloseSessionRequest {}).await.unwrap();
    let due = release_at(&server, &brief).await;
    eventually(async || sidework_proto::time::now(), |now| *now > due + 100).await;
    rpc!(server, sessions.open_session, OpenSessionRequest {}).await.unwrap();
    assert_eq!(server.agent(&brief).await.state(), AgentState::Ready);
    server.agent_in_state(&brief, AgentState::Released).await;
}

#[tokio::test]
async fn a_read_only_definition_is_a_one_shot_unless_it_opts_out() {
    let (server, _provider) = parrot("").await;
    server.define("reader", "tools: Read, Grep");
    server.define("keeper", "tools: Read, Grep\nephemeral: false");
    server.define("hasty", "ephemeral: true\nbackground: true\nephemeralTtlMs: 1500");
    server.define("apart", "ephemeral: true\nisolation: worktree");
    assert_has!(server.tool_error("Agent", call("reader", Some(true))).await, "ephemeral: false");
    assert_has!(server.tool_error("Agent", call("apart", None)).await, "ephemeral: false");
    assert!(!server.tool_ok("Agent", call("reader", None)).await.contains("agent_id"));
    assert_eq!(
        server.send(&agent_id(&server.run(agent("reader", "go")).await.0), "x").await.unwrap_err().reason,
        Reason::NotContinuable
    );
    assert_eq!(
        server.converse(&field(&server.tool_ok("Agent", call("keeper", None)).await, "agent_id"), "x").await.1.text,
        "go,x"
    );

    let sibling = async {
        let task_id = server.first_active("agent").await.task_id;
        assert_eq!(
            rpc!(server, tasks.detach_task, DetachTaskRequest { task_id }).await.unwrap_err().reason,
            Reason::WrongState
        );
        server.tool_ok("Agent", call("hasty", None)).await
    };
    let ((slow, _), quick) = tokio::join!(server.run(agent("hasty", "hold")), sibling);
    assert_eq!((slow.status(), slow.background), (TaskStatus::TimedOut, false));
    assert_has!(quick, "status: completed", "notice: Its definition says `background: true`");
    assert_has!(server.tool_ok("list_agents", json!({})).await, "agents: 1");
}

#[tokio::test]
async fn a_fork_starts_from_its_callers_history_and_a_fresh_agent_does_not() {
    let (server, _provider) = scripted(|seen| match (seen.last(), seen.step()) {
        ("parent", 0) => Say::bash("echo learned"),
        ("learned", _) => Say::call("Agent", call("fork", None)).and("Agent", call("", None)),
        ("go", _) => Say::text(seen.all_text().replace('\n', "+")),
        _ => Say::text(
            seen.texts("tool")[1..].iter().map(|text| text.lines().last().unwrap()).collect::<Vec<_>>().join(" and "),
        ),
    })
    .await;
    assert_eq!(server.run(agent("", "parent")).await.1.text, "parent++learned+go and go");
    let history = [("user", "earlier"), ("assistant", "noted")]
        .map(|(role, text)| HistoryMessage { role: role.into(), text: text.into() })
        .into();
    let fork = request(Spec::Agent(AgentSpec {
        prompt: "go".into(),
        subagent_type: "fork".into(),
        history,
        ..Default::default()
    }));
    assert_eq!(server.run(fork.clone()).await.1.text, "earlier+noted+go");
    assert_has!(server.try_run(behind(fork)).await.unwrap_err(), "in the foreground");
}

#[tokio::test]
async fn a_worktree_keeps_edits_apart_and_is_removed_if_untouched() {
    let (server, _provider) = scripted(|seen| {
        if seen.last() == "edit" {
            Say::call("Write", json!({ "file_path": "new", "content": "x" }))
        } else {
            Say::text("done")
        }
    })
    .await;
    server.define("apart", "isolation: worktree");
    assert_eq!(server.try_run(agent("apart", "look")).await.unwrap_err().reason, Reason::WorktreeFailed);
    server.git("git init -q; git commit -q --allow-empty -m start");
    let agent = server.agent(&agent_id(&server.run(agent("apart", "look")).await.0)).await;
    assert_eq!(server.git("git worktree list | wc -l; git branch | wc -l"), "1\n1\n");
    let (task, _) = server.converse(&agent.agent_id, "edit").await;
    assert_eq!(
        task.agent().unwrap().notices,
        [format!("Its worktree was kept at {}, on the branch sidework/{}.", agent.workspace, agent.agent_id)]
    );
    assert!(std::path::Path::new(&agent.workspace).join("new").exists() && !server.work("new").exists());
}
