//! The checks that every start passes, in the transaction that stores it: a refused start leaves no trace.

use sidework_proto::{
    Result, fail,
    time::{self, Millis},
    v1::{Task, task::Details},
};
use sidework_store::args;

use super::{
    Ledger,
    replies::Key,
    sessions::SessionRow,
    stamp,
    task_row::{Facts, TaskRow},
};
use crate::{
    caller::Caller,
    lifecycle::{Life, Mode, Phase, Why},
};

/// A task that is about to be stored.
pub struct Draft {
    pub id: String,
    pub kind: String,
    pub description: String,
    pub details: Details,
    pub facts: Facts,
    pub timing: Timing,
}

/// Spans from the start; `None` means never.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub background: bool,
    pub timeout: Option<Millis>,
    pub detach_after: Option<Millis>,
}

impl Ledger<'_, '_> {
    /// The task that this request has already started.
    pub fn earlier_start(&mut self, caller: &Caller, key: Option<&Key>) -> Result<Option<TaskRow>> {
        let Some(key) = key else { return Ok(None) };
        let row = self.tasks_where("session = $1 AND request = $2", args![caller.session.as_str(), &key.name])?.pop();
        row.map(|row| key.check(&row.facts.digest).map(|()| row)).transpose()
    }

    /// Stores the task that `draft` makes, unless this request has already started one.
    pub fn admit(
        &mut self,
        caller: &Caller,
        key: Option<&Key>,
        draft: impl FnOnce(&mut Self, &SessionRow) -> Result<Draft>,
    ) -> Result<TaskRow> {
        let session = self.find_session(&caller.session)?;
        if let Some(row) = self.earlier_start(caller, key)? {
            return Ok(row);
        }
        if self.coordinator.hub.is_shutting_down() {
            fail!(Unavailable, "the server is shutting down; try again once it is back");
        }
        let parent_task_id = self.enlist_with_parent(caller)?;
        let session = match session {
            // Work that was kept alive goes on in a closed session without reopening it.
            Some(session) if session.is_open() || caller.acting.is_some() => session,
            session => self.open_session(&caller.session, session, |_| {})?,
        };
        let Draft { mut id, kind, description, details, mut facts, timing } = draft(self, &session)?;
        let limit = self.settings.tasks.max_running.0;
        let running = "SELECT count(*) FROM tasks WHERE session = $1 AND shelf = 0 AND slot = 1";
        if timing.background && self.tx.int(running, args![caller.session.as_str()])? >= limit {
            fail!(
                TaskLimit,
                "the session already has {limit} background tasks running (tasks.max_running); wait for one, or stop one"
            );
        }
        self.check_task_quotas(caller.session.tenant(), &kind)?;
        while self.tx.first("SELECT id FROM tasks WHERE id = $1", args![&id])?.is_some() {
            if kind == crate::kinds::WORKFLOW {
                // Its script is already stored under this id, and the retry draws another.
                fail!(Unavailable, "the run's id is taken; try again");
            }
            id = sidework_proto::id::draw(&id[..id.len() - 9]);
        }

        let after = |span: Option<Millis>| span.map(|span| self.now + span);
        let mode = match timing.background {
            true => Mode::Background(Why::Requested),
            false => Mode::Foreground { detach_at: after(timing.detach_after), caller_due: None },
        };
        let life = Life { phase: Phase::Running, mode, deadline: after(timing.timeout), stop: None };
        let trace = caller.trace();
        facts.parent_span = trace.parent_span;
        let task = Task {
            task_id: id,
            trace_id: trace.trace_id,
            session_id: caller.session.id().into(),
            owner: caller.owner().into(),
            parent_task_id,
            kind,
            description,
            started_at: Some(time::timestamp(self.now)),
            details: Some(details),
            ..Task::default()
        };
        facts.digest = key.map(|key| key.digest.clone()).unwrap_or_default();
        let runner = task.process().map(|process| process.runner_id.clone()).unwrap_or_default();
        let mut row = TaskRow {
            session: caller.session.clone(),
            seq: stamp(),
            runner,
            life,
            task,
            facts,
            view: None,
            ended_at: None,
        };
        if !timing.background {
            self.list_attendant(&mut row);
        }
        self.audit(
            &row.session,
            "start",
            row.id(),
            row.task.process().map_or(&row.task.description, |process| &process.command),
        )?;
        self.insert_task(&row, key.map(|key| key.name.as_str()))?;
        Ok(row)
    }

    /// The id of the caller's own task, which must still be at work.
    fn enlist_with_parent(&mut self, caller: &Caller) -> Result<String> {
        let Some(mut parent) = self.acting_task(caller)? else { return Ok(String::new()) };
        if !std::mem::replace(&mut parent.facts.has_children, true) {
            self.save_task(&parent)?;
        }
        Ok(parent.task.task_id)
    }

    /// For a worker: the task that it acts for, as it stands in this transaction.
    pub fn acting_task(&mut self, caller: &Caller) -> Result<Option<TaskRow>> {
        let Some(acting) = &caller.acting else { return Ok(None) };
        let row = self.claimed(acting.id(), acting.facts.claim.epoch)?;
        if !row.life.is_working() {
            fail!(ParentStopping, "{} is being stopped, so nothing more can be done under it", row.id());
        }
        Ok(Some(row))
    }
}
