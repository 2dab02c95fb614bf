//! Which replicas have a call open that will deliver a task's ending, and which replicas are alive.

use sidework_proto::{Result, time::Millis, v1::Output};
use sidework_store::args;

use super::{Ledger, task_row::TaskRow};
use crate::lifecycle::Event;

impl Ledger<'_, '_> {
    pub fn is_attended(&mut self, row: &TaskRow) -> Result<bool> {
        let mut attended = self.coordinator.hub.is_attended(row.id());
        for replica in row.facts.attendants.iter().filter(|replica| **replica != self.coordinator.replica.id) {
            attended = attended || self.tx.first("SELECT id FROM replicas WHERE id = $1", args![replica])?.is_some();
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
        let Some(mut row) = self.find_task(task_id)? else { return Ok(()) };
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

    pub fn note_attendance_if_running(&mut self, task_id: &str) -> Result<()> {
        let running = self.find_task(task_id)?.is_some_and(|row| row.life.is_running());
        self.note_attendance(task_id, running, None)
    }

    pub(super) fn caller_left(&self) -> Event {
        Event::CallerLeft { patience: self.settings.tasks.lost_caller_grace.millis() }
    }

    /// Notes that this replica is alive, and removes those not seen since `dead_before` and its own predecessors.
    /// Says whether there were any, or whether it had been taken for dead itself.
    pub fn beat(&mut self, dead_before: Millis) -> Result<bool> {
        let replica = &self.coordinator.replica;
        self.tx.lock("replicas")?;
        let dead = "DELETE FROM replicas WHERE id <> $1 AND (home = $2 OR seen_at < $3)";
        let dead = self.tx.execute(dead, args![&replica.id, &replica.home, dead_before])? > 0;
        let unlisted =
            self.tx.execute("UPDATE replicas SET seen_at = $2 WHERE id = $1", args![&replica.id, self.now])? == 0;
        if unlisted {
            self.tx.execute(
                "INSERT INTO replicas (id, home, seen_at) VALUES ($1, $2, $3)",
                args![&replica.id, &replica.home, self.now],
            )?;
        }
        Ok(dead || unlisted)
    }
}
