//! Which replicas have a call open that will deliver a task's ending.

use sidework_proto::{Result, v1::Output};

use super::{Ledger, task_row::TaskRow};
use crate::lifecycle::Event;

impl Ledger<'_, '_> {
    pub fn is_attended(&mut self, row: &TaskRow) -> Result<bool> {
        let mut attended = self.coordinator.hub.is_attended(row.id());
        for replica in row.facts.attendants.iter().filter(|replica| **replica != self.coordinator.replica.id) {
            attended = attended || self.is_alive(replica)?;
        }
        Ok(attended)
    }

    /// Says whether the row's list had to change. Only other replicas read it, so without any it stays empty.
    pub(super) fn list_attendant(&self, row: &mut TaskRow) -> bool {
        let (own, here) = (&self.coordinator.replica.id, self.coordinator.hub.is_attended(row.id()));
        if !self.coordinator.store.is_shared() || here == row.facts.attendants.contains(own) {
            return false;
        }
        row.facts.attendants.retain(|replica| replica != own);
        row.facts.attendants.extend(here.then(|| own.clone()));
        true
    }

    /// Brings a task in line with the calls that attend it now, so the order of these transactions does not matter.
    /// `owed`: its ending has not been delivered. `tail` is for the notification that it may then need.
    pub fn note_attendance(&mut self, task_id: &str, owed: bool, tail: Option<Output>) -> Result<()> {
        self.find_task(task_id)?.map_or(Ok(()), |row| self.match_attendance(row, owed, tail))
    }

    /// The same, for when no call can say what was delivered.
    pub fn review_attendance(&mut self, task_id: &str) -> Result<()> {
        let Some(row) = self.find_task(task_id)? else { return Ok(()) };
        let owed = row.life.is_running();
        self.match_attendance(row, owed, None)
    }

    fn match_attendance(&mut self, mut row: TaskRow, owed: bool, tail: Option<Output>) -> Result<()> {
        if self.list_attendant(&mut row) {
            self.save_task(&row)?;
            if !row.life.is_running() {
                self.inbox_changed(&row.session);
            }
        }
        row.facts.tail = row.facts.tail.take().or(tail);
        let event = match self.is_attended(&row)? {
            // Only handing it over clears the debt of a task that has ended.
            true if row.life.is_running() => Event::CallerBack,
            false if owed && !row.facts.handed_over => self.caller_left(),
            _ => return Ok(()),
        };
        self.apply(row, event).map(drop)
    }

    pub(super) fn caller_left(&self) -> Event {
        Event::CallerLeft { patience: self.settings.tasks.lost_caller_grace.millis() }
    }
}
