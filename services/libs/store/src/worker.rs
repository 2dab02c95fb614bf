//! A store thread: groups transactions into commits, and runs what they asked to have run afterwards.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sidework_proto::{Reason, Result};

use crate::{
    Param, Row,
    hints::Replicas,
    syncer::{Committed, Flush, Syncer},
};

/// How long deleted secrets may stay in the files, so that a burst of them costs one scrub.
const SCRUB_DELAY: Duration = Duration::from_millis(500);

type Hook = Box<dyn FnOnce() + Send>;
type Finish = Box<dyn FnOnce(Result<()>) + Send>;
/// Runs a transaction. Says whether it succeeded, and how to answer once the commit's fate is known.
pub(crate) type Job = Box<dyn FnOnce(Result<&mut Tx>) -> (bool, Finish) + Send>;

pub(crate) trait Database {
    /// The most transactions that may share a commit.
    fn group(&self) -> usize;
    fn begin(&mut self) -> Result<()> {
        Ok(())
    }
    fn end(&mut self, commit: bool) -> Result<()>;
    fn prepare_schema(&mut self) -> Result<()> {
        Ok(())
    }
    fn script(&mut self, sql: &str) -> Result<()>;
    fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64>;
    fn query(&mut self, sql: &str, params: &[Param]) -> Result<Vec<Row>>;
    /// Needed only where other processes share the database.
    fn lock(&mut self, _name: &str) -> Result<bool> {
        Ok(false)
    }
    fn replicas(&self) -> Option<&Replicas> {
        None
    }
    /// What makes the commits so far durable, if committing does not. Another thread may call it.
    fn sync(&self) -> Option<Flush> {
        None
    }
    /// Removes the traces of overwritten values from the files. False if that must be tried again.
    fn scrub(&mut self) -> bool {
        true
    }
}

pub struct Tx<'a> {
    pub(crate) database: &'a mut dyn Database,
    wrote: bool,
    scrub: bool,
    after_commit: Vec<Hook>,
    after_sync: Vec<Hook>,
}

impl Tx<'_> {
    pub(crate) fn script(&mut self, sql: &str) -> Result<()> {
        self.wrote = true;
        self.database.script(sql)
    }

    /// Runs a statement that writes, with parameters `$1`, `$2`…, and counts the rows that it changed.
    pub fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64> {
        let changed = self.database.execute(sql, params)?;
        self.wrote |= changed > 0;
        Ok(changed)
    }

    pub fn query(&mut self, sql: &str, params: &[Param]) -> Result<Vec<Row>> {
        self.database.query(sql, params)
    }

    pub fn first(&mut self, sql: &str, params: &[Param]) -> Result<Option<Row>> {
        Ok(self.query(sql, params)?.into_iter().next())
    }

    /// Keeps other transactions that lock `name` waiting until this one ends. Says whether one of them may have
    /// come between what this one has read so far and now.
    pub fn lock(&mut self, name: &str) -> Result<bool> {
        self.database.lock(name)
    }

    /// Gives other replicas one line of text once this transaction has committed.
    pub fn hint(&mut self, hint: impl FnOnce() -> String) {
        if let Some(replicas) = self.database.replicas().cloned() {
            let hint = hint();
            self.after_sync(move || replicas.tell(hint));
        }
    }

    /// The one number that a query such as a count gives.
    pub fn int(&mut self, sql: &str, params: &[Param]) -> Result<i64> {
        self.first(sql, params)?.map_or(Ok(0), |row| row.int(0))
    }

    /// Runs once the commit would survive the death of this process, while it is being synced.
    pub fn after_commit(&mut self, hook: impl FnOnce() + Send + 'static) {
        self.after_commit.push(Box::new(hook));
    }

    /// Runs once the commit is on disk, before the caller is answered.
    pub fn after_sync(&mut self, hook: impl FnOnce() + Send + 'static) {
        self.after_sync.push(Box::new(hook));
    }

    /// Asks that what this transaction overwrote leave the files soon, not just the tables.
    pub fn scrub(&mut self) {
        self.scrub = true;
    }
}

pub(crate) fn run(name: &str, mut database: Box<dyn Database>, queue: &Mutex<Receiver<Job>>) {
    let (mut scrub_at, syncer) = (None::<Instant>, database.sync().map(Syncer::start));
    loop {
        let queue = queue.lock();
        let next = match scrub_at {
            Some(at) => queue.recv_timeout(at.saturating_duration_since(Instant::now())),
            None => queue.recv().map_err(Into::into),
        };
        match next {
            Ok(job) => {
                let jobs: Vec<_> = std::iter::once(job).chain(queue.try_iter()).take(database.group()).collect();
                drop(queue);
                let busy = jobs.len() > 1;
                let (commit, scrub) = commit_group(name, database.as_mut(), jobs);
                match &syncer {
                    Some(syncer) => syncer.finish(commit, busy),
                    None => (commit.answer)(),
                }
                if scrub {
                    scrub_at.get_or_insert_with(|| Instant::now() + SCRUB_DELAY);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if scrub_at.take_if(|at| *at <= Instant::now()).is_some() && !database.scrub() {
            scrub_at = Some(Instant::now() + SCRUB_DELAY);
        }
    }
}

/// Also says whether a scrub was asked for.
fn commit_group(name: &str, database: &mut dyn Database, jobs: Vec<Job>) -> (Committed, bool) {
    let mut health = database.begin();
    let mut tx = Tx { database, wrote: false, scrub: false, after_commit: Vec::new(), after_sync: Vec::new() };
    let shared = jobs.len() > 1;
    let mut finishes = Vec::with_capacity(jobs.len());
    for job in jobs {
        if shared && health.is_ok() {
            health = tx.database.execute("SAVEPOINT job", &[]).map(drop);
        }
        let hooks = (tx.after_commit.len(), tx.after_sync.len());
        let outcome = catch_unwind(AssertUnwindSafe(|| job(health.clone().map(|()| &mut tx))));
        let succeeded = matches!(outcome, Ok((true, _)));
        finishes.extend(outcome.ok().map(|(_, finish)| finish));
        if !succeeded {
            tx.after_commit.truncate(hooks.0);
            tx.after_sync.truncate(hooks.1);
        }
        // If even this fails, the database has thrown the whole group away, as SQLite does on a full disk.
        health = health.and_then(|()| match (succeeded, shared) {
            (true, false) => Ok(()),
            (true, true) => tx.database.execute("RELEASE job", &[]).map(drop),
            (false, true) => tx
                .database
                .script("ROLLBACK TO job; RELEASE job")
                .map_err(|_| Reason::StoreUnavailable.error("the store could not write; check its disk and try again")),
            (false, false) => Err(Reason::Internal.error("rolled back")),
        });
    }
    let crash_point = |side| tx.wrote.then(|| sidework_crash::crash_point(format_args!("{name}-{side}-commit")));
    crash_point("before");
    let committed = health.and_then(|()| tx.database.end(true));
    if committed.is_ok() {
        crash_point("after");
        tx.after_commit.into_iter().for_each(|hook| hook());
    } else {
        let _ = tx.database.end(false);
        tx.after_sync.clear();
    }
    let wrote = tx.wrote && committed.is_ok();
    let answer = move || {
        tx.after_sync.into_iter().for_each(|hook| hook());
        finishes.into_iter().for_each(|finish| finish(committed.clone()));
    };
    (Committed { wrote, answer: Box::new(answer) }, tx.scrub)
}
