//! Questions to a person: asking, listing and answering. The answer is the task's output.

use std::collections::HashSet;

use futures::{Stream, TryStreamExt};
use prost::Message;
use serde_json::json;
use sidework_proto::{
    Result, fail, id,
    v1::{task::Details, *},
};

use super::{control, start::Start, started::Started};
use crate::{
    caller::Caller,
    checks, kinds,
    ledger::{admission::Draft, replies::Key, task_row::Facts},
    lifecycle::{Event, Report},
};

/// For all the items together, and again for all the answers.
const LONGEST: usize = 64 << 10;
const DECLINED: &str = "The user declined to answer. No option was chosen.";

pub async fn ask(caller: &Caller, start: Start, items: Vec<QuestionItem>, approval: bool) -> Result<Started> {
    check_items(&items, approval)?;
    let more = if items.len() > 1 { format!(" (+{} more)", items.len() - 1) } else { String::new() };
    let first = sidework_output::prefix(&items[0].question, checks::LINE - 16);
    let draft = Draft {
        id: id::draw(kinds::QUESTION),
        kind: kinds::QUESTION.into(),
        description: if start.description.trim().is_empty() { format!("{first}{more}") } else { start.describe("") },
        details: Details::Question(QuestionDetails {
            items,
            state: QuestionState::Pending.into(),
            answers: Vec::new(),
            approval,
        }),
        facts: Facts { stays_in_front: approval, ..Facts::default() },
        timing: start.timing(false, 0, 0),
    };
    start.admit(caller, draft).await
}

fn check_items(items: &[QuestionItem], approval: bool) -> Result<()> {
    if !(1..=4).contains(&items.len()) {
        fail!(InvalidArgument, "a question has 1 to 4 items, not {}", items.len());
    }
    // A person must be shown all that they are approving.
    checks::size(
        "items",
        items.iter().map(Message::encoded_len).sum(),
        if approval { 2 * checks::COMMAND } else { LONGEST },
    )?;
    distinct("question", items.iter().map(|item| &item.question))?;
    for item in items {
        if !(2..=4).contains(&item.options.len()) {
            fail!(InvalidArgument, "each question has 2 to 4 options, not {}", item.options.len());
        }
        distinct("label", item.options.iter().map(|option| &option.label))?;
    }
    Ok(())
}

fn distinct<'a>(field: &str, texts: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    for text in texts {
        checks::required(field, text, usize::MAX)?;
        if !seen.insert(text.trim()) {
            fail!(InvalidArgument, "the {field} {text:?} is there twice");
        }
    }
    Ok(())
}

pub async fn list_questions(caller: &Caller, request: ListQuestionsRequest) -> Result<ListQuestionsResponse> {
    let ListQuestionsRequest { all_sessions, limit, page_token, .. } = request;
    let listing =
        ListTasksRequest { all_sessions, limit, page_token, kind: kinds::QUESTION.into(), ..Default::default() };
    let page = control::list_tasks(caller, listing).await?;
    Ok(ListQuestionsResponse { questions: page.tasks, next_page_token: page.next_page_token })
}

pub fn watch_questions(
    caller: Caller,
    request: WatchQuestionsRequest,
) -> impl Stream<Item = Result<WatchQuestionsResponse>> {
    let watch =
        WatchTasksRequest { all_sessions: request.all_sessions, kind: kinds::QUESTION.into(), ..Default::default() };
    control::watch_tasks(caller, watch).map_ok(|change| WatchQuestionsResponse { task: change.task })
}

pub async fn answer_question(caller: &Caller, request: AnswerQuestionRequest) -> Result<AnswerQuestionResponse> {
    checks::size("answers", request.answers.iter().map(Message::encoded_len).sum(), LONGEST)?;
    let key = Key::new(caller, &request.request_id, &request)?;
    Ok(AnswerQuestionResponse { task: Some(respond(caller, key, request.task_id, Some(request.answers)).await?) })
}

