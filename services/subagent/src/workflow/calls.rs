//! What a script asks of the world: an agent, or another script.

use futures::{Stream, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use sidework_client::{Client, call};
use sidework_proto::{
    Error, Reason, Result, fail, json,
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
    /// Reading the schema and writing it again puts its keys in order.
    pub fn digest(&mut self) -> String {
        if let Some(mut schema) = self.schema.as_deref().and_then(|schema| serde_json::from_str::<Value>(schema).ok()) {
            schema.sort_all_objects();
            self.schema = Some(schema.to_string());
        }
        hex::encode(Sha256::digest(serde_json::to_vec(self).unwrap_or_default()))
    }

    fn into_spec(self) -> Result<AgentSpec> {
        let output_schema = match self.schema.map(|schema| serde_json::from_str::<Value>(&schema)) {
            None => None,
            Some(Ok(schema)) if json::depth(&schema) <= json::MAX_DEPTH => {
                schema.as_object().cloned().map(json::to_struct)
            }
            Some(_) => fail!(TooLarge, "the schema nests more than {} levels deep", json::MAX_DEPTH),
        };
        let Ask { prompt, model, effort, agent_type: subagent_type, isolation, .. } = self;
        Ok(AgentSpec { prompt, model, effort, subagent_type, isolation, output_schema, ..Default::default() })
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
        let request = ask.into_spec().map(|spec| StartTaskRequest {
            request_id: format!("call-{number}"),
            description: label.replace('\0', ""),
            run_in_background: Some(false),
            spec: Some(Spec::Agent(spec)),
            ..Default::default()
        });
        let mut events = Box::pin(futures::stream::iter([request.map(|request| acting.run(request))]).try_flatten());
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
