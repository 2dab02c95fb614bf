//! Fires what is due. Every timer is a wake time in the store, so none is lost in a restart.

mod alarm;
mod audit;
mod cleanup;

use std::{sync::Arc, time::Duration};

pub use alarm::Alarm;
pub use cleanup::{delete, discard};
use futures::future::join_all;
use sidework_proto::{Result, time::Millis};

use crate::{
    Coordinator,
    ledger::{Ledger, task_row::TaskRow},
    lifecycle::Phase,
};

/// Before trying again what failed, or what another service has not confirmed.
const RETRY: Millis = 10_000;

pub async fn run(coordinator: Arc<Coordinator>) {
    tokio::spawn(audit::expire(coordinator.clone()));
    // A command that ended while the server was down must not be timed out for that.
    let _ =
        tokio::time::timeout(Duration::from_secs(3), coordinator.runners.caught_up.subscribe().wait_for(|done| *done))
            .await
            .is_ok();
    loop {
        coordinator.hub.alarm.ring().await;
        match fire(&coordinator).await {
            Ok(next) => next.into_iter().for_each(|at| coordinator.hub.alarm.set(at)),
            Err(error) => {
                tracing::error!(%error, "cannot fire timers");
                coordinator.hub.alarm.set(sidework_proto::time::now() + 1000);
            }
        }
    }
}

/// Returns the next wake time.
async fn fire(coordinator: &Arc<Coordinator>) -> Result<Option<Millis>> {
    type Handler = fn(&mut Ledger, String) -> Result<Option<TaskRow>>;
    let handlers: [(&str, Handler); 3] = [
        ("tasks", tick_task),
        ("agents", |ledger, id| ledger.release_if_due(&id).map(|()| None)),
        ("sessions", |ledger, id| ledger.tick_session(id).map(|()| None)),
    ];
    for (table, handler) in handlers {
        let due = coordinator.transact(move |ledger| ledger.due(table)).await?;
        // One transaction each, so that one bad row fails alone. They still share a commit.
        let fired = due.iter().cloned().map(|id| coordinator.transact(move |ledger| handler(ledger, id)));
        for (id, outcome) in due.iter().cloned().zip(join_all(fired).await) {
            match outcome {
                Ok(None) => {}
                Ok(Some(row)) => drop(tokio::spawn(cleanup::clean_up(coordinator.clone(), row))),
                Err(error) => {
                    tracing::error!(id, %error, "a timer failed");
                    coordinator.transact(move |ledger| ledger.snooze(table, &id, RETRY)).await?;
                }
            }
        }
    }
    for id in coordinator.transact(|ledger| ledger.due("runners")).await? {
        tick_runner(coordinator, id).await?;
    }
    for id in coordinator.transact(|ledger| ledger.due("preparations")).await? {
        tokio::spawn(discard(coordinator.clone(), id.clone()));
        coordinator.transact(move |ledger| ledger.snooze("preparations", &id, RETRY)).await?;
    }
    coordinator.transact(|ledger| ledger.expire_replies().and_then(|()| ledger.next_wake())).await
}

pub async fn tick_runner(coordinator: &Arc<Coordinator>, id: String) -> Result<()> {
    let doomed = coordinator.transact(move |ledger| ledger.tick_runner(&id, RETRY)).await?;
    join_all(doomed.into_iter().map(|row| coordinator.transact(move |ledger| ledger.give_up(row.id()))))
        .await
        .into_iter()
        .collect()
}

/// Returns the row if something must now be done for it in another service.
fn tick_task(ledger: &mut Ledger, task_id: String) -> Result<Option<TaskRow>> {
    let Some(mut row) = ledger.find_task(&task_id)? else { return Ok(None) };
    let expired = row.expires_at(ledger.settings.tasks.retention.millis()).is_some_and(|at| at <= ledger.now);
    let draining = matches!(row.life.phase, Phase::Draining(_)) && row.facts.worktree.is_some();
    let prunable = draining && ledger.children(&row)?.is_empty();
    if expired {
        return ledger.snooze("tasks", &task_id, RETRY).map(|()| Some(row));
    }
    if draining {
        row.facts.retry_at = ledger.now + RETRY;
    }
    ledger.tick(row).map(|row| prunable.then_some(row))
}
