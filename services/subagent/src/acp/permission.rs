//! An agent's request for permission, put to a person as a question.

use std::collections::HashMap;

use serde_json::{Value, json};
use sidework_output::prefix;
use sidework_proto::{
    Result,
    v1::{start_task_request::Spec, *},
};

use crate::claim::Claim;

/// A person must be shown all that they are approving, so a longer request is refused.
const LONGEST_QUESTION: usize = 48 << 10;

/// The title and input of the unfinished tool calls by id, since a permission request may give the id alone.
#[derive(Default)]
pub struct ToolCalls(HashMap<String, (Value, Value)>);

impl ToolCalls {
    pub fn update(&mut self, call: &Value) {
        let Some(id) = call["toolCallId"].as_str() else { return };
        if matches!(call["status"].as_str(), Some("completed" | "failed")) {
            self.0.remove(id);
            return;
        }
        let (title, input) = self.0.entry(id.into()).or_default();
        for (known, given) in [(title, &call["title"]), (input, &call["rawInput"])] {
            if !given.is_null() {
                *known = given.clone();
            }
        }
    }

    pub fn describe(&self, call: &Value) -> String {
        let known = call["toolCallId"].as_str().and_then(|id| self.0.get(id));
        let (title, input) = known.map_or((&call["title"], &call["rawInput"]), |(title, input)| (title, input));
        let input = if input.is_null() { String::new() } else { input.to_string() };
        format!("{}\n{input}", title.as_str().unwrap_or("use a tool"))
    }
}

pub fn cancelled() -> Value {
    json!({ "outcome": { "outcome": "cancelled" } })
}

/// The result for the agent. Anything but one of its own options counts as a refusal.
pub async fn seek(claim: &Claim, request_id: String, question: &str, options: &Value) -> Result<Value> {
    let options = options.as_array().map_or(&[][..], Vec::as_slice);
    let offered = &options[..options.len().min(3)];
    let chosen = if question.len() > LONGEST_QUESTION {
        None
    } else {
        ask(claim, request_id, question, labels(offered)).await?
    };
    let refusal = options.iter().find(|option| option["kind"] == "reject_once");
    let select = |option: &Value| json!({ "outcome": { "outcome": "selected", "optionId": option["optionId"] } });
    Ok(chosen.and_then(|index| offered.get(index)).or(refusal).map_or_else(cancelled, select))
}

/// One for each option and a last one to refuse, all different.
fn labels(offered: &[Value]) -> Vec<String> {
    let mut labels = Vec::new();
    for name in offered.iter().map(|option| option["name"].as_str().unwrap_or("Option")).chain(["Cancel"]) {
        let name = prefix(name, 200).to_owned();
        let unusable = labels.contains(&name) || name.trim().is_empty();
        labels.push(if unusable { format!("{name} ({})", labels.len() + 1) } else { name });
    }
    labels
}

/// The index of the label that the person chose.
async fn ask(claim: &Claim, request_id: String, question: &str, labels: Vec<String>) -> Result<Option<usize>> {
    let options =
        labels.iter().map(|label| QuestionOption { label: label.clone(), description: String::new() }).collect();
    let item =
        QuestionItem { question: question.trim().into(), header: "Permission".into(), options, multi_select: false };
    let spec = Some(Spec::Question(QuestionSpec { items: vec![item] }));
    let asked = claim.acting.start(StartTaskRequest { request_id, spec, ..Default::default() }).await?;
    let task_ids = vec![asked.task.unwrap_or_default().task_id];
    let ended = claim.acting.wait(WaitForRequest { task_ids, ..Default::default() }).await?.ended;
    let label = ended.first().and_then(|ended| ended.task.as_ref()?.question()?.answers.first()?.labels.first());
    if label.is_none() {
        // Fails if the question ended because the turn is being stopped, which the agent must not hear as a refusal.
        claim.renew(RenewClaimRequest::default()).await?;
    }
    Ok(labels.iter().position(|offered| Some(offered) == label))
}
