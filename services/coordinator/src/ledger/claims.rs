//! Workers' claims. Each has an epoch, and a write with any other is refused, so a stale worker can do no harm.

use sidework_proto::{Reason, Result, time::Millis, v1::StopRequest};
use sidework_store::args;

use super::{
    Ledger,
    sessions::{SessionKey, SessionRow},
    task_row::{Claim, TaskRow},
};
use crate::{
    kinds::Executor,
    lifecycle::{Event, Report},
};

/// The subagent service's. A restart of that service gets its claims back at once, without waiting for this.
const SERVICE_LEASE: Millis = 60_000;

pub fn lost(task_id: &str) -> sidework_proto::Error {
    Reason::ClaimLost.error(format_args!("this claim on {task_id} is over; stop working on it"))
}

impl Ledger<'_, '_> {
    pub fn claimed(&mut self, task_id: &str, epoch: i64) -> Result<TaskRow> {
        let row = self.find_task(task_id)?.filter(|row| row.is_claimed() && row.facts.claim.epoch == epoch);
        row.ok_or_else(|| lost(task_id))
    }

    /// Gives `worker` tasks that `holder` has: itself, or nobody for those on offer.
    pub fn claim(&mut self, holder: &str, worker: &str, boot: &str) -> Result<Vec<TaskRow>> {
        let mut rows = self.tasks_where("worker = $1 ORDER BY seq", args![holder])?;
        for row in &mut rows {
            let old = &row.facts.claim;
            if old.worker_boot != boot || holder.is_empty() {
                let (worker, worker_boot) = (worker.into(), boot.into());
                row.facts.claim =
                    Claim { epoch: old.epoch + 1, worker, worker_boot, lease: SERVICE_LEASE, ..old.clone() };
            }
            self.renew(row);
            self.save_task(row)?;
        }
        Ok(rows)
    }

    /// The caller saves the row. A worker that ignores a forced stop cannot hold on for ever.
    pub fn renew(&self, row: &mut TaskRow) {
        if row.stop_request() != StopRequest::Forced {
            row.facts.claim.lapses_at = self.now + row.facts.claim.lease;
        }
    }

    /// Fires whatever is due for one task.
    pub fn tick(&mut self, mut row: TaskRow) -> Result<TaskRow> {
        let mut event = Event::Tick { grace: self.settings.tasks.kill_grace.millis() };
        if row.is_claimed() && row.facts.claim.lapses_at <= self.now {
            row.facts.claim.worker.clear();
            if row.executor() == Executor::Host {
                let silence = humantime::format_duration(sidework_proto::time::span(row.facts.claim.lease));
                let reason = match row.stop_request() {
                    StopRequest::Forced => {
                        "its worker never confirmed the stop, so the work may still be running".into()
                    }
                    _ => format!(
                        "its worker was silent for its whole lease of {silence}, so the work may still be running"
                    ),
                };
                event = Event::Reported { report: Report::Gone(reason), leftovers: false };
            }
        }
        self.apply_and_save(row, event)
    }

    /// After a restart. No call has survived it, and no worker could renew while it lasted.
    pub fn recover(&mut self) -> Result<()> {
        for timed in self.tx.query("SELECT id, body FROM sessions WHERE wake_at IS NOT NULL", &[])? {
            let open = super::decode::<SessionRow>(timed.bytes(1)?).is_ok_and(|row| row.is_open());
            self.coordinator.hub.track_activity(SessionKey::stored(timed.text(0)?), open);
        }
        for mut row in self.all_active()? {
            if row.is_claimed() {
                row.facts.claim.lapses_at = self.now + row.facts.claim.lease;
                self.save_task(&row)?;
            }
            if row.life.is_running() {
                let row = self.apply(row, Event::CallerBack)?;
                self.apply(row, Event::CallerLeft { patience: self.settings.tasks.lost_caller_grace.millis() })?;
            }
        }
        Ok(())
    }
}
