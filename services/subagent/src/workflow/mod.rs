//! Workflows: a script that directs agents, and the journal that lets it go on or be resumed.

mod calls;
mod driver;
mod engine;
mod interpreter;
mod journal;
mod meta;

use std::{collections::BTreeMap, path::Path};

pub use driver::{cancel, run};
pub use interpreter::{NAME as INTERPRETER_NAME, run as run_interpreter};
pub use journal::Line;
use serde::{Deserialize, Serialize};
use sidework_output::prefix;
use sidework_proto::{
    Reason, Result, fail, json,
    runner::SourceFile,
    subagent::{PrepareRunRequest, PrepareRunResponse},
    v1::{ListWorkflowsResponse, Problem, SavedWorkflow},
};

use crate::Service;

/// What a run was launched with. Only add fields with defaults.
#[derive(Deserialize, Serialize)]
struct Launch {
    script: String,
    /// Names the script in errors.
    source: String,
    /// JSON; `None` is `undefined`.
    args: Option<String>,
    token_budget: Option<i64>,
    resume_of: Option<String>,
}

pub async fn prepare(service: &Service, request: PrepareRunRequest) -> Result<PrepareRunResponse> {
    let (spec, source) = (request.spec.unwrap_or_default(), request.source);
    let faulty = |fault: String| Reason::BadScript.error(format_args!("{source}: {fault}"));
    let (meta, body) = meta::read(&spec.script).map_err(faulty)?;
    let settings = service.settings.load()?.workflows;
    for last in (1..=engine::LIVES).map(|life| life == engine::LIVES) {
        let mut engine = engine::Engine::start(&settings)?;
        match engine.check(body.clone(), source.clone()).await {
            Err(_) if engine.has_died && !last => {}
            checked => {
                checked.map_err(faulty)?;
                break;
            }
        }
    }
    let resume_of = Some(spec.resume_from_run_id).filter(|run_id| !run_id.is_empty());
    let mut args = spec
        .args
        .map(|args| json::from_value(args).to_string())
        .or(Some(spec.args_json).filter(|text| !text.is_empty()));
    if let Some(Err(error)) = args.as_deref().map(serde_json::from_str::<serde::de::IgnoredAny>) {
        fail!(InvalidArgument, "args is not JSON ({error}); a string needs its quotes");
    }
    let mut token_budget = Some(spec.token_budget).filter(|tokens| *tokens > 0);
    if let Some(run_id) = &resume_of {
        let Some(earlier) = service.records.document::<Launch>(run_id).await? else {
            fail!(WorkflowNotFound, "the journal of {run_id} is gone; leave resume_from_run_id out to start afresh")
        };
        (args, token_budget) = (args.or(earlier.args), token_budget.or(earlier.token_budget));
    }
    let launch = Launch { script: spec.script, source, args, token_budget, resume_of };
    service.records.create::<Line>(&request.run_id, &launch, &[]).await?;
    Ok(PrepareRunResponse { name: meta.name, description: meta.description })
}

/// `files` come nearest first. A broken one shadows those behind it, as it would at a launch.
pub fn listing(files: Vec<SourceFile>) -> ListWorkflowsResponse {
    let mut nearest = BTreeMap::new();
    for file in files {
        nearest
            .entry(Path::new(&file.path).file_stem().unwrap_or_default().to_string_lossy().into_owned())
            .or_insert(file);
    }
    let mut listing = ListWorkflowsResponse::default();
    for (name, SourceFile { path, text, error, .. }) in nearest {
        match if error.is_empty() { meta::read(&text) } else { Err(error) } {
            Ok((meta, _)) => listing.workflows.push(SavedWorkflow {
                name,
                description: prefix(&meta.description, 4096).into(),
                when_to_use: prefix(&meta.when_to_use, 4096).into(),
                path,
                phases: meta.phases,
            }),
            Err(message) => listing.problems.push(Problem { path, field: "meta".into(), message, warning: false }),
        }
    }
    listing
}
