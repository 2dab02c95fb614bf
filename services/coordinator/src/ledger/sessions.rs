//! Sessions: their settings, and what opening and closing one does to its tasks.

use std::collections::BTreeMap;

use prost::Message;
use sidework_proto::{
    Result, fail,
    time::{self, Millis},
    v1::Session,
};
use sidework_store::args;

use super::{Ledger, decode, stamp, task_row::TaskRow, tasks::Listing};
use crate::lifecycle::{Actor, Cause};

/// `<tenant>/<session_id>`. A tenant's name has no slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionKey(String);

impl SessionKey {
    pub fn new(tenant: &str, session_id: &str) -> Result<SessionKey> {
        crate::checks::label("session_id", session_id)?;
        Ok(SessionKey(format!("{tenant}/{}", if session_id.is_empty() { "default" } else { session_id })))
    }

    pub(super) fn stored(key: String) -> SessionKey {
        SessionKey(key)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn tenant(&self) -> &str {
        self.0.split_once('/').map_or("", |(tenant, _)| tenant)
    }

    pub fn id(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, id)| id)
    }

    /// The column and the value that select this session's rows, or its whole tenant's.
    pub(super) fn scope(&self, all_sessions: bool) -> (&'static str, &str) {
        if all_sessions { ("tenant", self.tenant()) } else { ("session", self.as_str()) }
    }
}

/// Only add fields, with new tags.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SessionRow {
    #[prost(message, required, tag = "1")]
    pub session: Session,
    #[prost(btree_map = "string, string", tag = "2")]
    pub env: BTreeMap<String, String>,
    /// Unset: the server's default.
    #[prost(bool, optional, tag = "3")]
    pub keep_alive: Option<bool>,
    /// Zero: never.
    #[prost(int64, tag = "4")]
    pub idle_timeout: Millis,
    #[prost(int64, tag = "5")]
    pub idle_check_at: Millis,
    /// The position of the newest inbox entry.
    #[prost(int64, tag = "6")]
    pub position: i64,
    /// Tasks up to this `seq` have been in an acknowledged restore reminder.
    #[prost(int64, tag = "7")]
    pub reminded_through: i64,
    #[prost(btree_map = "string, string", tag = "8")]
    pub base_env: BTreeMap<String, String>,
}

impl SessionRow {
    pub fn is_open(&self) -> bool {
        self.session.closed_at.is_none()
    }
}

impl Ledger<'_, '_> {
    /// Locks it.
    pub fn find_session(&mut self, key: &SessionKey) -> Result<Option<SessionRow>> {
        self.tx.lock("SELECT 1 FROM sessions WHERE id = $1", args![key.as_str()])?;
        let row = self.tx.first("SELECT body FROM sessions WHERE id = $1", args![key.as_str()])?;
        row.map(|row| decode(row.bytes(0)?)).transpose()
    }

    pub fn session_or_default(&mut self, key: &SessionKey) -> Result<SessionRow> {
        Ok(self.find_session(key)?.unwrap_or_default())
    }

    pub fn save_session(&mut self, key: &SessionKey, row: &SessionRow) -> Result<()> {
        let may_idle = row.is_open() && row.idle_timeout > 0;
        let expires_at = (!row.is_open()).then_some(self.now + self.settings.tasks.retention.millis());
        let wake_at = may_idle.then_some(row.idle_check_at).or(expires_at);
        let sql = "INSERT INTO sessions (id, wake_at, body) VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET wake_at = $2, body = $3";
        self.tx.execute(sql, args![key.as_str(), wake_at, &row.encode_to_vec()])?;
        self.set_alarm(wake_at);
        let key = key.clone();
        self.announce(move |hub| hub.track_activity(key, may_idle));
        Ok(())
    }

    pub fn list_sessions(&mut self, tenant: &str, after: &str, limit: i64) -> Result<Vec<Session>> {
        let sql = "SELECT body FROM sessions WHERE id > $1 AND substr(id, 1, length($2)) = $2 ORDER BY id LIMIT $3";
        let rows = self.tx.query(sql, args![&format!("{tenant}/{after}"), &format!("{tenant}/"), limit])?;
        Ok(rows
            .iter()
            .filter_map(|row| decode(row.bytes(0).ok()?).ok())
            .map(|row| self.describe_session(&row))
            .collect())
    }

    pub fn describe_session(&self, row: &SessionRow) -> Session {
        Session {
            keep_alive_on_exit: self.keeps_alive(row),
            idle_timeout: (row.idle_timeout > 0).then(|| time::to_wire(time::span(row.idle_timeout))),
            env_names: row.env.keys().cloned().collect(),
            ..row.session.clone()
        }
    }

