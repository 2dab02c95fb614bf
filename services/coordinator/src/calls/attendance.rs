//! Being the call that will deliver a task's ending.

use std::{sync::Arc, time::Duration};

use sidework_proto::Reason;

use crate::{
    Coordinator,
    ledger::{sessions::SessionKey, task_row::TaskRow},
    notices,
};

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
