//! Workers' claims. Each has an epoch, and a write with any other is refused, so a stale worker can do no harm.

use sidework_proto::{Reason, Result, v1::StopRequest};
use sidework_store::args;

use super::{
    Ledger,
    task_row::{Claim, TaskRow},
};
use crate::{
    kinds::Executor,
    lifecycle::{Event, Mode, Phase, Report},
};

pub fn lost(task_id: &str) -> sidework_proto::Error {
    Reason::ClaimLost.error(format_args!("this claim on {task_id} is over; stop working on it"))
}

impl TaskRow {
    pub fn is_held_at(&self, epoch: i64) -> bool {
        self.is_claimed() && self.facts.claim.epoch == epoch
    }
}

pub fn held(row: Option<TaskRow>, task_id: &str, epoch: i64) -> Result<TaskRow> {
    row.filter(|row| row.is_held_at(epoch)).ok_or_else(|| lost(task_id))
}

impl Ledger<'_, '_> {
    pub fn claimed(&mut self, task_id: &str, epoch: i64) -> Result<TaskRow> {
        held(self.find_task(task_id)?, task_id, epoch)
    }

    /// The ids of a worker's tasks, or with no worker of those on offer.
    pub fn held_by(&mut self, holder: &str) -> Result<Vec<String>> {
        Ok(self
            .tasks_where("worker = $1 ORDER BY seq", args![holder])?
            .into_iter()
            .map(|row| row.task.task_id)
            .collect())
    }

    /// Gives `worker` a task that `holder` still has. A restarted worker gets its own back without waiting for their leases.
    pub fn claim(&mut self, task_id: &str, holder: &str, worker: &str, boot: &str) -> Result<Option<TaskRow>> {
        let open = |row: &TaskRow| row.life.phase == Phase::Running && row.facts.claim.worker == holder;
        let Some(mut row) = self.find_task(task_id)?.filter(open) else { return Ok(None) };
        let old = &row.facts.claim;
        if old.worker_boot != boot || holder.is_empty() {
            let (worker, worker_boot, lease) = (worker.into(), boot.into(), self.settings.cluster.lease.millis());
            row.facts.claim = Claim { epoch: old.epoch + 1, worker, worker_boot, lease, ..old.clone() };
        }
        self.renew(&mut row);
        self.save_task(&row).map(|()| Some(row))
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
        // No worker could renew, and no caller return, while the server or its store was away.
        let steady_since = self.coordinator.hub.steady_since(self.now);
        row.facts.claim.lapses_at = row.facts.claim.lapses_at.max(steady_since + row.facts.claim.lease);
        if let Mode::Foreground { caller_due: Some(due), .. } = &mut row.life.mode {
            *due = (*due).max(steady_since + self.settings.tasks.lost_caller_grace.millis());
        }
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
}
