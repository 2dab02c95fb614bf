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
use sidework_serving::topics::Topics;
use tokio::sync::{Notify, broadcast, watch};

use crate::ledger::{sessions::SessionKey, task_row::TaskRow};

/// How far a `WatchTasks` reader may fall behind.
const BACKLOG: usize = 4096;

pub struct Hub {
    /// By task id: the row as last stored, or why it is gone.
    pub tasks: Topics<Option<Result<Arc<TaskRow>>>>,
    /// By session: the host's inbox has changed.
    pub inboxes: Topics<()>,
    pub changes: broadcast::Sender<Arc<TaskRow>>,
    /// A task is waiting for a worker.
    pub offers: watch::Sender<()>,
    pub alarm: Alarm,
    /// By task id: the owner's calls that will deliver its ending.
    attendants: Mutex<HashMap<String, usize>>,
    activity: Mutex<HashMap<SessionKey, Activity>>,
    started_at: Millis,
    shutting_down: AtomicBool,
}

#[derive(Default)]
struct Activity {
    open_calls: usize,
    last_call: Millis,
    /// The session has an idle timeout, so the entry outlasts its calls.
    tracked: bool,
}

/// The earliest wake time that the timer loop knows of.
pub struct Alarm {
    at: AtomicI64,
    moved: Notify,
}

impl Alarm {
    pub fn set(&self, at: Millis) {
        if at < self.at.fetch_min(at, Ordering::Relaxed) {
            self.moved.notify_one();
        }
    }

    /// Waits for the time that was set, and clears it.
    pub async fn ring(&self) {
        loop {
            match self.at.load(Ordering::Relaxed).saturating_sub(time::now()) {
                ..=0 => return self.at.store(Millis::MAX, Ordering::Relaxed),
                // Sleeping stands still while the machine is suspended, and the clock may be set.
                left => drop(tokio::time::timeout(time::span(left.min(600_000)), self.moved.notified()).await),
            }
        }
    }
}

impl Hub {
    pub fn new() -> Hub {
        Hub {
            tasks: Topics::default(),
            inboxes: Topics::default(),
            changes: broadcast::Sender::new(BACKLOG),
            offers: watch::Sender::new(()),
            alarm: Alarm { at: AtomicI64::new(0), moved: Notify::new() },
            attendants: Mutex::default(),
            activity: Mutex::default(),
            started_at: time::now(),
            shutting_down: AtomicBool::new(false),
        }
    }

    pub fn task_changed(&self, row: Arc<TaskRow>) {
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

    pub fn call_opened(&self, session: &SessionKey) {
        self.note_activity(session.clone(), |activity| activity.open_calls += 1);
    }

    pub fn call_closed(&self, session: &SessionKey) {
        self.note_activity(session.clone(), |activity| {
            (activity.open_calls, activity.last_call) = (activity.open_calls - 1, time::now());
        });
    }

    pub fn track_activity(&self, session: SessionKey, tracked: bool) {
        self.note_activity(session, |activity| activity.tracked = tracked);
    }

    /// No call could be made while the server was down, so that time does not count as idle.
    pub fn last_active(&self, session: &SessionKey, now: Millis) -> Millis {
        match self.activity.lock().get(session) {
            Some(activity) if activity.open_calls > 0 => now,
            activity => activity.map_or(0, |activity| activity.last_call).max(self.started_at),
        }
    }

    fn note_activity(&self, session: SessionKey, change: impl FnOnce(&mut Activity)) {
        let mut sessions = self.activity.lock();
        let activity = sessions.entry(session.clone()).or_default();
        change(activity);
        if activity.open_calls == 0 && !activity.tracked {
            sessions.remove(&session);
        }
    }

    pub fn begin_shutdown(&self) {
        self.shutting_down.store(true, Ordering::Relaxed);
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Ordering::Relaxed)
    }
}
