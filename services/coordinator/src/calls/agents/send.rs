//! A message to an agent. Success means that it is stored and that a turn will read it.

use sidework_proto::{
    Error, Reason, Result, fail, id,
    runner::{AddWorktreeRequest, SurveyRequest},
    subagent::{JudgeResumeRequest, JudgeResumeResponse, Lineage},
    v1::{SendMessageRequest, SendMessageResponse},
};
use sidework_serving::crash_point;

use crate::{
    caller::Caller,
    calls::watch::{await_gone, stop_patience},
    checks, kinds,
    ledger::{Ledger, admission::Timing, agents::AgentRow, replies::Key, task_row::TaskRow},
    peers::{LONG_WORK, PATIENCE, ask_runner, ask_subagents},
    tools::mcp,
};

/// How a turn that the message starts is to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// In the background; a running turn takes the message instead.
    Message,
    /// As a new turn, which the caller may wait for. A running agent is refused.
    Resume { background: bool },
}

#[derive(Clone)]
struct Letter {
    key: Option<Key>,
    agent_id: String,
    text: std::sync::Arc<str>,
    delivery: Delivery,
    timing: Timing,
}

#[expect(clippy::large_enum_variant, reason = "there is one for each call, and it is never stored")]
enum Step {
    Sent(SendMessageResponse),
    /// Its turn is ending, and can read nothing more.
    Wait(TaskRow),
    Gate(AgentRow, Lineage),
}

pub async fn send_message(caller: &Caller, request: SendMessageRequest) -> Result<SendMessageResponse> {
    deliver(caller, request, Delivery::Message).await
}

pub async fn deliver(
    caller: &Caller,
    mut request: SendMessageRequest,
    delivery: Delivery,
) -> Result<SendMessageResponse> {
    checks::size("message", request.message.len(), checks::PROMPT)?;
    if request.message.trim().is_empty() {
        fail!(InvalidArgument, "message is empty");
    }
    request.session_id.clear();
    let settings = &caller.coordinator.settings;
    let timeout = checks::timer("timeout", request.timeout, settings.agents.turn_timeout.millis())?;
    let letter = Letter {
        key: Key::new(caller, &request.request_id, &request)?,
        agent_id: request.agent_id,
        text: request.message.into(),
        delivery,
        timing: Timing { background: delivery != Delivery::Resume { background: false }, timeout, detach_after: None },
    };
    let (grace, began) = (settings.tasks.kill_grace.millis(), tokio::time::Instant::now());
    let mut verdict = None;
    loop {
        let (attempt, passed) = (letter.clone(), verdict.take());
        match caller.transact(move |ledger, caller| post(ledger, caller, &attempt, passed)).await? {
            Step::Sent(response) => {
                crash_point("coordinator-after-message");
                return Ok(response);
            }
            Step::Wait(turn) if began.elapsed() > stop_patience(grace) => {
                fail!(
                    WrongState,
                    "its turn {} has not finished stopping; send the message again once it has",
                    turn.id()
                )
            }
            Step::Wait(turn) => await_gone(&caller.coordinator, &[turn], grace).await,
            Step::Gate(row, lineage) => verdict = Some(pass_gate(caller, row, lineage).await?),
        }
    }
}

pub fn check_continuable(row: &AgentRow) -> Result<()> {
    if row.agent.one_shot {
        fail!(
            NotContinuable,
            "{} is a one-shot; start a new agent, and give its definition `ephemeral: false` to keep it",
            row.id()
        );
    }
    Ok(())
}

