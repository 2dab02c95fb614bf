//! What the runner is told about a command, and what its reports mean for the task.

use sidework_proto::{
    Error, Result,
    keeper::{Record, exit, record::Ending},
    runner::SuperviseRequest,
    time,
    v1::{Output, StopRequest},
};
use sidework_store::args;

use super::{Ledger, task_row::TaskRow};
use crate::lifecycle::{Event, Report};

impl TaskRow {
    pub fn order(&self) -> SuperviseRequest {
        let (launch, boot_id) = (self.facts.launch.clone(), self.facts.boot_id.clone());
        SuperviseRequest {
            task_id: self.id().into(),
            launch,
            stop: self.stop_request().into(),
            boot_id,
            trace_id: self.task.trace_id.clone(),
        }
    }
}

/// For a command that must not be running, whatever its task says.
pub(super) fn kill_order(task_id: String) -> SuperviseRequest {
    SuperviseRequest { task_id, stop: StopRequest::Forced.into(), ..Default::default() }
}

impl Ledger<'_, '_> {
    /// Keeps a `kill_order` standing until the runner reports the command gone. False if one already stands.
    pub(super) fn condemn(&mut self, runner: &str, task_id: &str) -> Result<bool> {
        let sql = "INSERT INTO condemned (runner, task) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        Ok(self.tx.execute(sql, args![runner, task_id])? > 0)
    }

    pub(super) fn send_order(&mut self, row: &TaskRow) {
        let (coordinator, runner, order) = (self.coordinator.clone(), row.runner.clone(), row.order());
        self.tx.after_commit(move || coordinator.runners.order(&runner, order));
    }

    pub fn repeat_order(&mut self, task_id: &str) -> Result<()> {
        self.peek_task(task_id)?.iter().filter(|row| row.life.is_active()).for_each(|row| self.send_order(row));
        Ok(())
    }

    pub(super) fn erase_launch(&mut self, row: &mut TaskRow) {
        if row.facts.launch.take().and_then(|launch| launch.spec).is_some_and(|spec| !spec.env.is_empty()) {
            self.tx.scrub();
        }
    }

    /// Says whether the task is no longer stored, so that the runner's files for it can go.
    pub fn hear_runner(&mut self, runner: &str, record: Record, view: Option<Output>) -> Result<bool> {
        let found = self.find_task(&record.task_id)?.filter(|row| row.runner == runner);
        if record.finished && found.as_ref().is_none_or(|row| !row.life.is_active()) {
            self.tx.execute("DELETE FROM condemned WHERE runner = $1 AND task = $2", args![runner, &record.task_id])?;
        }
        let Some(mut row) = found else {
            // It may report many times before it is gone, and one order is enough.
            if !record.finished && self.condemn(runner, &record.task_id)? {
                self.coordinator.runners.order(runner, kill_order(record.task_id));
            }
            return Ok(record.finished);
        };
        let (active, had_launch) = (row.life.is_active(), row.facts.launch.is_some());
        self.erase_launch(&mut row);
        let Some(details) = row.task.process_mut().filter(|_| active) else { return Ok(false) };
        details.pid = record.shell.map_or(details.pid, |shell| shell.pid);
        details.leftover_processes = record.leftovers as i32;
        let report = match record.ending {
            None if had_launch => return self.save_task(&row).map(|()| false),
            None => return Ok(false),
            Some(Ending::Refusal(refusal)) if row.facts.acknowledged => {
                Report::Failed(Error::from(refusal).to_string())
            }
            Some(Ending::Refusal(refusal)) => return self.refuse(row, refusal.into()).map(|()| true),
            Some(Ending::Cancelled(_)) => Report::Stopped,
            Some(Ending::Lost(reason)) => Report::Gone(reason),
            Some(Ending::Exit(exit)) => {
                details.cpu_time = Some(time::to_wire(std::time::Duration::from_micros(record.cpu_micros)));
                details.peak_memory_bytes = record.peak_memory_bytes as i64;
                row.ended_at = Some(exit.at.max(row.seq / 1000));
                match exit.status {
                    Some(exit::Status::Code(code)) => details.exit_code = Some(code),
                    Some(exit::Status::Signal(signal)) => details.signal = signal,
                    None => {}
                }
                match exit.status {
                    // An exit from before the stop, heard late, keeps its true status.
                    _ if row.life.stop.as_ref().is_some_and(|stop| exit.asked_to_stop || stop.at <= exit.at) => {
                        Report::Stopped
                    }
                    Some(exit::Status::Code(0)) => Report::Succeeded,
                    _ => Report::Failed(exit.limit),
                }
            }
        };
        row.view = view;
        self.apply_and_save(row, Event::Reported { report, leftovers: !record.finished }).map(|_| false)
    }

    pub fn acknowledge_start(&mut self, task_id: &str) -> Result<()> {
        let mut row = self.task(task_id)?;
        row.facts.acknowledged = true;
        self.save_task(&row)
    }

    /// The runner started nothing, so the task is taken back and its caller gets the error.
    fn refuse(&mut self, row: TaskRow, refusal: Error) -> Result<()> {
        self.delete_task(&row, refusal)?;
        self.child_gone(&row.task.parent_task_id)
    }
}
