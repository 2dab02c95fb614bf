//! Opening, closing and listing sessions, and their reminders.

use sidework_proto::{Reason, Result, fail, runner::SurveyRequest, v1::*};

use super::{REPLY_BYTES, abridged, fitting, watch::await_gone};
use crate::{
    caller::Caller,
    checks, notices,
    peers::{PATIENCE, ask_runner},
};

pub async fn open_session(caller: &Caller, mut request: OpenSessionRequest) -> Result<OpenSessionResponse> {
    checks::text("workspace", &request.workspace, checks::PATH)?;
    checks::env("env", &request.env)?;
    request.base_env = checks::base_env(request.base_env)?;
    checks::label("model", &request.model)?;
    let idle_timeout = checks::span("idle_timeout", request.idle_timeout)?;
    if PermissionMode::try_from(request.permission_mode).is_err() {
        fail!(InvalidArgument, "permission_mode {} is unknown", request.permission_mode);
    }
    checks::size(
        "runner_labels",
        request.runner_labels.iter().map(|(key, value)| key.len() + value.len() + 2).sum(),
        checks::PATH,
    )?;
    let mut runner = None;
    if !request.workspace.is_empty() || !request.runner_labels.is_empty() {
        runner = Some(find_workspace(caller, &mut request).await?);
    }
    let opened = caller.transact(move |ledger, caller| {
        let found = ledger.find_session(&caller.session)?;
        let mut row = ledger.open_session(&caller.session, found, |row| {
            update(&mut row.session.workspace, request.workspace);
            update(&mut row.session.model, request.model);
            update(&mut row.session.permission_mode, request.permission_mode);
            update(&mut row.session.runner_labels, request.runner_labels);
            update(&mut row.env, request.env);
            update(&mut row.base_env, request.base_env);
            update(&mut row.keep_alive, request.keep_alive_on_exit);
            row.idle_timeout = idle_timeout.unwrap_or(row.idle_timeout);
        })?;
        match (runner, row.session.runner_id.as_str()) {
            (Some(runner), "") => ledger.bind(&caller.session, &runner).map(|()| row.session.runner_id = runner)?,
            (Some(runner), own) if runner != own => {
                fail!(Unavailable, "another call has just placed this session; try again")
            }
            // A session that only asks questions needs no runner.
            (None, "") => match ledger.place(&caller.session, &row) {
                Err(error) if matches!(error.reason, Reason::NoRunner | Reason::Unavailable) => {}
                placed => row.session.runner_id = placed?.id().into(),
            },
            _ => {}
        }
        let (reminder_id, rows) = ledger.restore_reminder(&caller.session)?;
        Ok(OpenSessionResponse {
            session: Some(ledger.describe_session(&row)),
            reminder: notices::restore_reminder(&rows),
            reminder_id,
        })
    });
    opened.await
}

/// The first runner that could have the session and has its workspace, whose real path goes into the request.
async fn find_workspace(caller: &Caller, request: &mut OpenSessionRequest) -> Result<String> {
    let labels = request.runner_labels.clone();
    let candidates = caller.awaiting_runners(move |ledger, caller| {
        let mut row = ledger.session_or_default(&caller.session)?;
        let relabelled = !labels.is_empty();
        update(&mut row.session.runner_labels, labels);
        if !row.is_open() {
            ledger.leave_unfit_runner(&mut row)?;
        } else if relabelled && ledger.peek_runner(&row.session.runner_id)?.is_some_and(|own| !own.has_labels(&row)) {
            fail!(
                WrongState,
                "the session is on {}, which lacks those labels; close it first, or use a new one",
                row.session.runner_id
            );
        }
        ledger.runners_for(&caller.session, &row)
    });
    let mut missing = None;
    for link in candidates.await? {
        if !request.workspace.is_empty() {
            let survey = SurveyRequest { folder: request.workspace.clone(), ..Default::default() };
            match ask_runner!(caller.coordinator, link.id(), workspace.survey(survey), PATIENCE) {
                Err(error) if error.reason == Reason::WorkspaceMissing => {
                    missing = Some(error);
                    continue;
                }
                found => request.workspace = found?.workspace.unwrap_or_default().cwd,
            }
        }
        return Ok(link.id().into());
    }
    Err(missing.expect("there is at least one candidate"))
}

/// A field left unset keeps its value.
fn update<T: Default + PartialEq>(field: &mut T, given: T) {
    if given != T::default() {
        *field = given;
    }
}

pub async fn close_session(caller: &Caller, request: CloseSessionRequest) -> Result<CloseSessionResponse> {
    let grace = checks::span("grace", request.grace)?.unwrap_or(caller.coordinator.settings.tasks.kill_grace.millis());
    let doomed = caller
        .transact(move |ledger, caller| ledger.close_session(&caller.session, grace, "its session was closed"))
        .await?;
    await_gone(&caller.coordinator, &doomed, grace).await;
    let closed = caller.transact(|ledger, caller| {
        let row = ledger.session_or_default(&caller.session)?;
        let active = ledger.active_in(&caller.session)?;
        let running = abridged(active.iter().take(100).map(|row| caller.coordinator.present(row)), REPLY_BYTES);
        Ok(CloseSessionResponse { session: Some(ledger.describe_session(&row)), running })
    });
    closed.await
}

pub async fn list_sessions(caller: &Caller, request: ListSessionsRequest) -> Result<ListSessionsResponse> {
    let limit = checks::page_size(request.limit, 20)?;
    checks::label("page_token", &request.page_token)?;
    let mut sessions = caller
        .transact(move |ledger, caller| ledger.list_sessions(caller.session.tenant(), &request.page_token, limit + 1))
        .await?;
    let limit = limit.min(fitting(sessions.clone(), REPLY_BYTES).len() as i64);
    let next_page_token = super::end_page(&mut sessions, limit, |last| last.session_id.clone());
    Ok(ListSessionsResponse { sessions, next_page_token })
}

pub async fn get_reminder(caller: &Caller, _: GetReminderRequest) -> Result<GetReminderResponse> {
    let rows = caller.transact(|ledger, caller| ledger.owned_by(&caller.session, caller.owner())).await?;
    Ok(GetReminderResponse {
        text: notices::compaction_reminder(&abridged(rows.iter().map(|row| row.to_task()), REPLY_BYTES / 2)),
    })
}
