//! Everything that the coordinator stores, and the rules that must hold within one transaction.
//!
//! Code here is synchronous and runs on a store thread. Whatever belongs to a session is changed only under that
//! session's lock, which the `find_` methods take and the `peek_` methods do not. Saving a row is what schedules its consequences:
//! the order to the runner, the timer and the wake-ups. They happen only if the transaction commits.

pub mod admission;
pub mod agents;
mod attendance;
mod audit;
pub mod claims;
pub mod commands;
pub mod inbox;
pub mod outputs;
mod placement;
pub mod preparations;
mod quotas;
mod replicas;
pub mod replies;
pub mod runners;
pub mod schema;
pub mod sessions;
pub mod task_row;
pub mod tasks;
mod tokens;
mod transitions;
pub mod turns;

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use sidework_proto::{
    Reason, Result,
    time::{self, Millis},
};
use sidework_settings::Settings;
use sidework_store::Tx;

use crate::{Coordinator, hub::Hub, replicas::News};

pub struct Ledger<'a, 't> {
    tx: &'a mut Tx<'t>,
    coordinator: &'a Arc<Coordinator>,
    pub settings: &'a Settings,
    pub now: Millis,
    /// The caller, for the audit log.
    pub who: Option<Arc<str>>,
}

impl Coordinator {
    /// Queues `work` at once. It commits whether or not the future is awaited.
    pub fn transact<T, F>(self: &Arc<Self>, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Ledger) -> Result<T> + Send + 'static,
    {
        let coordinator = self.clone();
        self.store.transact(move |tx| {
            work(&mut Ledger {
                tx,
                coordinator: &coordinator,
                settings: &coordinator.settings,
                now: time::now(),
                who: None,
            })
        })
    }
}

impl Ledger<'_, '_> {
    /// Tells the hub something once this transaction is on disk.
    fn announce(&mut self, tell: impl FnOnce(&Hub) + Send + 'static) {
        let coordinator = self.coordinator.clone();
        self.tx.after_sync(move || tell(&coordinator.hub));
    }

    pub fn tell_replicas(&mut self, news: impl FnOnce() -> News) {
        self.tx.hint(|| serde_json::to_string(&news()).expect("news has no maps"));
    }

    /// Says whether what was read of the session before must be read again.
    fn lock_session(&mut self, session: &sessions::SessionKey) -> Result<bool> {
        let waited = self.tx.lock(session.as_str())?;
        if waited {
            self.now = time::now();
        }
        Ok(waited)
    }

    pub fn crash_point_after_commit(&mut self, name: &'static str) {
        self.tx.after_commit(move || sidework_serving::crash_point(name));
    }

    fn set_alarm(&mut self, at: Option<Millis>) {
        if let Some(at) = at {
            self.announce(move |hub| hub.alarm.set(at));
        }
    }

    /// The earliest wake time in any table.
    pub fn next_wake(&mut self) -> Result<Option<Millis>> {
        let mut times = Vec::new();
        for table in ["tasks", "agents", "sessions", "runners", "preparations", "replies"] {
            let sql = format!("SELECT wake_at FROM {table} WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1");
            times.extend(self.tx.first(&sql, &[])?.map(|row| row.int(0)).transpose()?);
        }
        Ok(times.into_iter().min())
    }

    /// A batch of the ids in `table` whose wake time has come.
    pub fn due(&mut self, table: &str) -> Result<Vec<String>> {
        let sql = format!("SELECT id FROM {table} WHERE wake_at <= $1 ORDER BY wake_at LIMIT 64");
        self.tx.query(&sql, sidework_store::args![self.now])?.iter().map(|row| row.text(0)).collect()
    }

    /// Puts off a row whose timer failed, so that it cannot hold up the others.
    pub fn snooze(&mut self, table: &str, id: &str, pause: Millis) -> Result<()> {
        let sql = format!("UPDATE {table} SET wake_at = $1 WHERE id = $2");
        self.tx.execute(&sql, sidework_store::args![self.now + pause, id]).map(drop)
    }
}

/// Microseconds, made strictly increasing: they order tasks, agents and inbox entries against each other.
fn stamp() -> i64 {
    stamp_after(0)
}

/// `earlier` may come from a replica whose clock is ahead.
fn stamp_after(earlier: i64) -> i64 {
    static LAST: AtomicI64 = AtomicI64::new(0);
    LAST.fetch_max(time::now_micros().max(earlier), Ordering::Relaxed);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

fn decode<M: prost::Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(bytes)
        .map_err(|error| Reason::RecordUnreadable.error(format_args!("a stored record is damaged: {error}")))
}
