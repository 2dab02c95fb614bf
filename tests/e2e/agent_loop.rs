//! The model loop, in each of the three formats.

use crate::prelude::*;

#[tokio::test]
async fn a_tool_loop_runs_with_parallel_calls_reasoning_caps_and_usage() {
    for api in APIS {
        let (server, provider) =
            scripted_with(api, "tuned = { model = 'small', reasoning_effort = 'high', max_tokens = 4096 }", |seen| {
                match seen.step() {
                    // Each waits for the other, so they finish only if they run together.
                    0 => Say {
                        thinks: true,
                        ..Say::bash(format!("touch a; {}; echo one", gate("b")))
                            .and("Bash", json!({ "command": format!("touch b; {}; env", gate("a")) }))
                    },
                    1 => Say::call("Write", json!({ "file_path": "note", "content": "naïve 🦀" }))
                        .and("Bash", json!({ "command": "cat note" })),
                    _ => Say::text(format!("{} {}", seen.texts("tool")[0], seen.last())),
                }
            })
            .await;
        server.write("AGENTS.md", "\u{feff}Always use tabs.\r\n");
        let (task, output) = server
            .run(request(Spec::Agent(AgentSpec { prompt: "go".into(), model: "Tuned".into(), ..Default::default() })))
            .await;
        assert_eq!((task.status(), output.text.as_str()), (TaskStatus::Completed, "one naïve 🦀"), "{api}: {task:?}");
        assert!(task.task_id.starts_with("agent-") && task.process().is_none() && task.task_id != agent_id(&task));
        let (turn, usage) = (task.agent().unwrap(), task.agent().unwrap().usage.unwrap());
        assert_eq!((turn.model.as_str(), usage.steps, usage.output_tokens), ("mock/small", 3, 30));
        assert!(usage.cache_read_tokens > 0 && usage.input_tokens / usage.cache_read_tokens == 2);

        assert_eq!(task.deadline.unwrap().seconds - task.started_at.unwrap().seconds, 2 * 3600);

        let last = provider.last();
        assert_has!(last.system, "Always use tabs.", server.work("").display());
        assert_has!(last.body, "sealed", "high", "4096", "small");
        assert_eq!(last.body.to_string().contains("cache_control"), api == "anthropic");
        let leaks = |bytes: &[u8]| bytes.windows(KEY.len()).any(|part| part == KEY.as_bytes());
        assert!(
            last.texts("tool")[1].contains("PATH=")
                && !leaks(last.body.to_string().as_bytes())
                && !leaks(server.log().as_bytes())
        );
        assert!(!files(&server.state).iter().any(|(_, bytes)| leaks(bytes)));
        for service in ["coordinator", "runner"] {
            assert!(!leaks(&std::fs::read(format!("/proc/{}/environ", server.service_pid(service).unwrap())).unwrap()));
        }
        assert_eq!(server.notified().await, [""; 0]);
    }
}

#[tokio::test]
async fn variables_alone_set_up_a_provider_and_without_one_the_start_says_so() {
    assert_has!(
        Server::start().await.try_run(agent("", "go")).await.unwrap_err(),
        "SUBAGENT_MODEL_UNAVAILABLE",
        "OPENAI_API_KEY"
    );
    let provider = Provider::start(|seen| Say::text(&seen.body["model"])).await;
    for prefix in ["OPENAI", "ANTHROPIC"] {
        let mut server = Server::prepare("");
        server.env.extend(
            [("API_KEY", KEY), ("BASE_URL", &provider.url), ("MODEL", "org/first")]
                .map(|(name, value)| (format!("{prefix}_{name}"), value.into())),
        );
        let server = server.launched().await;
        assert_eq!(server.run(agent("", "go")).await.1.text, "\"org/first\"");
        rpc!(server, sessions.open_session, OpenSessionRequest { model: "second".into() }).await.unwrap();
        assert_eq!(server.run(agent("", "go")).await.1.text, "\"second\"");
    }
}

#[tokio::test]
async fn bad_calls_go_back_to_the_model_and_leave_a_valid_history() {
    for api in APIS {
        let (server, _provider) = scripted_with(api, "", |seen| match seen.step() {
            0 => Say::default()
                .and("Bash", "{\"command\": ")
                .and("Bash", "[1]")
                .and("no.such tool", "{}")
                .and("Bash", "{\"cmd\": \"x\"}")
                .and("TaskList", ""),
            _ => Say::text(seen.texts("tool").join("|")),
        })
        .await;
        let (task, output) = server.run(agent("", "go")).await;
        assert_eq!(task.status(), TaskStatus::Completed);
        for (result, part) in output.text.split('|').zip([
            "not a JSON object",
            "not a JSON object",
            "you have no tool",
            "cmd",
            "active_background_tasks: 0",
        ]) {
            assert_has!(result, part);
        }
    }
}

