//! Offering the host its notifications, until it acknowledges them.

use std::{collections::BTreeSet, sync::Arc};

use futures::Stream;
use sidework_proto::{Reason, Result, fail, v1::*};

use super::REPLY_BYTES;
use crate::{
    caller::Caller,
    checks,
    ledger::{Ledger, inbox::PAGE},
};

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
