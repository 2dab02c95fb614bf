//! Workflows: launching, what a script can do, and its caps.

use crate::prelude::*;

pub fn script(body: &str) -> String {
    format!("export const meta = {{ name: 'test', description: 'A test.' }}\n{body}")
}

pub fn launch(body: &str) -> WorkflowSpec {
    WorkflowSpec { script: script(body), ..Default::default() }
}

/// The run, and its value as JSON or its error.
pub async fn finish(server: &Server, spec: WorkflowSpec) -> (Task, String) {
    let (task, output) = server.ended(&server.spawn(request(Spec::Workflow(spec))).await.task_id).await;
    let result = if task.status() == TaskStatus::Completed {
        output.text
    } else {
        format!("{}: {}", task.status().word(), task.stop_reason)
    };
    (task, result)
}

async fn value(server: &Server, body: &str) -> String {
    finish(server, launch(body)).await.1
}

/// Repeats the prompt, fails for `bad`, and holds `slow` back until the latch opens.
pub async fn echo(more: &str) -> (Server, Provider, Latch) {
    let latch = Latch::default();
    let held = latch.clone();
    let (server, provider) = scripted_with("openai", more, move |seen| match seen.prompt() {
        "bad" => Say::fault(Fault::Status(500, "")),
        prompt if prompt.starts_with("slow") => Say::text(prompt).after(&held),
        prompt => Say::text(prompt),
    })
    .await;
    (server, provider, latch)
}

