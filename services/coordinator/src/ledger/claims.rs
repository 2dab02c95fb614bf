//! Workers' claims. Each has an epoch, and a write with any other is refused, so a stale worker can do no harm.

use sidework_proto::{Reason, Result, v1::StopRequest};
use sidework_store::args;

use super::{
    Ledger,
    task_row::{Claim, TaskRow},
};
use crate::lifecycle::Phase;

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
}
