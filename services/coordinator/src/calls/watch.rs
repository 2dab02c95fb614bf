//! Waiting on a task.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use sidework_proto::{Result, time::Millis};
use sidework_serving::topics::Subscription;

use crate::{
    Coordinator,
    caller::{Caller, Presence},
    ledger::task_row::TaskRow,
};

type Updates = Subscription<Option<Result<Arc<TaskRow>>>>;

/// How long past the grace a stop waits before it returns the task as it stands.
const STOP_MARGIN: Duration = Duration::from_secs(5);

pub struct Watch {
    pub row: Arc<TaskRow>,
    updates: Updates,
    _presence: Option<Presence>,
}

impl Watch {
    /// `updates` must be from before `row` was read, so that no change falls between the two.
    pub fn new(caller: &Caller, updates: Updates, row: TaskRow) -> Watch {
        let presence = (row.session != caller.session).then(|| caller.be_present(&row.session)).flatten();
        Watch { row: Arc::new(row), updates, _presence: presence }
    }

    pub async fn open(caller: &Caller, task_id: &str) -> Result<Watch> {
        let updates = caller.coordinator.hub.tasks.subscribe(task_id);
        Ok(Watch::new(caller, updates, caller.task(task_id.into()).await?))
    }

    /// Another, which goes on from here by itself.
    pub fn fork(&mut self, caller: &Caller) -> Result<Watch> {
        let updates = caller.coordinator.hub.tasks.subscribe(self.row.id());
        self.refresh()?;
        Ok(Watch { row: self.row.clone(), updates, _presence: None })
    }

    /// Fails if the task is deleted or its start is refused. Safe to cancel.
    pub async fn changed(&mut self) -> Result<()> {
        self.updates.changed().await;
        self.take_update()
    }

    /// Catches up without waiting.
    pub fn refresh(&mut self) -> Result<()> {
        if self.updates.receiver.has_changed().unwrap_or(false) { self.take_update() } else { Ok(()) }
    }

    fn take_update(&mut self) -> Result<()> {
        if let Some(update) = self.updates.receiver.borrow_and_update().clone() {
            let row = update?;
            if row.facts.version >= self.row.facts.version {
                self.row = row;
            }
        }
        Ok(())
    }

    pub async fn until(&mut self, done: impl Fn(&TaskRow) -> bool) -> Result<()> {
        self.refresh()?;
        while !done(&self.row) {
            self.changed().await?;
        }
        Ok(())
    }

    /// As `until`, but running out of time is no error.
    pub async fn within(&mut self, limit: Duration, done: impl Fn(&TaskRow) -> bool) -> Result<()> {
        tokio::time::timeout(limit, self.until(done)).await.unwrap_or(Ok(()))
    }
}

/// How long a call that stops tasks waits for them.
pub fn stop_patience(grace: Millis) -> Duration {
    (sidework_proto::time::span(grace) + STOP_MARGIN).min(super::LONGEST_CALL)
}

/// Waits for tasks that have been asked to stop.
pub async fn await_gone(coordinator: &Arc<Coordinator>, rows: &[TaskRow], grace: Millis) {
    let gone = |row: &TaskRow| {
        let (mut updates, task_id) = (coordinator.hub.tasks.subscribe(row.id()), row.id().to_owned());
        let stored = coordinator.transact(move |ledger| ledger.peek_task(&task_id));
        async move {
            if stored.await.is_ok_and(|row| row.is_some_and(|row| row.life.is_active())) {
                let active = |update: &Result<Arc<TaskRow>>| update.as_ref().is_ok_and(|row| row.life.is_active());
                let _ = updates.receiver.wait_for(|update| update.as_ref().is_some_and(|update| !active(update))).await;
            }
        }
    };
    let _ = tokio::time::timeout(stop_patience(grace), join_all(rows.iter().map(gone))).await;
}