#[tokio::test]
async fn the_receipt_comes_at_once_one_run_at_a_time_and_the_outcome_once() {
    let (server, _provider, latch) = echo("").await;
    let receipt: serde_json::Value = serde_json::from_str(
        &server
            .tool_ok("workflow", json!({ "script": script("return { got: await agent('slow') }"), "title": "x" }))
            .await,
    )
    .unwrap();
    let run_id = receipt["runId"].as_str().unwrap();
    assert_eq!(
        receipt,
        json!({ "status": "async_launched", "taskId": run_id, "taskType": "local_workflow", "workflowName": "test", "runId": run_id, "summary": "A test." })
    );
    assert_has!(server.tool_error("workflow", json!({ "script": script("") })).await, "WORKFLOW_ACTIVE", run_id);
    server.spawn(StartTaskRequest { session_id: "other".into(), ..request(Spec::Workflow(launch(""))) }).await;
    latch.open();
    assert_eq!(
        (server.ended(run_id).await.1.text.as_str(), server.notified().await),
        (r#"{"got":"slow"}"#, vec![format!("task:{run_id}:completed")])
    );
    assert_has!(server.notifications().await[0].text, "The workflow \"test\"", "Agents: 1 completed", "got");
}

#[tokio::test]
async fn sources_have_their_precedence_and_a_faulty_script_starts_nothing() {
    let (server, provider, _) = echo("").await;
    server.write("file.js", format!("\u{feff}{}", script("return 'file'").replace('\n', "\r\n")));
    server.write(".claude/workflows/saved.js", script("return 'saved'"));
    let spec = |script_path: &str, script: String| WorkflowSpec {
        script_path: script_path.into(),
        script,
        name: "saved".into(),
        ..Default::default()
    };
    assert_eq!(finish(&server, spec("file.js", script("return 'inline'"))).await.1, "\"file\"");
    assert_eq!(finish(&server, spec("", script("return 'inline'"))).await.1, "\"inline\"");
    let (task, result) = finish(&server, spec("", String::new())).await;
    assert!(result == "\"saved\"" && task.workflow().unwrap().warning.contains("meta.name"));

    let faults = [
        (json!({}), "needs a script"),
        (json!({ "name": "../file" }), "holds a path"),
        (json!({ "name": "missing" }), ".claude/workflows"),
        (json!({ "script": "await agent('x')" }), "export const meta"),
        (json!({ "script": "export const meta = { name: n, description: 'd' }" }), "pure literal"),
        (json!({ "script": script("await agent('x')\nconst n: number = 1") }), "at line 3"),
        (json!({ "script": script("if (args) {\nawait agent('x')\n") }), "at the end of inline"),
        (json!({ "script": script("import fs from 'fs'\nawait agent('x')") }), "at line 2"),
    ];
    for (arguments, cause) in faults {
        assert_has!(server.tool_error("workflow", arguments).await, cause);
    }
    assert_eq!((provider.count(), server.active().await), (0, vec![]));
}

#[tokio::test]
async fn a_script_gets_its_args_unchanged_and_no_clock_chance_or_world() {
    let server = Server::start().await;
    server.write("args.js", script("return [typeof args, args]"));
    for (args, expected) in [
        (r#"{"z":1,"a":[2.5,null]}"#, r#"["object",{"z":1,"a":[2.5,null]}]"#),
        (r#""{\"a\":1}""#, r#"["string","{\"a\":1}"]"#),
    ] {
        assert_eq!(server.cli(&["workflow", "run", "args.js", "--args", args]).await.1.trim_end(), expected);
    }
    assert_eq!(value(&server, "return typeof args").await, "\"undefined\"");
    assert_eq!(value(&server, "const log = 1, args = 2; await new Promise(done => setTimeout(done, 5))").await, "null");
    assert_eq!(
        value(
            &server,
            "return [new Date(0).toISOString(), typeof process, typeof require, typeof fetch, 'Date.now()']"
        )
        .await,
        r#"["1970-01-01T00:00:00.000Z","undefined","undefined","undefined","Date.now()"]"#
    );
    for forbidden in ["Date.now()", "Math.random()", "new Date()"] {
        assert_has!(
            value(&server, &format!("\nreturn {forbidden}")).await,
            "failed",
            format!("{forbidden} is not available"),
            "at line 3 of inline"
        );
    }
    assert_eq!(
        value(&server, "await null\nthrow new TypeError('boom')").await,
        "failed: TypeError: boom at line 3 of inline"
    );
    assert_has!(value(&server, "await new Promise(() => {})").await, "nothing can settle");
}

#[tokio::test]
async fn failures_become_null_in_their_own_places_and_misuse_does_not() {
    let (server, _provider, _) = echo("[subagents]\nmax_attempts = 2").await;
    let (task, result) = finish(&server, launch("return [await parallel([...['a', 'bad', 'bad', 'b', 'bad'].map(p => () => agent(p)), () => { throw new Error('oops') }]), await parallel([])]")).await;
    let progress = task.workflow().unwrap().progress.clone().unwrap();
    assert_eq!(
        (result.as_str(), progress.agents_completed, progress.agents_failed),
        (r#"[["a",null,null,"b",null,null],[]]"#, 2, 3)
    );
    assert_has!(server.cli(&["workflow", "watch", &task.task_id]).await.2, "oops", "500");
    let misuses = [
        ("agent('')", "not empty"),
        ("agent('x', { agentType: 'nobody' })", "general-purpose"),
        ("agent('x', { schema: { type: 'object', required: 5 } })", "JSON Schema"),
        ("parallel([1])", "function"),
        ("agent('x', { isolation: 'worktree' })", "WORKTREE_FAILED"),
    ];
    for (misuse, cause) in misuses {
        assert_has!(
            value(&server, &format!("await parallel([() => pipeline([1], () => {misuse})])")).await,
            "failed",
            cause,
            "at line 2"
        );
    }
}

#[tokio::test]
async fn a_pipeline_has_no_barrier_between_its_stages() {
    let (server, provider, latch) = echo("").await;
    let body = "return pipeline(['slow', 'quick', 'doomed'], p => p === 'doomed' ? p.x.y : agent(p), (previous, item, index) => agent(`2 ${previous} ${item} ${index}`))";
    let release = async {
        (
            eventually(async || provider.seen().iter().any(|seen| seen.prompt() == "2 quick quick 1"), |seen| *seen)
                .await,
            latch.open(),
        )
    };
    assert_eq!(tokio::join!(value(&server, body), release).0, r#"["2 slow slow 0","2 quick quick 1",null]"#);
}

#[tokio::test]
async fn a_full_schema_is_enforced_with_five_attempts() {
    let (server, provider) = scripted(|seen| {
        let tries = [
            json!({ "id": "x", "n": 5 }),
            json!({ "id": "A1", "n": 0 }),
            json!({ "id": "A1", "n": "five" }),
            json!({ "id": "A1", "n": 5 }),
        ];
        Say::call("StructuredOutput", tries[if seen.prompt() == "learns" { seen.step() } else { 0 }].clone())
    })
    .await;
    let schema = "const schema = { type: 'object', anyOf: [{ required: ['n'] }], $defs: { id: { pattern: '^[A-Z][0-9]$' } },
        properties: { n: { anyOf: [{ type: 'integer', minimum: 1 }, { enum: [null] }] }, id: { $ref: '#/$defs/id' } } }";
    assert_eq!(
        value(&server, &format!("{schema}\nreturn (await agent('learns', {{ schema, agentType: 'explore' }})).n"))
            .await,
        "5"
    );
    assert_has!(provider.last().texts("tool")[0], "/id");
    let offered = provider.last().body["tools"][3]["input_schema"].clone();
    assert!(
        offered.get("anyOf").is_none() && offered["properties"].as_object().unwrap().keys().eq(["n", "id"]),
        "{offered}"
    );
    assert_has!(
        value(
            &server,
            &format!(
                "{schema}\ntry {{ await agent('stubborn', {{ schema }}) }} catch (error) {{ return error.message }}"
            )
        )
        .await,
        "5 attempts",
        "/id"
    );
    assert_eq!(provider.count(), 4 + 5);
}

#[tokio::test]
async fn an_agents_options_take_effect() {
    let (server, provider, _) = echo("fast = 'tiny'").await;
    server.git("git init -q; git commit -q --allow-empty -m start");
    server.define("special", "background: true");
    assert_eq!(value(&server, "return agent('x', { model: 'fast', effort: 'low', agentType: 'special', isolation: 'worktree', stallMs: 5 })").await, "\"x\"");
    let seen = provider.last();
    assert_eq!((seen.body["model"].as_str(), seen.body["reasoning_effort"].as_str()), (Some("tiny"), Some("low")));
    assert!(
        seen.system.starts_with("You are special.")
            && seen.system.contains("/worktrees/")
            && !seen.tools.contains(&"workflow".into())
    );
}

#[tokio::test]
async fn agents_answer_to_the_runs_own_caps() {
    let (server, provider, latch) = echo("[agents]\nmax_running = 2\n[workflows]\nmax_agents = 100").await;
    let release = async {
        provider.reached(16).await;
        let run = eventually(
            async || server.first_active("workflow").await,
            |run| run.workflow().unwrap().progress.as_ref().unwrap().agents_running > 0,
        )
        .await;
        assert_eq!(
            (run.workflow().unwrap().progress.as_ref().unwrap().agents_running, server.active().await.len()),
            (16, 17)
        );
        latch.open();
    };
    let body = "const all = await parallel(Array.from({ length: 100 }, (_, i) => () => agent('slow' + i)))
        return [new Set(all).size, await agent('one more').catch(error => error.message)]";
    assert_has!(tokio::join!(value(&server, body), release).0, "[100,", "limit of 100 agents");
    assert_eq!(value(&server, "return (await pipeline(Array(4096).fill(0), x => x)).length").await, "4096");
    assert_has!(value(&server, "await pipeline(Array(4097).fill('x'), x => agent(x))").await, "at most 4096");
    assert_eq!(provider.count(), 100);
}

#[tokio::test]
async fn the_budget_counts_output_tokens_and_then_throws() {
    let (server, _provider, _) = echo("").await;
    assert_eq!(value(&server, "return [budget.total, budget.remaining() === Infinity]").await, "[null,true]");
    let body = "const left = []; try { for (;;) { await agent('x'); left.push(budget.remaining()) } } catch (error) { return [left, budget.spent()] }";
    assert_eq!(finish(&server, WorkflowSpec { token_budget: 25, ..launch(body) }).await.1, "[[15,5,0],30]");
}

#[tokio::test]
async fn saved_workflows_resolve_nearest_first_and_nest_one_level() {
    let (server, _provider, _) = echo("").await;
    server.git("git init -q; mkdir near");
    rpc!(server, sessions.open_session, OpenSessionRequest { workspace: "near".into() }).await.unwrap();
    let places = ["near/.claude", ".claude", "../home/.claude"];
    places.iter().for_each(|place| {
        server.write(&format!("{place}/workflows/inner.js"), script(&format!("return await agent('{place}') + args.n")))
    });
    server.write(".claude/workflows/deep.js", script("return workflow('inner', {})"));
    server.write(".claude/workflows/broken.js", "nonsense");
    let listed = rpc!(server, workflows.list_workflows, ListWorkflowsRequest {}).await.unwrap();
    assert_eq!(
        (listed.workflows.iter().map(|saved| saved.name.as_str()).collect::<Vec<_>>(), listed.problems.len()),
        (vec!["deep", "inner"], 1)
    );
    assert_has!(value(&server, "return Promise.all(['deep', 'missing', 'broken'].map(name => workflow(name).catch(error => error.message)))").await, "one level", "WORKFLOW_NOT_FOUND", "BAD_SCRIPT");
    for place in places {
        assert_eq!(value(&server, "return workflow('inner', { n: 1 })").await, format!("\"{place}1\""));
        std::fs::remove_file(server.work(&format!("{place}/workflows/inner.js"))).unwrap();
    }
}

#[tokio::test]
async fn progress_is_shown_and_a_stop_ends_every_agent() {
    let (server, provider, _) = echo("").await;
    let body = "phase('Look'); log('hello'); await agent('x', { label: 'first' }); phase('Fix'); await parallel([1, 2].map(n => () => agent('slow' + n, { phase: 'Own' })))";
    let run_id = server.spawn(request(Spec::Workflow(launch(body)))).await.task_id;
    let mut live = rpc!(server, workflows.watch_run, WatchRunRequest { run_id: run_id.clone() })
        .await
        .unwrap()
        .filter_map(async |update| update.unwrap().event)
        .boxed();
    let first: Vec<_> = live.by_ref().take(7).map(|event| event.text).collect().await;
    assert_eq!(first[..5], ["Look", "hello", "first", "first", "Fix"]);
    provider.reached(3).await;
    assert_eq!(server.stop(&run_id).await.status(), TaskStatus::Killed);
    assert_eq!(
        live.map(|event| (event.outcome, event.phase)).collect::<Vec<_>>().await,
        vec![("cancelled".to_owned(), "Own".to_owned()); 2]
    );
    assert_eq!((server.active().await, server.notified().await), (vec![], vec![format!("task:{run_id}:killed")]));
    assert_has!(server.cli(&["workflow", "list"]).await.1, format!("{run_id}  killed"));
}

#[tokio::test]
async fn a_runaway_script_fails_alone_and_can_be_stopped() {
    let (server, provider, latch) = echo("").await;
    let bystander = server
        .spawn(StartTaskRequest {
            session_id: "other".into(),
            ..request(Spec::Workflow(launch("return agent('slow')")))
        })
        .await;
    let runaways = [
        ("for (;;) try { for (;;); } catch {}", "max_busy"),
        ("for (;;) await null", "max_busy"),
        ("const again = () => void Promise.resolve().then(again, again); again()", "max_busy"),
        ("await parallel([() => { const f = () => f() + 1; f() }])", "call stack"),
        ("await parallel([() => { const all = []; for (;;) all.push('x'.repeat(1e6) + all.length) }])", "max_memory"),
    ];
    for (body, cause) in runaways {
        let limit = if cause == "max_busy" { "max_busy = '1s'" } else { "max_memory = '16MiB'" };
        server.configure(&provider.settings("openai", &format!("[workflows]\n{limit}")));
        assert_has!(value(&server, body).await, "failed", cause);
    }
    server.configure(&provider.settings("openai", ""));
    let spinning = server.spawn(request(Spec::Workflow(launch("await agent('x'); for (;;);")))).await.task_id;
    provider.reached(2).await;
    assert_eq!(server.stop(&spinning).await.status(), TaskStatus::Killed);
    latch.open();
    assert_eq!(server.ended(&bystander.task_id).await.1.text, "\"slow\"");
}
