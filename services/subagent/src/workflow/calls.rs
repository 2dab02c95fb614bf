//! What a script asks of the world: an agent, or another script.

use futures::{Stream, TryStreamExt};
use serde::{Deserialize, Serialize};

use sha2::{Digest, Sha256};
use sidework_client::{Client, call};
use sidework_proto::{
    Error, Reason, Result, fail,
    v1::{start_task_request::Spec, *},
};

use super::{
    journal::{Answer, Answered},
    meta,
};

/// All that decides an agent's result. Its digest is stored in journals, so a new field must be skipped while unset.
#[derive(Deserialize, Serialize)]
pub struct Ask {
    prompt: String,
    /// JSON text.
    schema: Option<String>,
    model: String,
    effort: String,
    agent_type: String,
    isolation: String,
}

pub enum Progress {
    Started { task_id: String },
    Answered(Answered),
}

impl Progress {
    pub fn plain(answer: Answer) -> Progress {
        Progress::Answered(answer.into())
    }
}

impl Ask {
    /// The order of a schema's keys makes no difference to it.
    pub fn digest(&self) -> String {
        let mut canonical = serde_json::json!(self);
        canonical["schema"] = self
            .schema
            .as_deref()
            .and_then(|schema| serde_json::from_str(schema).ok())
            .unwrap_or(canonical["schema"].take());
        canonical.sort_all_objects();
        hex::encode(Sha256::digest(canonical.to_string()))
    }

    fn into_spec(self) -> AgentSpec {
        let Ask { prompt, schema, model, effort, agent_type: subagent_type, isolation } = self;
        AgentSpec {
            prompt,
            model,
            effort,
            subagent_type,
            isolation,
            output_schema: schema.unwrap_or_default(),
            ..Default::default()
        }
    }
}

/// An error about the call is for the script; one about the run itself is not.
fn thrown(error: Error, fatal: bool) -> Result<Answer> {
    match error.reason {
        Reason::ClaimLost | Reason::ParentStopping | Reason::DiskFull => Err(error),
        _ => Ok(Answer::Thrown { text: error.to_string(), fatal }),
    }
}

/// Runs one agent as a child task. The call's number is its request id, so a restarted run rejoins it.
pub fn agent(acting: Client, number: i32, label: String, ask: Ask) -> impl Stream<Item = Result<Progress>> {
    async_stream::try_stream! {
        let structured = ask.schema.is_some();
        let mut events = Box::pin(acting.run(StartTaskRequest {
            request_id: format!("call-{number}"),
            description: label.replace('\0', ""),
            run_in_background: Some(false),
            spec: Some(Spec::Agent(ask.into_spec())),
            ..Default::default()
        }));
        let mut output = Vec::new();
        loop {
            match events.try_next().await.and_then(|event| event.ok_or_else(|| Reason::Internal.error("the agent's stream ended early"))) {
                Ok(RunTaskResponse { task: Some(task), output: None, .. }) => yield Progress::Started { task_id: task.task_id },
                Ok(RunTaskResponse { task: Some(task), .. }) => break yield answered(task, String::from_utf8_lossy(&output).into(), structured),
                Ok(chunk) => output.extend(chunk.data),
                Err(error) => break yield Progress::plain(thrown(error, true)?),
            }
        }
    }
}

fn answered(task: Task, text: String, structured: bool) -> Progress {
    let turn = task.agent().cloned().unwrap_or_default();
    let answer = match task.status() {
        TaskStatus::Completed if structured => Answer::Json { text },
        TaskStatus::Completed => Answer::Text { text },
        _ if turn.failure == "schema" => Answer::Thrown { text: task.stop_reason, fatal: false },
        status => Answer::Failed {
            text: format!("{}: {}", status.word(), task.stop_reason).trim_end_matches([':', ' ']).into(),
        },
    };
    Progress::Answered(Answered {
        task_id: task.task_id,
        tokens: turn.tree_usage.unwrap_or_default().output_tokens,
        ..answer.into()
    })
}

pub async fn script(acting: Client, name: String, script_path: String) -> Result<Progress> {
    let found =
        call!(acting.workflows.get_workflow(GetWorkflowRequest { name, script_path, ..Default::default() })).await;
    let read = found.and_then(|found| match meta::read(&found.script) {
        Ok((_, text)) => Ok(Answer::Script { text, source: found.path }),
        Err(fault) => fail!(BadScript, "{}: {fault}", found.path),
    });
    read.or_else(|error| thrown(error, false)).map(Progress::plain)
}
