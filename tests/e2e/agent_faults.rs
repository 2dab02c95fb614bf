//! Provider faults, caps, overflow and stops: none reads as success, and none loses the work so far.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use crate::prelude::*;

#[tokio::test]
async fn passing_faults_are_retried_in_every_format() {
    for api in APIS {
        let faults = [Fault::Status(503, ""), Fault::Status(529, ""), Fault::Cut, Fault::Garbled, Fault::ErrorEvent]
            .map(Say::fault);
        let (replies, next) = ([&faults[..], &[Say::stall(), Say::text("whole")]].concat(), AtomicUsize::new(0));
        let (server, provider) = scripted_with(api, "[subagents]\nstall_timeout = '1s'", move |_| {
            replies[next.fetch_add(1, Ordering::SeqCst)].clone()
        })
        .await;
        let (task, output) = server.run(agent("", "go")).await;
        assert_eq!(
            (task.status(), output.text.as_str(), provider.count(), provider.last().step()),
            (TaskStatus::Completed, "whole", 7, 0),
            "{api}"
        );
        assert_has!(
            server.cli(&["agents", "attach", &agent_id(&task)]).await.1,
            "503",
            "cut off",
            "not JSON",
            "Overloaded",
            "sent nothing"
        );
    }
}

#[tokio::test]
async fn retry_after_is_obeyed_and_lasting_faults_fail_with_their_cause() {
    let first = AtomicBool::new(true);
    let (server, provider) =
        scripted_with("openai", "[subagents]\nmax_attempts = 3\nstall_timeout = '1s'", move |seen| {
            match seen.prompt() {
                "patient" if first.swap(false, Ordering::SeqCst) => Say::fault(Fault::Status(429, "1")),
                "patient" => Say::text("done"),
                "broken" => Say::fault(Fault::Status(500, "")),
                "tomorrow" => Say::fault(Fault::Status(429, "86400")),
                "spent" => Say::fault(Fault::Refusal(429, "enforced_spend_limit_reached")),
                "stalled" => Say::stall(),
                _ => Say::fault(Fault::Status(401, "")),
            }
        })
        .await;
    assert_eq!(server.run(agent("", "patient")).await.1.text, "done");
    assert!(provider.seen()[1].at - provider.seen()[0].at >= Duration::from_secs(1));
    for (prompt, requests, cause) in [
        ("broken", 3, "after 3 attempts"),
        ("tomorrow", 1, "86400 s"),
        ("locked", 1, "401"),
        ("spent", 1, "spend_limit"),
        ("stalled", 3, "stall_timeout"),
    ] {
        let before = provider.count();
        let (task, _) = server.ended(&server.spawn(agent("", prompt)).await.task_id).await;
        assert_eq!((task.status(), provider.count() - before), (TaskStatus::Failed, requests), "{prompt}");
        assert!(task.stop_reason.contains(cause) && !task.stop_reason.contains(KEY), "{}", task.stop_reason);
        assert_has!(
            server.notifications().await.pop().unwrap().text,
            format!("agent_id=\"{0}\"", agent_id(&task)),
            format!("resume=\"{}\"", agent_id(&task))
        );
    }
    server.ended(&server.spawn(agent("", "patient")).await.task_id).await;
    assert!(!server.notifications().await.pop().unwrap().text.contains("resume="));
}

#[tokio::test]
async fn reasoning_that_the_provider_no_longer_accepts_is_left_out_once() {
    let refusals =
        [("anthropic", "Invalid `signature` in `thinking` block"), ("openai-responses", "invalid_encrypted_content")];
    for (api, refusal) in refusals {
        let (server, provider) = scripted_with(api, "", move |seen| match seen.step() {
            0 => Say { thinks: true, ..Say::bash("true") },
            _ if seen.body.to_string().contains("sealed") || seen.prompt() == "hopeless" => {
                Say::fault(Fault::Refusal(400, refusal))
            }
            _ => Say::text("done"),
        })
        .await;
        assert_eq!(server.run(agent("", "go")).await.1.text, "done", "{api}");
        assert_has!(server.run(agent("", "hopeless")).await.0.stop_reason, refusal);
        assert_eq!(provider.count(), 6, "{api}");
    }
}

#[tokio::test]
async fn the_lowest_efforts_fit_anthropic_and_the_highest_have_room_to_think() {
    let (server, provider) = scripted_with("anthropic", "", |_| Say::text("done")).await;
    for (effort, level, cap) in [("none", None, 32_000), ("minimal", Some("low"), 32_000), ("max", Some("max"), 64_000)]
    {
        let spec = AgentSpec { prompt: "go".into(), effort: effort.into(), ..Default::default() };
        server.run(request(Spec::Agent(spec))).await;
        let body = provider.last().body;
        assert_eq!((body["output_config"]["effort"].as_str(), &body["max_tokens"]), (level, &json!(cap)), "{effort}");
    }
}

