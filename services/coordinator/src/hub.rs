//! What only this process knows: who is waiting for what. Losing it costs nothing but the calls in flight.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
};

use parking_lot::Mutex;
use sidework_proto::{
    Error, Result,
    time::{self, Millis},
};
use sidework_serving::topics::{Subscription, Topics};
use tokio::sync::{Notify, broadcast, watch};

use crate::{activity::Activities, ledger::task_row::TaskRow, timers::Alarm};

/// How far a `WatchTasks` reader may fall behind.
const BACKLOG: usize = 4096;

pub struct Hub {
    /// By task id: the row as last stored, or why it is gone.
    pub tasks: Topics<Option<Result<Arc<TaskRow>>>>,
    /// By session: the host's inbox has changed.
    pub inboxes: Topics<()>,
    pub changes: broadcast::Sender<Arc<TaskRow>>,
    /// `changes` may lack some that another replica made.
    pub gaps: watch::Sender<()>,
    /// A task is waiting for a worker.
    pub offers: watch::Sender<()>,
    /// The stored runners have changed.
    pub roster: Notify,
    pub alarm: Alarm,
    pub activity: Activities,
    /// The tasks that are on their way into the store.
    expected: Topics<()>,
    /// By task id: the owner's calls that will deliver its ending.
    attendants: Mutex<HashMap<String, usize>>,
    /// With a shared store: the time between beats, and when the last one was stored.
    beats: Option<(Millis, AtomicI64)>,
    steady_since: AtomicI64,
    /// The versions of the tasks last published, in two generations. A shared store's commits come in any order.
    versions: Mutex<[HashMap<String, i64>; 2]>,
    shutting_down: AtomicBool,
}

impl Hub {
    /// `ping` is given if the store is shared.
    pub fn new(ping: Option<Millis>) -> Hub {
        Hub {
            tasks: Topics::default(),
            inboxes: Topics::default(),
            changes: broadcast::Sender::new(BACKLOG),
            offers: watch::Sender::new(()),
            alarm: Alarm::default(),
            expected: Topics::default(),
            attendants: Mutex::default(),
            activity: Activities::default(),
            roster: Notify::new(),
            gaps: watch::Sender::new(()),
            beats: ping.map(|ping| (ping, AtomicI64::new(time::now()))),
            steady_since: AtomicI64::new(time::now()),
            versions: Mutex::default(),
            shutting_down: AtomicBool::new(false),
        }
    }

    pub fn wants(&self, task_id: &str) -> bool {
        self.changes.receiver_count() > 0 || self.tasks.is_wanted(task_id)
    }

    /// Until the guard is dropped, the store's lack of this task does not mean that it was deleted.
    pub fn expect(&self, task_id: &str) -> Subscription<()> {
        self.expected.subscribe(task_id)
    }

    pub fn is_expected(&self, task_id: &str) -> bool {
        self.expected.is_wanted(task_id)
    }

    pub fn task_changed(&self, row: Arc<TaskRow>) {
        let mut versions = self.beats.as_ref().map(|_| self.versions.lock());
        if let Some([recent, older]) = versions.as_deref_mut() {
            if recent.get(row.id()).or(older.get(row.id())).is_some_and(|known| *known >= row.facts.version) {
                return;
            }
            if recent.len() >= BACKLOG {
                *older = std::mem::take(recent);
            }
            recent.insert(row.id().into(), row.facts.version);
        }
        self.tasks.publish(row.id(), || Some(Ok(row.clone())));
        let _ = self.changes.send(row);
    }

    pub fn task_removed(&self, task_id: &str, why: Error) {
        self.tasks.publish(task_id, || Some(Err(why)));
    }

    pub fn attend(&self, task_id: &str) {
        *self.attendants.lock().entry(task_id.into()).or_default() += 1;
    }

    /// Says whether that was the last attendant.
    pub fn leave(&self, task_id: &str) -> bool {
        let mut attendants = self.attendants.lock();
        let last = attendants.get_mut(task_id).is_some_and(|count| std::mem::replace(count, *count - 1) == 1);
        last && attendants.remove(task_id).is_some()
    }

    pub fn is_attended(&self, task_id: &str) -> bool {
        self.attendants.lock().contains_key(task_id)
    }

    /// Since when this replica has been running and has had its store. Nobody is blamed for a silence before that.
    pub fn steady_since(&self, now: Millis) -> Millis {
        let overdue = self.beats.as_ref().is_some_and(|(ping, last)| now - last.load(Ordering::Relaxed) > 2 * ping);
        if overdue { now } else { self.steady_since.load(Ordering::Relaxed) }
    }

    pub fn note_beat(&self, now: Millis) {
        self.steady_since.store(self.steady_since(now), Ordering::Relaxed);
        self.beats.iter().for_each(|(_, last)| last.store(now, Ordering::Relaxed));
    }

    pub fn begin_shutdown(&self) {
        self.shutting_down.store(true, Ordering::Relaxed);
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Ordering::Relaxed)
    }
}
