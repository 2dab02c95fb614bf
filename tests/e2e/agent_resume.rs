//! The pin and the resume gate.

use crate::{agent_life::parrot, prelude::*};

const BLOCK: &str = "[subagents.resume]\non_workspace_changed = 'block'\non_definition_changed = 'block'";
const ROUTE_CURRENT: &str = "[subagents.resume]\non_unavailable_model = 'route-current'";

async fn settled(server: &Server, front_matter: &str) -> String {
    server.define("it", front_matter);
    agent_id(&server.run(agent("it", "go")).await.0)
}

/// A refusal runs no turn and is noted on the agent.
async fn refused(server: &Server, agent_id: &str, reason: Reason) -> String {
    let error = server.send(agent_id, "x").await.unwrap_err();
    assert_eq!((error.reason, error.reason.code()), (reason, tonic::Code::FailedPrecondition), "{error}");
    assert_eq!(
        (server.active().await, server.agent(agent_id).await.last_gate_verdict.as_str()),
        (vec![], reason.as_str())
    );
    error.message
}

async fn notices(server: &Server, agent_id: &str) -> String {
    let sent = server.send(agent_id, "x").await.unwrap();
    assert_eq!(server.ended(&sent.task.unwrap().task_id).await.0.status(), TaskStatus::Completed);
    assert_eq!(server.agent(agent_id).await.last_gate_verdict, "ok");
    sent.notices.concat()
}

#[tokio::test]
async fn a_resumed_request_is_the_pinned_one_and_what_was_unset_stays_unset() {
    let small = "small = { model = 'tiny', reasoning_effort = 'low', max_tokens = 999 }";
    let (mut server, provider) = scripted_with("openai", small, |_| Say::text("ok")).await;
    let agents = [
        settled(&server, "model: small\ntools: Read\nephemeral: false").await,
        agent_id(&server.run(agent("plan", "go")).await.0),
    ];
    let first = provider.seen();
    server.configure(
        &provider
            .settings("openai", small)
            .replace("'mock/big'", "{ model = 'mock/new', reasoning_effort = 'high', max_tokens = 5 }"),
    );
    server.restart().await;
    for (agent_id, first) in agents.iter().zip(first) {
        server.converse(agent_id, "again").await;
        for field in ["model", "reasoning_effort", "max_tokens", "tools"] {
            assert_eq!(provider.last().body[field], first.body[field], "{field}");
        }
        assert_eq!(provider.last().system, first.system);
    }
    assert_eq!(
        (provider.seen()[2].body["max_tokens"].as_i64(), provider.last().body.get("max_tokens")),
        (Some(999), None)
    );
    assert_eq!(server.agent(&agents[0]).await.model, "mock/tiny");
}

#[tokio::test]
async fn a_ten_megabyte_history_resumes_whole() {
    let (mut server, provider) = scripted_with("openai", "wide = { context_window = 10000000 }", |seen| {
        if seen.step() == 0 { Say::bash("echo result") } else { Say::text("ok") }
    })
    .await;
    let prompt = format!("marker-1 {}", "x".repeat(10 << 20));
    let agent_id = agent_id(
        &server
            .run(request(Spec::Agent(AgentSpec { prompt: prompt.clone(), model: "wide".into(), ..Default::default() })))
            .await
            .0,
    );
    server.converse(&agent_id, "marker-2").await;
    server.restart().await;
    server.converse(&agent_id, "marker-3").await;
    assert!(provider.last().all_text() == format!("{prompt}\n\nresult\nok\nmarker-2\nok\nmarker-3"));
}

#[tokio::test]
async fn in_sqlite_a_damaged_store_is_named_and_no_turn_runs() {
    let (server, provider) = parrot("").await;
    let damages = [
        ("UPDATE documents SET body = '{' WHERE id = ?1", Reason::PinUnreadable),
        ("UPDATE documents SET body = json_set(body, '$.version', 2) WHERE id = ?1", Reason::PinUnreadable),
        ("UPDATE documents SET body = json_remove(body, '$.effective.maxTokens') WHERE id = ?1", Reason::PinUnreadable),
        ("DELETE FROM documents WHERE id = ?1", Reason::PinUnreadable),
        ("DELETE FROM entries WHERE id = ?1", Reason::PinOrphaned),
    ];
    let database = server.database("subagent");
    for (damage, reason) in damages {
        let agent_id = settled(&server, "").await;
        database.execute(damage, [&agent_id]).unwrap();
        refused(&server, &agent_id, reason).await;
    }
    let agent_id = settled(&server, "").await;
    database
        .execute("UPDATE documents SET body = json_set(body, '$.fromTheFuture', 1) WHERE id = ?1", [&agent_id])
        .unwrap();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    refused(&server, &agent_id, Reason::StoreWriteFailure).await;
    assert_eq!(provider.count(), 6);
    database.execute_batch("ROLLBACK").unwrap();
    assert_eq!(notices(&server, &agent_id).await, "");
}

