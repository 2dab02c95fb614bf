//! Agents and workflows, against a provider that answers at once.

use sidework_proto::v1::{start_task_request::Spec, *};

use crate::{
    Samples, row,
    support::{
        calls::*,
        provider::{Say, scripted_with},
    },
};

/// From one request to the next, so it includes the scripted provider, which reads the whole history, and the cheapest tool.
pub async fn steps() {
    let (server, provider) = scripted_with("openai", "[subagents]\nmax_steps = 1000", |seen| match seen.step() {
        step if step <= seen.prompt().parse().unwrap() => {
            Say::call("TaskList", serde_json::json!({ "limit": step % 2 + 1 }))
        }
        _ => Say::text("done"),
    })
    .await;
    let stored = || -> f64 {
        let sum = |name, sql| server.database(name).query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap();
        let subagent = "SELECT (SELECT sum(length(body)) FROM entries) + (SELECT sum(length(body)) FROM documents)";
        let coordinator = "SELECT (SELECT coalesce(sum(length(body)), 0) FROM replies) + sum(length(task) + length(facts)) FROM tasks";
        (sum("subagent", subagent) + sum("coordinator", coordinator)) as f64
    };
    let mut times = Samples::default();
    for _ in 0..50 {
        assert_eq!(server.run(agent("", "10")).await.1.text, "done");
        let seen = provider.seen();
        times.0.push(seen[seen.len() - 2].at - seen[seen.len() - 3].at);
    }
    row("A subagent's tenth step, with the provider and one tool, p50", "ms", times.median(), None, &[]);
    let mut sizes = Vec::new();
    for last in ["0", "10", "490", "500"] {
        let before = stored();
        assert_eq!(server.run(agent("", last)).await.1.text, "done");
        sizes.push(stored() - before);
    }
    row(
        "Stored for each step near the 500th; the floor is the first ten",
        "B",
        (sizes[3] - sizes[2]) / 10.0,
        Some((sizes[1] - sizes[0]) / 10.0),
        &[],
    );
}

pub async fn replay() {
    let (server, provider) = scripted_with("openai", "", |seen| Say::text(seen.prompt())).await;
    let script = "export const meta = { name: 'wide', description: 'Many calls.' }
        return (await parallel(Array.from({ length: 1000 }, (_, i) => () => agent(`call ${i}`)))).filter(Boolean).length";
    let mut resume_from_run_id = String::new();
    for measure in ["A workflow of 1,000 agents", "Its replay"] {
        let spec = WorkflowSpec { script: script.into(), resume_from_run_id, ..Default::default() };
        let mut times = Samples::default();
        let (run, output) =
            times.time(async { server.ended(&server.spawn(request(Spec::Workflow(spec))).await.task_id).await }).await;
        assert_eq!((output.text.as_str(), provider.count()), ("1000", 1000));
        row(measure, "ms", times.median(), None, &[]);
        resume_from_run_id = run.task_id;
    }
}