#[tokio::test]
async fn reasoning_goes_back_only_into_the_conversation_that_it_came_from() {
    let (server, provider) = scripted(|_| Say { thinks: true, ..Say::text("done") }).await;
    let agent_id = agent_id(&server.run(agent("", "go")).await.0);
    server.converse(&agent_id, "again").await;
    assert_has!(provider.last().body, "sealed");
    // A new type changes the Agent tool's description, and providers sign reasoning together with the tools.
    server.define("newcomer", "");
    server.converse(&agent_id, "again").await;
    assert!(!provider.last().body.to_string().contains("sealed"));
}

#[tokio::test]
async fn nothing_in_an_answer_erases_its_text() {
    let (server, _provider) = scripted(|_| Say::text("one\rtwo\r\nthree\x08\x1b[2K\x1b[A four")).await;
    let (task_id, whole) = (server.spawn(agent("", "go")).await.task_id, "one\ntwo\nthree four");
    assert_eq!(server.ended(&task_id).await.1.text, whole);
    assert_has!(server.notifications().await[0].text, whole);
    assert_has!(server.tool_ok("TaskOutput", json!({ "task_id": task_id, "offset": 0 })).await, whole);
    assert_eq!(server.printed(&task_id, "^one\ntwo$").await.next_offset, 9);
}

#[tokio::test]
async fn a_result_over_sixteen_mebibytes_is_whole() {
    let (server, _provider) =
        scripted_with("openai", "", |_| Say::text("0123456789abcdef".repeat((1 << 20) + 1))).await;
    let (task, output) = server.run(agent("", "go")).await;
    assert!(task.status() == TaskStatus::Completed && output.truncated);
    assert!(server.raw(&task.task_id).await == "0123456789abcdef".repeat((1 << 20) + 1).as_bytes());
}

#[tokio::test]
async fn attaching_replays_then_follows_with_no_gap_and_works_after_release() {
    let latch = Latch::default();
    let held = latch.clone();
    let (server, provider) =
        scripted(
            move |seen| if seen.step() == 0 { Say::bash("echo one") } else { Say::text("the answer").after(&held) },
        )
        .await;
    let agent_id = agent_id(&server.spawn(agent("", "the task")).await);
    provider.reached(2).await;
    let attach = async || {
        rpc!(server, agents.attach_agent, AttachAgentRequest { agent_id: agent_id.clone() })
            .await
            .unwrap()
            .map_ok(|step| step.entry.unwrap())
    };
    let mut live = attach().await;
    let mut kinds = Vec::new();
    while let Some(entry) = live.try_next().await.unwrap() {
        kinds.extend(Some(entry.kind()).filter(|kind| *kind != EntryKind::Delta));
        if entry.kind() == EntryKind::ToolResult {
            latch.open();
        }
    }
    assert_eq!(
        kinds,
        [EntryKind::Turn, EntryKind::User, EntryKind::ToolCall, EntryKind::ToolResult, EntryKind::Assistant]
    );
    assert_has!(server.cli(&["agents", "release", &agent_id]).await.1, "released");
    assert_has!(server.cli(&["agents", "attach", &agent_id]).await.1, "> the task\n* Bash", "  one\nthe answer\n");
    assert_has!(server.cli(&["agents", &agent_id]).await.1, "released", "mock/big", "20 out, 2 steps");
}

/// `.ci/with-llama` starts the server that this needs.
#[tokio::test]
#[ignore = "needs SIDEWORK_TEST_LLAMA"]
async fn a_real_model_calls_a_real_tool_in_both_formats() {
    let url = std::env::var("SIDEWORK_TEST_LLAMA").unwrap();
    for api in ["openai", "anthropic"] {
        let server = Server::with(&format!("[providers.llama]\napi = '{api}'\nbase_url = '{url}'\n[models]\ndefault = {{ model = 'llama/small', max_tokens = 128 }}")).await;
        server.define("tiny", "tools: Bash");
        let (task, output) = server.run(agent("tiny", "Run the command: echo hello")).await;
        assert!(task.status() == TaskStatus::Completed && !output.text.is_empty(), "{api}: {task:?} {output:?}");
        let commands = rpc!(
            server,
            tasks.list_tasks,
            ListTasksRequest { active_only: Some(false), include_foreground: true, kind: "process".into() }
        )
        .await
        .unwrap()
        .tasks;
        assert_eq!(
            (&commands[0].owner, server.view(&commands[0].task_id).await.text.as_str()),
            (&agent_id(&task), "hello\n")
        );
    }
}
