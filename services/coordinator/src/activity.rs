//! Which sessions this replica's hosts are using, so that the others can be closed for being idle.

use std::collections::HashMap;

use parking_lot::Mutex;
use sidework_proto::time::{self, Millis};

use crate::ledger::sessions::SessionKey;

#[derive(Default)]
pub struct Activities(Mutex<HashMap<SessionKey, Activity>>);

#[derive(Default)]
struct Activity {
    open_calls: usize,
    last_call: Millis,
    /// With one, the entry outlasts its calls.
    idle_timeout: Millis,
    /// Other replicas take it to be active until then.
    shared_until: Millis,
}

impl Activities {
    pub fn call_opened(&self, session: &SessionKey) {
        self.note(session.clone(), |activity| activity.open_calls += 1);
    }

    pub fn call_closed(&self, session: &SessionKey) {
        self.note(session.clone(), |activity| {
            (activity.open_calls, activity.last_call) = (activity.open_calls - 1, time::now());
        });
    }

    pub fn track(&self, session: SessionKey, idle_timeout: Millis) {
        self.note(session, |activity| activity.idle_timeout = idle_timeout);
    }

    /// The sessions that other replicas might soon close wrongly, each with a time to vouch for. It lies ahead,
    /// so that a busy session costs a few writes in each timeout.
    pub fn unshared(&self, now: Millis) -> Vec<(SessionKey, Millis)> {
        let unshared = |(session, activity): (&SessionKey, &Activity)| {
            let last = if activity.open_calls > 0 { now } else { activity.last_call };
            (activity.idle_timeout > 0 && last > activity.shared_until)
                .then(|| (session.clone(), last + activity.idle_timeout / 8))
        };
        self.0.lock().iter().filter_map(unshared).collect()
    }

    pub fn shared(&self, session: SessionKey, until: Millis) {
        self.note(session, |activity| activity.shared_until = until);
    }

    pub fn last_active(&self, session: &SessionKey, now: Millis) -> Millis {
        match self.0.lock().get(session) {
            Some(activity) if activity.open_calls > 0 => now,
            activity => activity.map_or(0, |activity| activity.last_call),
        }
    }

    fn note(&self, session: SessionKey, change: impl FnOnce(&mut Activity)) {
        let mut sessions = self.0.lock();
        let activity = sessions.entry(session.clone()).or_default();
        change(activity);
        if activity.open_calls == 0 && activity.idle_timeout == 0 {
            sessions.remove(&session);
        }
    }
}