#[tokio::test]
async fn an_empty_reply_is_asked_about_and_never_taken_for_an_answer() {
    let (server, _provider) =
        scripted(|seen| Say::text(if seen.prompt() == "shy" && seen.texts("user").len() > 1 { "there" } else { "" }))
            .await;
    assert_eq!(server.run(agent("", "shy")).await.1.text, "there");
    assert_has!(server.run(agent("", "mute")).await.0.stop_reason, "empty");
}

#[tokio::test]
async fn a_token_cap_or_a_refusal_is_an_error_that_names_it_and_runs_no_call() {
    for api in APIS {
        let (server, _provider) = scripted_with(api, "", |seen| match seen.last() {
            "long" => Say { out_of_tokens: true, text: "So far".into(), ..Say::bash("touch ran") },
            "rude" => Say { refuses: true, ..Say::default() },
            _ => Say::text("went on"),
        })
        .await;
        for (prompt, reason) in [("long", "max-tokens"), ("rude", "refusal")] {
            let text = server.tool_error("Agent", json!({ "description": "d", "prompt": prompt })).await;
            assert_has!(text, "status: failed", format!("stop_reason: {reason}"), "resume_hint");
            assert_eq!(text.contains("(Too rude.)"), (api, prompt) == ("anthropic", "rude"), "{text}");
            assert_eq!(server.converse(&field(&text, "agent_id"), "more").await.1.text, "went on");
        }
        assert!(!server.work("ran").exists());
    }
}

#[tokio::test]
async fn after_a_stop_or_a_deadline_no_request_leaves_and_no_tool_runs() {
    let (server, provider) = scripted(|seen| match (seen.last(), seen.step()) {
        ("go on", _) => Say::text("went on"),
        ("stream", _) => Say::bash("touch ran").after(&Latch::default()),
        ("retry", _) => Say::fault(Fault::Status(503, "100")),
        _ => Say::bash("echo $$ > tool; exec sleep 120"),
    })
    .await;
    for (prompt, by_deadline) in
        ["stream", "tool", "retry"].into_iter().flat_map(|prompt| [(prompt, false), (prompt, true)])
    {
        let before = provider.count();
        let task = server
            .spawn(StartTaskRequest { timeout: millis(if by_deadline { 1500 } else { 0 }), ..agent("", prompt) })
            .await;
        assert_eq!(task.deadline.is_some(), by_deadline);
        provider.reached(before + 1).await;
        match prompt {
            "tool" => drop(server.first_active("process").await),
            "retry" => drop(
                eventually(
                    async || server.get(&task.task_id).await,
                    |task| task.agent().unwrap().activity.contains("Retrying in 100"),
                )
                .await,
            ),
            _ => {}
        }
        let ended = if by_deadline { server.ended(&task.task_id).await.0 } else { server.stop(&task.task_id).await };
        assert_eq!(
            (ended.status(), server.strays().len()),
            (if by_deadline { TaskStatus::TimedOut } else { TaskStatus::Killed }, 0)
        );
        eventually(async || provider.open_streams(), |open| *open == 0).await;
        assert_eq!(server.converse(&agent_id(&task), "go on").await.1.text, "went on");
        assert_eq!((provider.count(), server.work("ran").exists()), (before + 2, false), "{prompt}");
    }
}

#[tokio::test]
async fn a_worker_that_never_reacts_is_killed_when_the_grace_ends() {
    let (server, provider) =
        scripted(|seen| if seen.last() == "again" { Say::text("back") } else { Say::stall() }).await;
    let task = server.spawn(agent("", "go")).await;
    provider.reached(1).await;
    let worker = server.service_pid("subagent").unwrap();
    signal(worker, Signal::SIGSTOP);
    let stopped = rpc!(server, tasks.stop_task, StopTaskRequest { task_id: task.task_id.clone(), grace: millis(100) })
        .await
        .unwrap();
    assert_eq!(stopped.task.unwrap().status(), TaskStatus::Killed);
    signal(worker, Signal::SIGCONT);
    assert_eq!(server.converse(&agent_id(&task), "again").await.1.text, "back");
}

