//! Puts the session's questions to the person, through the host's elicitation.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use rmcp::{
    Peer, RoleServer,
    model::{ClientResult, ElicitRequest, ElicitationAction},
    service::ElicitationMode,
};
use serde_json::{Map, Value, json};
use sidework_client::{Client, Reason, call, id, v1::*};
use tokio::sync::oneshot;

use crate::bridge::{Session, message};

pub fn can_ask(peer: &Peer<RoleServer>) -> bool {
    peer.supported_elicitation_modes().contains(&ElicitationMode::Form)
}

/// Never returns. Where the host cannot ask, questions wait for `sidework answer`.
pub async fn relay(session: &Session, peer: &Peer<RoleServer>) {
    let (patient, mut asked) = (session.client.clone().with_patience(Duration::MAX), HashMap::new());
    while can_ask(peer) {
        let request = WatchQuestionsRequest { session_id: session.id.clone(), all_sessions: false };
        let open = async |client: Client, request| client.questions().watch_questions(request).await;
        let mut changes = Box::pin(patient.resume(request, open, |_, _| false));
        while let Some(Ok(WatchQuestionsResponse { task: Some(task) })) = changes.next().await {
            if !task.is_running() {
                asked.remove(&task.task_id);
            } else if !asked.contains_key(&task.task_id) {
                let (open, ended) = oneshot::channel();
                asked.insert(task.task_id.clone(), open);
                tokio::spawn(ask(patient.clone(), peer.clone(), task, ended));
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    std::future::pending().await
}

/// Each item is a choice, or a box for each option, and a field for the person's own words.
fn form(items: &[QuestionItem]) -> Value {
    let mut fields = Map::new();
    for (number, item) in (1..).zip(items) {
        let title = |option: &QuestionOption| {
            [option.label.as_str(), &option.description].join(": ").trim_end_matches([':', ' ']).to_owned()
        };
        if item.multi_select {
            let boxes = (1..).zip(&item.options).map(|(place, option)| {
                (
                    format!("q{number}_{place}"),
                    json!({ "type": "boolean", "title": title(option), "description": item.question }),
                )
            });
            fields.extend(boxes);
        } else {
            let (labels, titles): (Vec<_>, Vec<_>) =
                item.options.iter().map(|option| (&option.label, title(option))).unzip();
            fields.insert(
                format!("q{number}"),
                json!({ "type": "string", "title": item.question, "description": titles.join("; "), "enum": labels }),
            );
        }
        fields.insert(format!("q{number}_other"), json!({ "type": "string", "title": "Something else" }));
    }
    let text = items.iter().map(|item| item.question.as_str()).collect::<Vec<_>>().join("\n");
    json!({ "mode": "form", "message": text, "requestedSchema": { "type": "object", "properties": fields } })
}

fn answers(items: &[QuestionItem], filled: &Value) -> Vec<Answer> {
    let answer = |(number, item): (usize, &QuestionItem)| {
        let text = filled[format!("q{number}_other")].as_str().unwrap_or_default().trim().to_owned();
        let picked = |(place, option): &(usize, &QuestionOption)| {
            filled[format!("q{number}_{place}")] == true
                || (text.is_empty() && filled[format!("q{number}")] == option.label.as_str())
        };
        Answer {
            labels: (1..).zip(&item.options).filter(picked).map(|(_, option)| option.label.clone()).collect(),
            text,
        }
    };
    (1..).zip(items).map(answer).collect()
}

/// The form is withdrawn if the question has `ended` before the person responds.
async fn ask(
    client: Client,
    peer: Peer<RoleServer>,
    task: Task,
    ended: oneshot::Receiver<()>,
) -> sidework_client::Result<()> {
    let items = task.question().map(|question| question.items.clone()).unwrap_or_default();
    let request = message(form(&items)).map_err(|error| Reason::Internal.error(error))?;
    let (task_id, request_id) = (task.task_id, id::unique());
    let response = match peer.send_cancellable_request(ElicitRequest::new(request).into(), Default::default()).await {
        Ok(mut shown) => tokio::select! {
            response = &mut shown.rx => response.ok().and_then(Result::ok),
            _ = ended => return shown.cancel(None).await.map_err(|error| Reason::Internal.error(error)),
        },
        Err(_) => None,
    };
    match response {
        Some(ClientResult::ElicitResult(response)) if response.action == ElicitationAction::Accept => {
            let answers = answers(&items, &response.content.unwrap_or_default());
            call!(client.questions.answer_question(AnswerQuestionRequest {
                task_id,
                request_id,
                answers,
                ..Default::default()
            }))
            .await
            .map(drop)
        }
        Some(ClientResult::ElicitResult(_)) => call!(client.questions.dismiss_question(DismissQuestionRequest {
            task_id,
            request_id,
            ..Default::default()
        }))
        .await
        .map(drop),
        // A failure to ask is not the person's answer.
        _ => {
            let reason = "the host could not put the question to the user".into();
            call!(client.tasks.stop_task(StopTaskRequest { task_id, reason, ..Default::default() })).await.map(drop)
        }
    }
}
