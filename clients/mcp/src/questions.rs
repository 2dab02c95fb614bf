//! Puts the session's questions to the person, through the host's elicitation.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use rmcp::{
    Peer, RoleServer,
    model::{ClientResult, ElicitRequest, ElicitResult, ElicitationAction, InputRequiredResult, InputResponses},
    service::{ElicitationMode, RequestContext},
};
use serde_json::{Map, Value, json};
use sidework_client::{Client, Reason, call, id, v1::*};
use tokio::sync::oneshot;

use crate::bridge::{Session, message};

/// The host made a handshake, so it can be sent a form at any time.
fn takes_requests(peer: &Peer<RoleServer>) -> bool {
    peer.supported_elicitation_modes().contains(&ElicitationMode::Form)
}

/// Without a handshake a form can only be a call's interim result, which the host answers by repeating the call.
pub fn asks_in_results(context: &RequestContext<RoleServer>) -> bool {
    let elicitation = context.client_capabilities().and_then(|capabilities| capabilities.elicitation);
    !takes_requests(&context.peer) && elicitation.is_some_and(|elicitation| elicitation.supports_form())
}

pub fn can_ask(context: &RequestContext<RoleServer>) -> bool {
    takes_requests(&context.peer) || asks_in_results(context)
}

async fn pending(session: &Session) -> sidework_client::Result<Vec<Task>> {
    let (client, request) =
        (&session.client, ListQuestionsRequest { session_id: session.id.clone(), ..Default::default() });
    Ok(call!(client.questions.list_questions(request)).await?.questions)
}

/// The forms of the session's pending questions, if it has any. `request_id` comes back with the answers.
pub async fn interim_result(session: &Session, request_id: &str) -> Option<InputRequiredResult> {
    let entry =
        |task: &Task| (task.task_id.clone(), json!({ "method": "elicitation/create", "params": form(items(task)) }));
    let forms: Map<_, _> = pending(session).await.ok().filter(|tasks| !tasks.is_empty())?.iter().map(entry).collect();
    message(json!({ "resultType": "input_required", "inputRequests": forms, "requestState": request_id })).ok()
}

pub async fn take_responses(session: &Session, responses: InputResponses) -> sidework_client::Result<()> {
    for (task_id, response) in responses {
        let (client, request) = (&session.client, GetTaskRequest { task_id, ..Default::default() });
        let task = call!(client.tasks.get_task(request)).await?.task.unwrap_or_default();
        match settle(client, task, serde_json::from_value(response).ok()).await {
            // It has been settled elsewhere meanwhile.
            Err(error) if error.reason == Reason::WrongState => {}
            settled => settled?,
        }
    }
    Ok(())
}

fn items(task: &Task) -> &[QuestionItem] {
    task.question().map_or(&[], |question| &question.items)
}

/// Never returns. Where the host cannot ask, questions wait for `sidework answer`.
pub async fn relay(session: &Session, peer: &Peer<RoleServer>) {
    let (patient, mut asked) = (session.client.clone().with_patience(Duration::MAX), HashMap::new());
    while takes_requests(peer) {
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
    let request = message(form(items(&task))).map_err(|error| Reason::Internal.error(error))?;
    let response = match peer.send_cancellable_request(ElicitRequest::new(request).into(), Default::default()).await {
        Ok(mut shown) => tokio::select! {
            response = &mut shown.rx => response.ok().and_then(Result::ok),
            _ = ended => return shown.cancel(None).await.map_err(|error| Reason::Internal.error(error)),
        },
        Err(_) => None,
    };
    let response = if let Some(ClientResult::ElicitResult(response)) = response { Some(response) } else { None };
    settle(&client, task, response).await
}

async fn settle(client: &Client, task: Task, response: Option<ElicitResult>) -> sidework_client::Result<()> {
    let (task_id, request_id) = (task.task_id.clone(), id::unique());
    match response {
        Some(response) if response.action == ElicitationAction::Accept => {
            let answers = answers(items(&task), &response.content.unwrap_or_default());
            call!(client.questions.answer_question(AnswerQuestionRequest {
                task_id,
                request_id,
                answers,
                ..Default::default()
            }))
            .await
            .map(drop)
        }
        Some(_) => call!(client.questions.dismiss_question(DismissQuestionRequest {
            task_id,
            request_id,
            ..Default::default()
        }))
        .await
        .map(drop),
        // A failure to ask is not the person's answer.
        None => {
            let reason = "the host could not put the question to the user".into();
            call!(client.tasks.stop_task(StopTaskRequest { task_id, reason, ..Default::default() })).await.map(drop)
        }
    }
}
