//! Other programs as subagents, over the Agent Client Protocol.

use crate::prelude::*;

pub fn define(server: &Server, name: &str, options: &str) {
    server.write("agent.py", include_str!("acp_agent.py"));
    server.define(name, &format!("acp: python3 agent.py {options}"));
}

#[tokio::test]
async fn it_answers_resumes_where_it_can_load_and_is_refused_where_it_cannot() {
    let server = Server::start().await;
    define(&server, "other", "");
    let (task, output) = server.run(agent("other", "one")).await;
    assert_eq!((output.text.as_str(), server.strays().len()), ("You are other. one;", 0), "{task:?}");
    assert_eq!(server.converse(&agent_id(&task), "two").await.1.text, "You are other. one;two;");
    assert_has!(
        server.converse(&agent_id(&task), "crash").await.0.stop_reason,
        "failed before it had answered",
        "it broke"
    );

    define(&server, "forgetful", "--forgetful");
    let agent_id = agent_id(&server.run(agent("forgetful", "one")).await.0);
    assert_eq!(server.send(&agent_id, "two").await.unwrap_err().reason, Reason::AcpSessionUnavailable);
}

#[tokio::test]
async fn a_permission_request_is_a_question_that_outlasts_a_crash() {
    let mut server = Server::start().await;
    define(&server, "other", "");
    for (given, outcome) in [("allow", "allow_once"), ("--dismiss", "reject_once")] {
        let task = server.spawn(agent("other", "ask")).await;
        let question = server.first_active("question").await;
        server.send(&agent_id(&task), "more").await.unwrap();
        server.restart().await;
        assert_eq!(server.cli(&["answer", &question.task_id, given]).await.0, 0);
        // The program answers each message with all that it has heard.
        let first = format!("You are other. ask {outcome};");
        assert_eq!(server.ended(&task.task_id).await.1.text, format!("{first}\n\n{first}more;"));
        assert_eq!(server.cli(&["agents", "attach", &agent_id(&task)]).await.1.matches("[Tool: Delete it]").count(), 1);
    }
    let task_id = server.spawn(agent("other", "ask")).await.task_id;
    server.first_active("question").await;
    assert_eq!(
        (server.stop(&task_id).await.status(), server.active().await, server.strays().len()),
        (TaskStatus::Killed, vec![], 0)
    );
}

#[tokio::test]
async fn an_interrupt_or_a_stop_cancels_the_prompt_and_its_permission_request() {
    let server = Server::with("[tasks]\nkill_grace = '10m'").await;
    define(&server, "other", "");
    let turn = server.spawn(agent("other", "work")).await;
    server.printed(&server.first_active("process").await.task_id, "working").await;
    rpc!(server, agents.interrupt_agent, InterruptAgentRequest { agent_id: agent_id(&turn) }).await.unwrap();
    let (interrupted, output) = server.ended(&turn.task_id).await;
    assert_eq!((interrupted.status(), server.strays().len()), (TaskStatus::Killed, 0));
    assert_has!(output.text, "Partial work", "working, cancelled");

    let task_id = server.send(&agent_id(&turn), "ask").await.unwrap().task.unwrap().task_id;
    server.first_active("question").await;
    assert_eq!((server.stop(&task_id).await.status(), server.strays().len()), (TaskStatus::Killed, 0));
    assert_has!(server.view(&task_id).await.text, "permission cancelled");
    assert_eq!(server.converse(&agent_id(&turn), "more").await.1.text, "more;");

    let turn = server.spawn(agent("other", "ask")).await;
    server.first_active("question").await;
    rpc!(server, agents.release_agent, ReleaseAgentRequest { agent_id: agent_id(&turn) }).await.unwrap();
    assert_has!(server.view(&turn.task_id).await.text, "permission cancelled");
}

#[tokio::test]
async fn it_is_no_way_around_a_restriction() {
    let start = json!({ "description": "d", "prompt": "go", "subagent_type": "other" });
    let (server, _provider) =
        scripted(move |seen| if seen.step() == 0 { Say::call("Agent", start.clone()) } else { Say::text(seen.last()) })
            .await;
    define(&server, "other", "");
    server.define("narrow", "tools: Agent, Read");
    server.define("muddled", "acp: some-agent\ntools: Read");
    assert_has!(server.run(agent("narrow", "go")).await.1.text, "NOT_PERMITTED");
    assert_has!(server.run(agent("", "go")).await.1.text, "You are other. go;");
    assert_has!(server.try_run(agent("muddled", "go")).await.unwrap_err(), "BAD_DEFINITION", "acp");
    rpc!(server, sessions.open_session, OpenSessionRequest { permission_mode: PermissionMode::Plan.into() })
        .await
        .unwrap();
    assert_has!(server.try_run(agent("other", "go")).await.unwrap_err(), "NOT_PERMITTED", "plan mode");
}

#[tokio::test]
async fn another_version_and_a_request_too_long_to_show_are_refused() {
    let server = Server::start().await;
    define(&server, "future", "--future");
    assert_has!(server.run(agent("future", "go")).await.0.stop_reason, "speaks version 2 of ACP");
    define(&server, "wordy", "--long");
    assert_eq!(server.run(agent("wordy", "ask")).await.1.text, "You are wordy. ask reject_once;");
}