pub async fn dismiss_question(caller: &Caller, request: DismissQuestionRequest) -> Result<DismissQuestionResponse> {
    let key = Key::new(caller, &request.request_id, &request)?;
    Ok(DismissQuestionResponse { task: Some(respond(caller, key, request.task_id, None).await?) })
}

async fn respond(caller: &Caller, key: Option<Key>, task_id: String, answers: Option<Vec<Answer>>) -> Result<Task> {
    let responded = caller.transact(move |ledger, caller| {
        let row = caller.task_in(ledger, &task_id)?;
        if ledger.earlier_reply::<()>(&caller.session, key.as_ref())?.is_some() {
            return Ok(row.to_task());
        }
        // An answer after the deadline is late, even if the timer has not fired yet.
        let mut row = ledger.apply(row, Event::Tick { grace: 0 })?;
        let state = row.to_task().question().map(QuestionDetails::state);
        let Some(question) = row.task.question_mut() else { fail!(WrongState, "{task_id} is not a question") };
        match state {
            Some(QuestionState::Answered) => fail!(QuestionResolved, "{task_id} has already been answered"),
            Some(QuestionState::Dismissed) => fail!(QuestionResolved, "{task_id} has already been dismissed"),
            Some(QuestionState::Expired) => fail!(QuestionResolved, "{task_id} has expired"),
            Some(QuestionState::Stopped) => fail!(QuestionResolved, "{task_id} was stopped"),
            _ => {}
        }
        let chosen = answers.as_ref().map(|answers| choices(&question.items, answers)).transpose()?.unwrap_or_default();
        let result = if chosen.is_empty() {
            question.set_state(QuestionState::Dismissed);
            json!({ "answers": {}, "note": DECLINED })
        } else {
            question.set_state(QuestionState::Answered);
            question.answers = answers.unwrap_or_default();
            json!({ "answers": chosen })
        };
        let choice = answers_shown(row.task.question());
        ledger.audit(&row.session, "answer", &task_id, &choice)?;
        ledger.append_output(&mut row, result.to_string().as_bytes())?;
        ledger.remember_reply(&caller.session, key.as_ref(), &())?;
        Ok(ledger.apply_and_save(row, Event::Reported { report: Report::Succeeded, leftovers: false })?.to_task())
    });
    responded.await
}

/// Each answered item's text with its value: the labels, then any free text.
fn choices(items: &[QuestionItem], answers: &[Answer]) -> Result<serde_json::Map<String, serde_json::Value>> {
    if answers.len() != items.len() {
        fail!(InvalidArgument, "give {} answers, one for each item; an empty one skips its item", items.len());
    }
    let mut chosen = serde_json::Map::new();
    for (item, answer) in items.iter().zip(answers) {
        distinct("label", answer.labels.iter())?;
        let offered: Vec<&str> = item.options.iter().map(|option| option.label.as_str()).collect();
        if let Some(label) = answer.labels.iter().find(|label| !offered.contains(&label.as_str())) {
            fail!(InvalidArgument, "{label:?} is not an option; choose from {offered:?}, or give it as text");
        }
        let values: Vec<&str> = answer
            .labels
            .iter()
            .map(String::as_str)
            .chain(Some(answer.text.trim()).filter(|text| !text.is_empty()))
            .collect();
        match values.len() {
            0 => {}
            2.. if !item.multi_select => {
                fail!(InvalidArgument, "{:?} takes one label or a text, not several", item.question)
            }
            _ => drop(chosen.insert(item.question.clone(), values.join(", ").into())),
        }
    }
    Ok(chosen)
}

/// For the audit log: the options chosen, but no free text, which may be a secret.
fn answers_shown(question: Option<&QuestionDetails>) -> String {
    let labels = question.iter().flat_map(|question| &question.answers).flat_map(|answer| &answer.labels);
    labels.map(String::as_str).collect::<Vec<_>>().join(", ")
}