#[tokio::test]
async fn a_missing_workspace_comes_before_a_missing_model_under_every_policy() {
    let (server, _provider) = parrot("").await;
    server.write("gone/file", "");
    let agent_id = agent_id(
        &server
            .run(request(Spec::Agent(AgentSpec { prompt: "go".into(), cwd: "gone".into(), ..Default::default() })))
            .await
            .0,
    );
    std::fs::remove_dir_all(server.work("gone")).unwrap();
    for policy in ["", BLOCK, ROUTE_CURRENT] {
        server.configure(policy);
        assert_has!(refused(&server, &agent_id, Reason::WorkspaceMissing).await, "work/gone");
    }
}

#[tokio::test]
async fn another_repository_is_a_notice_or_a_refusal_and_another_branch_only_a_notice() {
    let (server, provider) = parrot(BLOCK).await;
    server.git("git init -q -b main");
    let agent_id = settled(&server, "").await;
    server.git("git switch -q -c other");
    assert_has!(notices(&server, &agent_id).await, "branch main", "other");
    server.git("rm -r .git; git init -q -b main --separate-git-dir ../elsewhere");
    assert_has!(refused(&server, &agent_id, Reason::WorkspaceChanged).await, "on_workspace_changed");
    server.configure(&provider.settings("anthropic", ""));
    assert_has!(notices(&server, &agent_id).await, "WORKSPACE_CHANGED", "elsewhere");
}

#[tokio::test]
async fn a_changed_definition_is_a_notice_or_a_refusal_and_the_persona_stays() {
    let (server, provider) = parrot(BLOCK).await;
    let agent_id = settled(&server, "tools: Bash, Read\nmaxTurns: 9").await;
    server.define("it", "maxTurns: 9\ntools: [Read, Bash]");
    server.git("mkdir .claude/agents/moved; mv .claude/agents/it.md .claude/agents/moved/");
    assert_eq!(notices(&server, &agent_id).await, "");
    for change in ["sed -i 's/You are/Edited/' .claude/agents/moved/it.md", "rm -r .claude"] {
        server.git(change);
        server.configure(&provider.settings("anthropic", BLOCK));
        assert_has!(refused(&server, &agent_id, Reason::DefinitionChanged).await, "on_definition_changed");
        server.configure(&provider.settings("anthropic", ""));
        assert_has!(notices(&server, &agent_id).await, "DEFINITION_CHANGED");
        assert!(provider.last().system.starts_with("You are it.") && provider.last().tools == ["Bash", "Read"]);
    }
}

#[tokio::test]
async fn a_vanished_tool_blocks_unless_it_was_already_dropped_at_the_start() {
    let (mut server, provider) = parrot("").await;
    let agents = [
        settled(&server, "tools: Bash, Write").await,
        settled(&server, "disallowedTools: Write").await,
        settled(&server, "tools: Bash, WebFetch").await,
    ];
    server.configure(&provider.settings("anthropic", "[tools]\ndisabled = ['Write']"));
    server.restart().await;
    for agent_id in &agents[..2] {
        assert_has!(refused(&server, agent_id, Reason::PinnedToolUnavailable).await, "Write", "tools.disabled");
    }
    assert_eq!(notices(&server, &agents[2]).await, "");
}

#[tokio::test]
async fn a_lost_model_blocks_until_the_policy_routes_to_the_current_one() {
    let (server, provider) = parrot("quick = 'one'").await;
    let agent_id = settled(&server, "model: quick").await;
    let changes = [
        (provider.settings("anthropic", "quick = 'two'"), "mock/two"),
        (provider.settings("anthropic", "quick = { model = 'one', max_tokens = 5 }"), "mock/one"),
        (provider.settings("anthropic", ""), "mock/big"),
        (provider.settings("openai", "quick = 'one'").replace("mock", "other"), "other/one"),
    ];
    for (settings, now) in changes {
        server.configure(&settings);
        assert_has!(refused(&server, &agent_id, Reason::ModelUnavailable).await, "mock/one", "on_unavailable_model");
        server.configure(&format!("{settings}\n{ROUTE_CURRENT}"));
        assert_has!(notices(&server, &agent_id).await, format!("now runs on {now}"));
        assert_eq!(
            (server.agent(&agent_id).await.model.as_str(), provider.last().body["model"].as_str()),
            (now, now.split('/').nth(1))
        );
    }
    server.configure(ROUTE_CURRENT);
    refused(&server, &agent_id, Reason::ModelUnavailable).await;
}