/// `verdict` is the gate's, once it has passed.
fn post(
    ledger: &mut Ledger,
    caller: &Caller,
    letter: &Letter,
    verdict: Option<(JudgeResumeResponse, AgentRow)>,
) -> Result<Step> {
    if let Some(response) = ledger.earlier_reply(&caller.session, letter.key.as_ref())? {
        return Ok(Step::Sent(response));
    }
    let mut row = caller.agent_in(ledger, &letter.agent_id)?;
    check_continuable(&row)?;
    match (row.released, row.agent.auto_released) {
        (true, false) => fail!(Released, "{} was released, and no setting brings it back; start a new agent", row.id()),
        (true, true) => fail!(
            AutoReleased,
            "{} was released after {} without a message; start a new agent, and set autoReleaseMs in its definition to keep one longer",
            row.id(),
            humantime::format_duration(sidework_proto::time::span(row.window))
        ),
        (false, _) => {}
    }
    // The turn belongs to the agent's session, whichever one the caller named.
    let sender = caller.in_session(row.session());
    let mut notices = Vec::new();
    let turn = match (ledger.current_turn(row.id())?, verdict) {
        (Some(turn), _) if !turn.life.is_working() => return Ok(Step::Wait(turn)),
        (Some(turn), _) if letter.delivery != Delivery::Message => {
            fail!(
                WrongState,
                "{} is still running as {}; use send_message to reach it now, or wait for it",
                row.id(),
                turn.id()
            )
        }
        (Some(turn), _) => {
            ledger.acting_task(caller)?;
            if turn.facts.claim.idle {
                ledger.check_capacity(&sender)?;
            }
            turn
        }
        (None, None) => {
            let parent_agent_id =
                ledger.find_agent(&row.agent.parent_agent_id)?.map(|parent| parent.agent.agent_id).unwrap_or_default();
            let session_model = ledger.session_or_default(&sender.session)?.session.model;
            return Ok(Step::Gate(row, Lineage { parent_agent_id, session_model }));
        }
        (None, Some((verdict, judged))) => {
            let route = verdict.route.unwrap_or_default();
            (row.agent.model, row.agent.reasoning_effort, row.agent.last_gate_verdict) =
                (route.model, route.reasoning_effort, "ok".into());
            (row.worktree, notices) = (judged.worktree, verdict.notices);
            let draft = row.draft_turn(id::draw(kinds::AGENT), letter.timing, notices.clone());
            let turn = ledger.admit(&sender, None, |ledger, _| ledger.check_capacity(&sender).map(|()| draft))?;
            ledger.begin_turn(row, &turn)?;
            turn
        }
    };
    let message_id = ledger.post_message(&sender.session, &letter.agent_id, &letter.text)?;
    ledger.audit(&sender.session, "message", &letter.agent_id, "")?;
    let row = ledger.agent(&letter.agent_id)?;
    let response = SendMessageResponse {
        task: Some(turn.to_task()),
        agent: Some(ledger.describe_agent(&row)?),
        message_id,
        notices,
    };
    ledger.remember_reply(&caller.session, letter.key.as_ref(), &response)?;
    Ok(Step::Sent(response))
}

/// Gathers the facts that the subagent service judges by. Returns the row too, whose worktree may be new.
async fn pass_gate(caller: &Caller, mut row: AgentRow, lineage: Lineage) -> Result<(JudgeResumeResponse, AgentRow)> {
    let coordinator = &caller.coordinator;
    let mut site = caller.in_session(row.session()).site("").await?;
    let runner = &site.runner.clone();
    let look = async |row: &AgentRow| {
        let survey =
            SurveyRequest { folder: row.agent.workspace.clone(), git: true, definitions: true, ..Default::default() };
        present(ask_runner!(coordinator, runner, workspace.survey(survey), PATIENCE))
    };
    let mut survey = look(&row).await?;
    if let Some(worktree) = row.worktree.clone() {
        if survey.is_none() {
            let add = AddWorktreeRequest { folder: worktree.origin.clone(), name: worktree.name };
            row.worktree = present(ask_runner!(coordinator, runner, workspace.add_worktree(add), LONG_WORK))?
                .map_or(row.worktree, |added| added.worktree);
            survey = look(&row).await?;
        }
        // Its definition was found from where it was started, and need not be committed.
        let origin = SurveyRequest { folder: worktree.origin, definitions: true, ..Default::default() };
        if let (Some(survey), Some(origin)) =
            (&mut survey, present(ask_runner!(coordinator, runner, workspace.survey(origin), PATIENCE))?)
        {
            survey.definitions = origin.definitions;
        }
    }
    site.folder = row.agent.workspace.clone();
    let tools = mcp::all_names(coordinator, &site).await?;
    let verdict = ask_subagents!(
        coordinator,
        judge_resume(JudgeResumeRequest { agent_id: row.id().into(), lineage: Some(lineage), survey, tools })
    );
    if let Some(refusal) = verdict.as_ref().err().filter(|error| !error.is_transient()).map(|error| error.reason) {
        let agent_id = row.id().to_owned();
        let noted = coordinator.transact(move |ledger| {
            let mut row = ledger.agent(&agent_id)?;
            row.agent.last_gate_verdict = refusal.as_str().into();
            ledger.save_agent(&row)
        });
        // The refusal stands even if it cannot be noted.
        let _ = noted.await;
    }
    Ok((verdict?, row))
}

/// `None` if the folder is gone, which is for the gate to report in its turn.
fn present<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Error { reason: Reason::WorkspaceMissing, .. }) => Ok(None),
        answer => answer.map(Some),
    }
}
