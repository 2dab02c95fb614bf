//! `SessionService` and `Shutdown`.

use std::{collections::BTreeSet, sync::Arc};

use futures::Stream;
use sidework_proto::{Result, runner::SurveyRequest, v1::*};

use super::{REPLY_BYTES, fitting, watch::await_gone};
use crate::{
    Coordinator,
    caller::Caller,
    checks,
    ledger::Ledger,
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
        sidework_proto::fail!(InvalidArgument, "permission_mode {} is unknown", request.permission_mode);
    }
    if !request.workspace.is_empty() {
        let survey = SurveyRequest { folder: request.workspace, ..Default::default() };
        request.workspace =
            ask_runner!(caller.coordinator, workspace.survey(survey), PATIENCE)?.workspace.unwrap_or_default().cwd;
    }
    let opened = caller.transact(move |ledger, caller| {
        let found = ledger.find_session(&caller.session)?;
        let row = ledger.open_session(&caller.session, found, |row| {
            update(&mut row.session.workspace, request.workspace);
            update(&mut row.session.model, request.model);
            update(&mut row.session.permission_mode, request.permission_mode);
            update(&mut row.env, request.env);
            update(&mut row.base_env, request.base_env);
            update(&mut row.keep_alive, request.keep_alive_on_exit);
            row.idle_timeout = idle_timeout.unwrap_or(row.idle_timeout);
        })?;
        let (reminder_id, rows) = ledger.restore_reminder(&caller.session)?;
        Ok(OpenSessionResponse {
            session: Some(ledger.describe_session(&row)),
            reminder: notices::restore_reminder(&rows),
            reminder_id,
        })
    });
    opened.await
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
    let more = sessions.len() as i64 > limit;
    sessions.truncate(limit as usize);
    let next_page_token = sessions.last().filter(|_| more).map(|last| last.session_id.clone()).unwrap_or_default();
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

fn read_page(ledger: &mut Ledger, caller: &Caller, after: i64, wanted: impl Fn(i64) -> bool) -> Result<Page> {
    let (mut page, mut bytes) = (Page::default(), 0);
    for entry in ledger.read_inbox(&caller.session, "", after)? {
        if bytes > REPLY_BYTES {
            break;
        }
        page.last = Some(entry.position);
        if wanted(entry.position) && caller.coordinator.hub.is_attended(&entry.task_id) {
            page.held.push(entry.position);
        } else if wanted(entry.position) {
            let task = ledger.find_task(&entry.task_id).ok().flatten().map(|row| row.to_task());
            let notification = Notification { id: entry.id, task, text: entry.text };
            bytes += prost::Message::encoded_len(&notification);
            page.notifications.push(notification);
        }
    }
    Ok(page)
}

pub async fn list_notifications(caller: &Caller, _: ListNotificationsRequest) -> Result<ListNotificationsResponse> {
    let listed = caller.transact(|ledger, caller| {
        let mut page = Page { last: Some(0), ..Page::default() };
        while let Some(after) = page.last.filter(|_| page.notifications.is_empty()) {
            page = read_page(ledger, caller, after, |_| true)?;
        }
        let more = page
            .last
            .map(|last| ledger.read_inbox(&caller.session, "", last))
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
                let page = caller.transact(move |ledger, caller| read_page(ledger, caller, after, wanted)).await?;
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
        sidework_proto::fail!(TooLarge, "ids has more than 10000 items; acknowledge them in several calls");
    }
    request.ids.iter().try_for_each(|id| checks::label("an item of ids", id))?;
    caller
        .transact(move |ledger, caller| request.ids.iter().try_for_each(|id| ledger.acknowledge(&caller.session, id)))
        .await?;
    Ok(AckNotificationsResponse {})
}

pub async fn shutdown(caller: &Caller, request: ShutdownRequest) -> Result<ShutdownResponse> {
    let coordinator = caller.coordinator.clone();
    // A shutdown that has begun must finish, even if its caller does not wait.
    let done = tokio::spawn(async move { shut_down(&coordinator, request.keep_tasks).await }).await;
    done.map_err(|error| sidework_proto::Reason::Internal.error(error))?.map(|()| ShutdownResponse {})
}

pub async fn shut_down(coordinator: &Arc<Coordinator>, keep_tasks: bool) -> Result<()> {
    coordinator.hub.begin_shutdown();
    let grace = coordinator.settings.tasks.kill_grace.millis();
    let stopped = coordinator.transact(move |ledger| {
        let tasks = if keep_tasks { Vec::new() } else { ledger.all_active()? };
        ledger.cut_short(
            tasks,
            Cause { by: Actor::Shutdown, reason: "the server was shut down".into(), quiet: false },
            grace,
        )
    });
    let stopped = stopped.await;
    await_gone(coordinator, stopped.as_deref().unwrap_or_default(), grace).await;
    coordinator.finished.notify_one();
    stopped.map(drop)
}
