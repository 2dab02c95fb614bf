//! `SessionService` and `Shutdown`.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use futures::Stream;
use sidework_proto::{Reason, Result, fail, runner::SurveyRequest, v1::*};

use super::{REPLY_BYTES, fitting, watch::await_gone};
use crate::{
    Coordinator,
    caller::Caller,
    checks,
    ledger::{Ledger, inbox::PAGE},
    lifecycle::{Actor, Cause},
    notices,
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
        let active = ledger.active_for(&caller.session, "")?;
        let running = fitting(active.iter().take(100).map(|row| caller.coordinator.present(row)), REPLY_BYTES);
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
    let next_page_token = super::end_page(&mut sessions, limit, |last| last.session_id.clone());
    Ok(ListSessionsResponse { sessions, next_page_token })
}

pub async fn get_reminder(caller: &Caller, _: GetReminderRequest) -> Result<GetReminderResponse> {
    let rows = caller.transact(|ledger, caller| ledger.owned_by(&caller.session, caller.owner())).await?;
    Ok(GetReminderResponse {
        text: notices::compaction_reminder(&fitting(rows.iter().map(|row| row.to_task()), REPLY_BYTES / 2)),
    })
}

/// One read of the host's inbox.
#[derive(Default)]
struct Page {
    notifications: Vec<Notification>,
    /// The positions of those that a waiting call may yet deliver itself.
    held: Vec<i64>,
    /// `None` at the end of the inbox.
    last: Option<i64>,
}

fn read_page(
    ledger: &mut Ledger,
    caller: &Caller,
    after: i64,
    limit: i64,
    wanted: impl Fn(i64) -> bool,
) -> Result<Page> {
    let (mut page, mut bytes) = (Page::default(), 0);
    // An entry must not be read before its handing over and judged after it.
    ledger.find_session(&caller.session)?;
    for entry in ledger.read_inbox(&caller.session, "", after, limit)? {
        if bytes > REPLY_BYTES {
            break;
        }
        page.last = Some(entry.position);
        if !wanted(entry.position) {
            continue;
        }
        let row = match ledger.peek_task(&entry.task_id) {
            Err(error) if error.reason == Reason::RecordUnreadable => None,
            row => row?,
        };
        if row.as_ref().map(|row| ledger.is_attended(row)).transpose()? == Some(true) {
            page.held.push(entry.position);
        } else {
            let task = row.map(|row| row.to_task());
            let notification = Notification { id: entry.id, task, text: entry.text };
            bytes += prost::Message::encoded_len(&notification);
            page.notifications.push(notification);
        }
    }
    Ok(page)
}

pub async fn list_notifications(
    caller: &Caller,
    request: ListNotificationsRequest,
) -> Result<ListNotificationsResponse> {
    let limit =
        Some(checks::count("limit", request.limit)? as i64).filter(|limit| (1..PAGE).contains(limit)).unwrap_or(PAGE);
    let listed = caller.transact(move |ledger, caller| {
        let mut page = Page { last: Some(0), ..Page::default() };
        while let Some(after) = page.last.filter(|_| page.notifications.is_empty()) {
            page = read_page(ledger, caller, after, limit, |_| true)?;
        }
        let more = page
            .last
            .map(|last| ledger.read_inbox(&caller.session, "", last, 1))
            .transpose()?
            .is_some_and(|rest| !rest.is_empty());
        Ok(ListNotificationsResponse { notifications: page.notifications, more })
    });
    listed.await
}

pub fn watch_notifications(
    caller: Caller,
    _: WatchNotificationsRequest,
) -> impl Stream<Item = Result<WatchNotificationsResponse>> {
    async_stream::try_stream! {
        let mut changes = caller.coordinator.hub.inboxes.subscribe(caller.session.as_str());
        let (mut offered_through, mut held) = (0, BTreeSet::new());
        loop {
            let earlier = Arc::new(std::mem::take(&mut held));
            let mut next = Some(earlier.first().map_or(offered_through, |first| first - 1));
            while let Some(after) = next {
                let earlier = earlier.clone();
                let wanted = move |position| position > offered_through || earlier.contains(&position);
                let page = caller.transact(move |ledger, caller| read_page(ledger, caller, after, PAGE, wanted)).await?;
                held.extend(page.held);
                (next, offered_through) = (page.last, offered_through.max(page.last.unwrap_or(0)));
                if !page.notifications.is_empty() {
                    yield WatchNotificationsResponse { notifications: page.notifications };
                }
            }
            changes.changed().await;
        }
    }
}

pub async fn ack_notifications(caller: &Caller, request: AckNotificationsRequest) -> Result<AckNotificationsResponse> {
    if request.ids.len() > 10_000 {
        fail!(TooLarge, "ids has more than 10000 items; acknowledge them in several calls");
    }
    request.ids.iter().try_for_each(|id| checks::label("an item of ids", id))?;
    caller
        .transact(move |ledger, caller| request.ids.iter().try_for_each(|id| ledger.acknowledge(&caller.session, id)))
        .await?;
    Ok(AckNotificationsResponse {})
}

pub async fn shutdown(caller: &Caller, request: ShutdownRequest) -> Result<ShutdownResponse> {
    let coordinator = caller.coordinator.clone();
    super::see_through(async move { shut_down(&coordinator, request.keep_tasks).await })
        .await
        .map(|()| ShutdownResponse {})
}

pub async fn shut_down(coordinator: &Arc<Coordinator>, keep_tasks: bool) -> Result<()> {
    coordinator.hub.begin_shutdown();
    let grace = coordinator.settings.tasks.kill_grace.millis();
    let stopped = async {
        let active =
            coordinator.transact(move |ledger| if keep_tasks { Ok(Vec::new()) } else { ledger.all_active() }).await?;
        let sessions: HashSet<_> = active.into_iter().map(|row| row.session).collect();
        let stop = |session| {
            let cause = Cause { by: Actor::Shutdown, reason: "the server was shut down".into(), quiet: false };
            coordinator.transact(move |ledger| ledger.cut_short(&session, cause, grace))
        };
        futures::future::try_join_all(sessions.into_iter().map(stop)).await.map(|stopped| stopped.concat())
    };
    let stopped = stopped.await;
    await_gone(coordinator, stopped.as_deref().unwrap_or_default(), grace).await;
    coordinator.finished.notify_one();
    stopped.map(drop)
}
