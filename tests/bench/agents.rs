//! Agents and workflows, against a provider that answers at once.

use sidework_proto::v1::{start_task_request::Spec, *};

use crate::{
    Samples, row,
    support::{
        calls::*,
        provider::{Say, scripted_with},
    },
};

/// From one request to the next, so it includes the scripted provider and the cheapest tool.
pub async fn steps() {
    let (server, provider) = scripted_with("openai", "", |seen| match seen.step() {
        step @ 0..11 => Say::call("TaskList", serde_json::json!({ "limit": step + 1 })),
        _ => Say::text("done"),
    })
    .await;
    let mut times = Samples::default();
    for _ in 0..50 {
        assert_eq!(server.run(agent("", "go")).await.1.text, "done");
        let seen = provider.seen();
        times.0.push(seen[seen.len() - 2].at - seen[seen.len() - 3].at);
    }
    row("A subagent's tenth step, with the provider and one tool, p50", times.percentile(50), None, "ms");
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
        row(measure, times.percentile(50), None, "ms");
        resume_from_run_id = run.task_id;
    }
}