#[tokio::test]
async fn an_endless_loop_ends_at_a_named_cap_with_its_work_kept() {
    let (server, provider) =
        scripted(|seen| if seen.last() == "enough" { Say::text("fine") } else { Say::bash("echo same") }).await;
    let cases = [(0, 0, "repetition", 20), (10, 0, "max-steps", 10), (0, 1, "token-budget", 1)];
    for (max_steps, token_budget, failure, steps) in cases {
        let (task, output) = server
            .run(request(Spec::Agent(AgentSpec { prompt: "go".into(), max_steps, token_budget, ..Default::default() })))
            .await;
        assert_eq!((task.status(), task.agent().unwrap().failure.as_str()), (TaskStatus::Failed, failure));
        assert_has!(output.text, "Partial work", "Bash gave: same");
        assert_eq!(
            (server.converse(&agent_id(&task), "enough").await.1.text.as_str(), provider.last().step()),
            ("fine", steps)
        );
    }
}

#[tokio::test]
async fn finished_steps_outlast_a_timeout_and_an_outage() {
    for fault in [Say::stall(), Say::fault(Fault::Status(529, ""))] {
        let mended = Arc::new(AtomicBool::new(false));
        let is_mended = mended.clone();
        let (server, _provider) = scripted(move |seen| match seen.step() {
            step @ 0..3 => Say::bash(format!("echo {step} | tee -a steps")),
            _ if is_mended.load(Ordering::SeqCst) => Say::text(seen.texts("tool").concat()),
            _ => fault.clone(),
        })
        .await;
        let (task, output) = server.run(StartTaskRequest { timeout: millis(3000), ..agent("", "go") }).await;
        assert!(task.status() == TaskStatus::TimedOut || task.stop_reason.contains("529"), "{task:?}");
        assert_has!(output.text, "Bash gave: 2");
        mended.store(true, Ordering::SeqCst);
        assert_eq!(
            (server.converse(&agent_id(&task), "go on").await.1.text.as_str(), server.read("steps").as_str()),
            ("012", "0\n1\n2\n")
        );
    }
}

#[tokio::test]
async fn a_history_that_outgrows_the_window_is_compacted_with_its_task_and_its_running_tasks() {
    // The second alias does not state its window, so only the provider's refusals show it.
    for (api, model) in [("anthropic", "stated"), ("openai", "unstated")] {
        let steps = AtomicUsize::new(0);
        let (server, provider) =
            scripted_with(api, "stated = { model = 'small', context_window = 8000 }", move |seen| {
                if seen.body.to_string().len() > 32_000 {
                    return Say::fault(Fault::TooLong);
                } else if seen.tools.is_empty() {
                    return Say::text("NOTES");
                }
                match steps.fetch_add(1, Ordering::SeqCst) {
                    0 => Say::call(
                        "Bash",
                        json!({ "command": "sleep 120", "description": "the-server", "run_in_background": true }),
                    ),
                    step @ 1..14 => Say::bash(format!("seq {step} 100000")),
                    _ => Say::text("done"),
                }
            })
            .await;
        let (task, output) = server
            .run(request(Spec::Agent(AgentSpec {
                prompt: "the-task".into(),
                model: model.into(),
                ..Default::default()
            })))
            .await;
        assert_eq!((task.status(), output.text.as_str()), (TaskStatus::Completed, "done"), "{task:?}");
        assert_has!(provider.last().prompt(), "the-task", "NOTES", "the-server", "Do not start them again");

        let (task, _) = server
            .run(request(Spec::Agent(AgentSpec {
                prompt: "x".repeat(40_000),
                model: model.into(),
                ..Default::default()
            })))
            .await;
        assert_eq!(task.agent().unwrap().failure, "overflow");
        assert_eq!(server.converse(&agent_id(&task), "shorter").await.1.text, "done");
    }
}

#[tokio::test]
async fn call_ids_are_shortened_only_for_the_providers_that_refuse_long_ones() {
    let cases = [("openai", "long-ids", 75), ("openai", "gpt-long-ids", 32), ("openai-responses", "long-ids", 32)];
    for (api, model, length) in cases {
        let (server, provider) = scripted_with(api, "", |seen| {
            if seen.step() < 2 { Say::call("Glob", json!({ "pattern": "*" })) } else { Say::text("done") }
        })
        .await;
        server.define("it", &format!("model: mock/{model}"));
        assert_eq!(server.run(agent("it", "go")).await.1.text, "done");
        let body = provider.last().body;
        let id = body["messages"][3]["tool_call_id"]
            .as_str()
            .or(body["input"].as_array().and_then(|input| input.last()?["call_id"].as_str()));
        assert_eq!(id.unwrap().len(), length, "{api} {model}");
    }
}