    fn keeps_alive(&self, row: &SessionRow) -> bool {
        row.keep_alive.unwrap_or(self.settings.tasks.keep_alive_on_exit)
    }

    /// Creates or reopens the session, of which `found` is the stored row, with `update` applied.
    pub fn open_session(
        &mut self,
        key: &SessionKey,
        found: Option<SessionRow>,
        update: impl FnOnce(&mut SessionRow),
    ) -> Result<SessionRow> {
        let mut row = found.unwrap_or_else(|| {
            let session = Session {
                session_id: key.id().into(),
                created_at: Some(time::timestamp(self.now)),
                ..Session::default()
            };
            SessionRow { session, ..SessionRow::default() }
        });
        if let Some(closed_at) = row.session.closed_at.take() {
            let closing =
                |row: &TaskRow| row.life.stop.as_ref().is_some_and(|stop| stop.cause.by == Actor::SessionClose);
            if self.list(&Listing::active(key, ""))?.iter().any(closing) {
                fail!(
                    SessionClosing,
                    "session {:?} is still stopping its tasks; try again once CloseSession has returned",
                    key.id()
                );
            }
            self.resume_release_timers(key, time::instant(&closed_at))?;
        }
        let env = row.env.clone();
        update(&mut row);
        if !env.is_empty() && env != row.env {
            self.tx.scrub();
        }
        row.idle_check_at = self.now + row.idle_timeout;
        self.save_session(key, &row)?;
        Ok(row)
    }

    /// Returns the tasks that it asked to stop.
    pub fn close_session(&mut self, key: &SessionKey, grace: Millis, reason: &str) -> Result<Vec<TaskRow>> {
        let Some(mut row) = self.find_session(key)? else {
            fail!(SessionNotFound, "there is no session {:?}; ListSessions gives the known ones", key.id())
        };
        row.session.closed_at.get_or_insert(time::timestamp(self.now));
        if !self.keeps_alive(&row) {
            row.base_env.clear();
            if !std::mem::take(&mut row.env).is_empty() {
                self.tx.scrub();
            }
        }
        self.save_session(key, &row)?;
        let tasks = self.list(&Listing::active(key, ""))?;
        self.cut_short(tasks, Cause { by: Actor::SessionClose, reason: reason.into(), quiet: true }, grace)
    }

    /// Stops those of `tasks` whose session does not keep them alive, and returns them.
    pub fn cut_short(&mut self, tasks: Vec<TaskRow>, cause: Cause, grace: Millis) -> Result<Vec<TaskRow>> {
        let mut doomed = Vec::new();
        for row in tasks {
            let session = self.session_or_default(&row.session)?;
            doomed.extend((!self.keeps_alive(&session)).then_some(row));
        }
        // Children follow their parents, and their owners hear of it at their next turn.
        let roots: Vec<_> = doomed.iter().filter(|row| row.task.parent_task_id.is_empty()).cloned().collect();
        self.stop_each(&roots, &cause, grace)?;
        Ok(doomed)
    }

    /// Closes the session if no call has been open for its whole idle timeout, and forgets a closed one that holds nothing.
    pub fn tick_session(&mut self, key: String) -> Result<()> {
        let key = SessionKey(key);
        let mut row = self.session_or_default(&key)?;
        if !row.is_open() {
            let sql = "DELETE FROM sessions WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM tasks WHERE session = $1) \
                       AND NOT EXISTS (SELECT 1 FROM agents WHERE session = $1)";
            return if self.tx.execute(sql, args![key.as_str()])? == 0 {
                self.snooze("sessions", key.as_str(), self.settings.tasks.retention.millis().max(1000))
            } else {
                Ok(())
            };
        }
        row.idle_check_at = self.coordinator.hub.last_active(&key, self.now) + row.idle_timeout;
        if row.idle_check_at > self.now || row.idle_timeout == 0 {
            return self.save_session(&key, &row);
        }
        self.close_session(&key, self.settings.tasks.kill_grace.millis(), "its session was closed for being idle")
            .map(drop)
    }

    /// The next inbox position, which only ever grows within a session.
    pub(super) fn next_position(&mut self, key: &SessionKey) -> Result<i64> {
        let mut row = self.session_or_default(key)?;
        row.position = stamp().max(row.position + 1);
        self.tx.execute("UPDATE sessions SET body = $2 WHERE id = $1", args![key.as_str(), &row.encode_to_vec()])?;
        Ok(row.position)
    }
}
