//! Reading and writing the `tasks` table.

use std::sync::Arc;

use prost::Message;
use sidework_proto::{Error, Reason, Result, v1::Task};
use sidework_store::{Param, Row, args};

use super::{
    Ledger, decode,
    sessions::SessionKey,
    stamp_after,
    task_row::{Shelf, TaskRow, not_found},
};
use crate::{
    kinds::Executor,
    lifecycle::{Mode, Phase, Why},
    observe,
    replicas::News,
};

const SELECT: &str = "SELECT id, session, seq, life, task, facts, coalesce(runner, '') FROM tasks";

/// One page of a listing, newest first.
pub struct Listing {
    pub session: SessionKey,
    pub all_sessions: bool,
    pub shelves: Vec<Shelf>,
    /// Each of these three filters is off when empty.
    pub owner: String,
    pub kind: String,
    pub exclude_kind: String,
    pub before: i64,
    pub limit: i64,
}

impl Listing {
    pub fn active(session: &SessionKey, owner: &str) -> Listing {
        Listing {
            session: session.clone(),
            all_sessions: false,
            shelves: vec![Shelf::Active],
            owner: owner.into(),
            kind: String::new(),
            exclude_kind: String::new(),
            before: i64::MAX,
            limit: i64::MAX,
        }
    }
}

fn parse(row: &Row) -> Result<TaskRow> {
    let life = serde_json::from_slice(row.bytes(3)?)
        .map_err(|error| Reason::RecordUnreadable.error(format_args!("the task's record is damaged: {error}")))?;
    let (task, facts): (Task, _) = (decode(row.bytes(4)?)?, decode(row.bytes(5)?)?);
    let runner = Some(row.text(6)?).filter(|runner| !runner.is_empty());
    Ok(TaskRow {
        session: SessionKey::stored(row.text(1)?),
        seq: row.int(2)?,
        runner: runner.or_else(|| Some(task.process()?.runner_id.clone())).unwrap_or_default(),
        life,
        task,
        facts,
        view: None,
        ended_at: None,
    })
}

impl Ledger<'_, '_> {
    pub fn peek_task(&mut self, id: &str) -> Result<Option<TaskRow>> {
        self.tx.first(&format!("{SELECT} WHERE id = $1"), args![id])?.as_ref().map(parse).transpose()
    }

    /// Locks the session of a row that was only peeked at, and gives the row as it then stands.
    pub fn lock_task(&mut self, row: TaskRow) -> Result<Option<TaskRow>> {
        if self.lock_session(&row.session)? { self.peek_task(row.id()) } else { Ok(Some(row)) }
    }

    pub fn find_task(&mut self, id: &str) -> Result<Option<TaskRow>> {
        if id.is_empty() {
            return Ok(None);
        }
        self.peek_task(id)?.map_or(Ok(None), |row| self.lock_task(row))
    }

    pub fn task(&mut self, id: &str) -> Result<TaskRow> {
        self.find_task(id)?.ok_or_else(|| not_found(id))
    }

    /// A damaged row is set aside, so that it hides no others and holds no slot.
    pub(super) fn tasks_where(&mut self, condition: &str, params: &[Param]) -> Result<Vec<TaskRow>> {
        let mut rows = Vec::new();
        for stored in self.tx.query(&format!("{SELECT} WHERE {condition}"), params)? {
            match parse(&stored) {
                Ok(row) => rows.push(row),
                Err(error) => {
                    let id = stored.text(0)?;
                    tracing::error!(task_id = id, %error, "setting a task aside");
                    let sql = "UPDATE tasks SET shelf = $1, parent = NULL, worker = NULL, wake_at = NULL WHERE id = $2";
                    self.tx.execute(sql, args![Shelf::Unreadable as i64, &id])?;
                }
            }
        }
        Ok(rows)
    }

    pub fn all_active(&mut self) -> Result<Vec<TaskRow>> {
        self.tasks_where("shelf = 0", &[])
    }

    /// By tenant and kind.
    pub fn count_active(&mut self) -> Result<Vec<(String, String, i64)>> {
        let rows =
            self.tx.query("SELECT tenant, kind, count(*) FROM tasks WHERE shelf = 0 GROUP BY tenant, kind", &[])?;
        rows.iter().map(|row| Ok((row.text(0)?, row.text(1)?, row.int(2)?))).collect()
    }

    /// Those that are active.
    pub fn children(&mut self, parent: &TaskRow) -> Result<Vec<TaskRow>> {
        if parent.facts.has_children { self.tasks_where("parent = $1", args![parent.id()]) } else { Ok(Vec::new()) }
    }

    /// The active tasks of exactly this owner; the host's have an empty one.
    pub fn owned_by(&mut self, session: &SessionKey, owner: &str) -> Result<Vec<TaskRow>> {
        self.tasks_where("session = $1 AND shelf = 0 AND owner = $2 ORDER BY seq", args![session.as_str(), owner])
    }

