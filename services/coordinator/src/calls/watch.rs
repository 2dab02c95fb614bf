//! Waiting on a task, and being the call that will deliver its ending.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use sidework_proto::{Reason, Result, time::Millis};
use sidework_serving::topics::Subscription;

use crate::{
    Coordinator,
    caller::{Caller, Presence},
    ledger::{sessions::SessionKey, task_row::TaskRow},
    notices,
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

/// While an owner's call attends a task, the task's notification is held back, since the reply may make it
/// needless. If the last such call ends without delivering, a foreground task has lost its caller.
pub struct Attendance {
    coordinator: Arc<Coordinator>,
    session: SessionKey,
    task_id: String,
    pub debt: Debt,
    /// Another call may attend it too.
    pub resumed: bool,
}

/// What the store must be told when the call ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Debt {
    /// A foreground task has lost its caller.
    Ending,
    /// Only that other replicas need no longer hold its notification back.
    Leave,
    /// The ending was delivered, or the store never knew of this call.
    Nothing,
}

impl Attendance {
    pub fn begin(coordinator: &Arc<Coordinator>, session: &SessionKey, task_id: &str) -> Attendance {
        coordinator.hub.attend(task_id);
        let (coordinator, session) = (coordinator.clone(), session.clone());
        Attendance { coordinator, session, task_id: task_id.into(), debt: Debt::Ending, resumed: false }
    }

    /// For a task that already exists, whose earlier caller may have been lost.
    pub fn resume(coordinator: &Arc<Coordinator>, row: &TaskRow) -> Attendance {
        let mut attendance = Attendance::begin(coordinator, &row.session, row.id());
        attendance.resumed = true;
        attendance.debt = match (row.life.is_running(), row.life.is_background()) {
            (true, false) => Debt::Ending,
            (true, true) => Debt::Leave,
            (false, _) => Debt::Nothing,
        };
        attendance.tell();
        attendance
    }

    fn tell(&self) {
        let (coordinator, task_id, owed) = (self.coordinator.clone(), self.task_id.clone(), self.debt == Debt::Ending);
        if self.debt == Debt::Nothing || !(owed || coordinator.store.is_shared()) {
            return;
        }
        // An ending that was about to be delivered needs its output for the notification instead.
        let latest = coordinator.hub.tasks.subscribe(&task_id).receiver.borrow().clone();
        let tail = latest.and_then(|row| Some(notices::tail_of(row.ok()?.view.as_ref()?, notices::TAIL_BYTES)));
        let note = move || {
            let (task_id, tail) = (task_id.clone(), tail.clone());
            coordinator.transact(move |ledger| ledger.note_attendance(&task_id, owed, tail))
        };
        let mut noted = note();
        tokio::spawn(async move {
            while noted.await.is_err_and(|error| error.is_transient() || error.reason == Reason::DiskFull) {
                tokio::time::sleep(Duration::from_millis(500)).await;
                noted = note();
            }
        });
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        if self.coordinator.hub.leave(&self.task_id) {
            self.coordinator.hub.inboxes.publish(self.session.as_str(), || ());
            self.tell();
        }
    }
}
