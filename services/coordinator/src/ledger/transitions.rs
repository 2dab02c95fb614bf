//! Applies a lifecycle event to a stored task, with all that follows for its tree and its owner.

use sidework_proto::{Result, time::Millis, v1::StopRequest};

use super::{
    Ledger,
    task_row::{Claim, TaskRow},
};
use crate::{
    kinds::Executor,
    lifecycle::{Actor, Cause, Event, Mode, Phase, Report, Stop},
    notices, observe,
    replicas::News,
};

impl Ledger<'_, '_> {
    /// Writes nothing if the event changes nothing.
    pub fn apply(&mut self, row: TaskRow, event: Event) -> Result<TaskRow> {
        if row.life.clone().step(event.clone(), self.now) == row.life {
            return Ok(row);
        }
        self.apply_and_save(row, event)
    }

    /// For a row that has other changes to store as well.
    pub fn apply_and_save(&mut self, mut row: TaskRow, event: Event) -> Result<TaskRow> {
        let (before, stop_before) = (row.life.clone(), row.stop_request());
        let now = row.ended_at.take().map_or(self.now, |at| at.min(self.now));
        row.life = row.life.step(event, now);
        if let (None, Some(Stop { cause, .. })) = (&before.stop, &row.life.stop) {
            let asked = matches!(cause.by, Actor::Host | Actor::Agent(_) | Actor::SessionClose | Actor::Shutdown);
            let who = self.who.clone().filter(|_| asked).unwrap_or(cause.by.name().into());
            self.audit_as(&who, &row.session, "stop", row.id(), &cause.reason)?;
        }
        if row.life.stop.is_some() && nobody_will_report(&row) {
            row.life = row.life.step(Event::Reported { report: Report::Stopped, leftovers: false }, self.now);
        }
        let children = if row.life.is_working() { Vec::new() } else { self.children(&row)? };
        if children.is_empty() && row.facts.worktree.is_none() {
            row.life = row.life.step(Event::Drained, now);
        }
        let ends = before.is_running() && !row.life.is_running();
        if ends {
            self.wind_up(&mut row)?;
        }
        if row.life.owes_notification() && !before.owes_notification() {
            self.notify(&mut row)?;
        }
        let stored = self.update_task(&row)?;
        if ends {
            self.announce(move |_| observe::task_ended(&stored));
        }
        if row.executor() == Executor::Runner && row.life.is_active() && row.stop_request() != stop_before {
            self.send_order(&row);
            self.tell_replicas(|| News::Stop(row.id().into()));
        }
        if before.is_active() && !row.life.is_active() && !row.task.parent_task_id.is_empty() {
            self.child_gone(&row.task.parent_task_id)?;
        }
        if children.is_empty() || self.spares_children(&row)? {
            return Ok(row);
        }
        self.stop_children(&row, children)?;
        // The last child to go ends its parent.
        self.task(row.id())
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

    /// Saves a draining task, which ends if it has nothing left to wait for. A tick does nothing else to it.
    pub(super) fn end_if_drained(&mut self, row: TaskRow) -> Result<()> {
        self.apply_and_save(row, Event::Tick { grace: 0 }).map(drop)
    }

    /// A fresh read of each, since stopping one task can change others.
    pub fn stop_each(&mut self, rows: &[TaskRow], cause: &Cause, grace: Millis) -> Result<()> {
        for row in rows {
            let row = self.task(row.id())?;
            self.apply(row, Event::Stop { cause: cause.clone(), grace })?;
        }
        Ok(())
    }

    fn stop_children(&mut self, parent: &TaskRow, children: Vec<TaskRow>) -> Result<()> {
        let (by, grace) = match &parent.life.stop {
            Some(stop) => (Some(&stop.cause.by), stop.force_at.map_or(0, |at| at - self.now)),
            None => (None, self.settings.tasks.kill_grace.millis()),
        };
        let by = by.filter(|by| by.cuts_short()).cloned().unwrap_or(Actor::Parent);
        self.stop_each(
            &children,
            &Cause { by, reason: format!("its parent task {} ended", parent.id()), quiet: false },
            grace,
        )
    }

    pub(super) fn child_gone(&mut self, parent_id: &str) -> Result<()> {
        let Some(mut parent) = self.find_task(parent_id)? else { return Ok(()) };
        match parent.life.phase {
            Phase::Draining(_)
                if self.tx.first("SELECT id FROM tasks WHERE parent = $1 LIMIT 1", &[parent_id.into()])?.is_none() =>
            {
                parent.facts.retry_at = 0;
                self.end_if_drained(parent)
            }
            Phase::Running => self.rouse(parent),
            Phase::Draining(_) | Phase::Ended { .. } => Ok(()),
        }
    }

    /// Tells a worker that waits for news to look again.
    pub(super) fn rouse(&mut self, mut row: TaskRow) -> Result<()> {
        if !row.facts.claim.idle {
            return Ok(());
        }
        row.facts.claim = Claim { idle: false, news: row.facts.claim.news + 1, ..row.facts.claim };
        self.save_task(&row)
    }

    fn wind_up(&mut self, row: &mut TaskRow) -> Result<()> {
        row.facts.rights = None;
        self.erase_launch(row);
        if !self.coordinator.hub.is_attended(row.id()) {
            // A call on another replica may be dead by now, so it must confirm that it has delivered the ending.
            row.life = row.life.clone().step(self.caller_left(), self.now);
        }
        if row.life.caller_is_away() {
            row.facts.tail = row.view.as_ref().map(|view| notices::tail_of(view, notices::TAIL_BYTES));
        }
        if row.task.owner.is_empty() && row.life.ending().is_some_and(|ending| ending.cause.by.cuts_short()) {
            self.note_cut_short(row)?;
        }
        self.turn_ended(row)
    }
}

/// Whether a stopping task has no one left to say that it has stopped. Ending a forced claim is safe,
/// since the worker can then neither write nor call a tool.
fn nobody_will_report(row: &TaskRow) -> bool {
    match row.executor() {
        Executor::Person => true,
        Executor::Service => !row.is_claimed() || row.life.stop.as_ref().is_some_and(|stop| stop.force_at.is_none()),
        Executor::Runner | Executor::Host => false,
    }
}