    pub fn active_in(&mut self, session: &SessionKey) -> Result<Vec<TaskRow>> {
        self.list(&Listing::active(session, ""))
    }

    pub fn list(&mut self, listing: &Listing) -> Result<Vec<TaskRow>> {
        let (column, scope) = listing.session.scope(listing.all_sessions);
        let condition = format!(
            "{column} = $1 AND shelf = $2 AND seq < $3 AND ($4 = '' OR owner = $4) AND ($5 = '' OR kind = $5) AND kind <> $6 \
             ORDER BY seq DESC LIMIT $7"
        );
        let Listing { owner, kind, exclude_kind, before, limit, .. } = listing;
        let mut rows = Vec::new();
        for shelf in &listing.shelves {
            rows.extend(
                self.tasks_where(&condition, args![scope, *shelf as i64, *before, owner, kind, exclude_kind, *limit])?,
            );
        }
        rows.sort_by_key(|row| std::cmp::Reverse(row.seq));
        rows.truncate(*limit as usize);
        Ok(rows)
    }

    pub(super) fn insert_task(&mut self, row: &TaskRow, request: Option<&str>) -> Result<()> {
        let sql = "INSERT INTO tasks (id, shelf, slot, owner, parent, worker, wake_at, life, task, facts, tenant, session, seq, kind, request, runner) \
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)";
        let stored = self.write_task(
            sql,
            row,
            args![row.session.tenant(), row.session.as_str(), row.seq, &row.task.kind, request, &row.runner],
        )?;
        let coordinator = self.coordinator.clone();
        self.announce(move |hub| {
            observe::task_started(&stored);
            // Its caller may have gone before there was a row to note that in.
            if !stored.life.is_background() && !hub.is_attended(stored.id()) {
                drop(coordinator.transact(move |ledger| ledger.review_attendance(stored.id())));
            }
        });
        if row.executor() == Executor::Runner {
            // The spawn may overlap the sync: nobody has been told of the task yet.
            self.send_order(row);
        }
        Ok(())
    }

    /// For a change that leaves `life` alone. Otherwise use `apply`.
    pub fn save_task(&mut self, row: &TaskRow) -> Result<()> {
        self.update_task(row).map(drop)
    }

    pub(super) fn update_task(&mut self, row: &TaskRow) -> Result<Arc<TaskRow>> {
        let sql = "UPDATE tasks SET shelf = $2, slot = $3, owner = $4, parent = $5, worker = $6, wake_at = $7, life = $8, task = $9, \
                   facts = $10 WHERE id = $1";
        self.write_task(sql, row, &[])
    }

    fn write_task(&mut self, sql: &str, row: &TaskRow, more: &[Param]) -> Result<Arc<TaskRow>> {
        let mut row = row.clone();
        row.facts.version = stamp_after(row.facts.version);
        let life = serde_json::to_string(&row.life).map_err(|error| Reason::Internal.error(error))?;
        let (task, facts) = (row.task.encode_to_vec(), row.facts.encode_to_vec());
        let slot = row.life.is_running() && row.life.mode == Mode::Background(Why::Requested);
        let parent = Some(row.task.parent_task_id.as_str()).filter(|parent| !parent.is_empty() && row.life.is_active());
        let claimable = row.executor() == Executor::Service && row.life.phase == Phase::Running;
        let worker = claimable.then_some(row.facts.claim.worker.as_str());
        let wake_at = row.wake_at(self.settings.tasks.retention.millis());
        let columns =
            args![row.id(), row.shelf() as i64, slot, &row.task.owner, parent, worker, wake_at, &life, &task, &facts];
        self.tx.execute(sql, &[columns, more].concat())?;

        self.set_alarm(wake_at);
        if worker == Some("") {
            self.announce(|hub| hub.offers.send_replace(()));
            self.tell_replicas(|| News::Offer);
        }
        self.tell_replicas(|| News::Task(row.id().into()));
        let row = Arc::new(row);
        let published = row.clone();
        self.announce(move |hub| hub.task_changed(published));
        Ok(row)
    }

    /// Whoever waits on the task gets `why`.
    pub fn delete_task(&mut self, row: &TaskRow, why: Error) -> Result<()> {
        self.withdraw(row)?;
        self.tx.execute("DELETE FROM outputs WHERE task = $1", args![row.id()])?;
        self.tx.execute("DELETE FROM tasks WHERE id = $1", args![row.id()])?;
        let id = row.id().to_owned();
        self.tell_replicas(|| {
            News::Removed(id.clone(), why.reason.as_str().into(), sidework_output::prefix(&why.message, 400).into())
        });
        self.announce(move |hub| hub.task_removed(&id, why));
        Ok(())
    }
}
