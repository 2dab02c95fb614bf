//! Sessions: their settings, and what opening and closing one does to its tasks.

use std::collections::BTreeMap;

use prost::Message;
use sidework_proto::{
    Result, fail,
    time::{self, Millis},
    v1::Session,
};
use sidework_store::{Row, args};

use super::{Ledger, decode, stamp, task_row::TaskRow};
use crate::{
    lifecycle::{Actor, Cause},
    replicas::News,
};

/// `<tenant>/<session_id>`. A tenant's name has no slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SessionKey(String);

impl SessionKey {
    pub fn new(tenant: &str, session_id: &str) -> Result<SessionKey> {
        crate::checks::label("session_id", session_id)?;
        Ok(SessionKey(format!("{tenant}/{}", if session_id.is_empty() { "default" } else { session_id })))
    }

    pub fn stored(key: String) -> SessionKey {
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

const SELECT: &str = "SELECT body, coalesce(runner, '') FROM sessions";

fn parse(stored: &Row) -> Result<SessionRow> {
    let mut row: SessionRow = decode(stored.bytes(0)?)?;
    row.session.runner_id = stored.text(1)?;
    Ok(row)
}

impl Ledger<'_, '_> {
    pub fn find_session(&mut self, key: &SessionKey) -> Result<Option<SessionRow>> {
        self.lock_session(key)?;
        self.tx.first(&format!("{SELECT} WHERE id = $1"), args![key.as_str()])?.as_ref().map(parse).transpose()
    }

    pub fn session_or_default(&mut self, key: &SessionKey) -> Result<SessionRow> {
        Ok(self.find_session(key)?.unwrap_or_default())
    }

    pub fn save_session(&mut self, key: &SessionKey, row: &SessionRow) -> Result<()> {
        let may_idle = row.is_open() && row.idle_timeout > 0;
        let expires_at = (!row.is_open()).then_some(self.now + self.settings.tasks.retention.millis());
        let wake_at = may_idle.then_some(row.idle_check_at).or(expires_at);
        let sql = "INSERT INTO sessions (id, wake_at, body, runner, open_in) VALUES ($1, $2, $3, $4, $5) \
                   ON CONFLICT (id) DO UPDATE SET wake_at = $2, body = $3, runner = $4, open_in = $5";
        let open_in = row.is_open().then_some(key.tenant());
        self.tx.execute(sql, args![key.as_str(), wake_at, &row.encode_to_vec(), &row.session.runner_id, open_in])?;
        self.set_alarm(wake_at);
        let (key, timeout) = (key.clone(), if may_idle { row.idle_timeout } else { 0 });
        self.tell_replicas(|| News::IdleTimeout(key.as_str().into(), timeout));
        self.announce(move |hub| hub.activity.track(key, timeout));
        Ok(())
    }

    pub fn track_idle_sessions(&mut self) -> Result<()> {
        for timed in self.tx.query("SELECT id, body FROM sessions WHERE wake_at IS NOT NULL", &[])? {
            let row = decode::<SessionRow>(timed.bytes(1)?).ok().filter(SessionRow::is_open);
            self.coordinator
                .hub
                .activity
                .track(SessionKey::stored(timed.text(0)?), row.map_or(0, |row| row.idle_timeout));
        }
        Ok(())
    }

    pub fn share_activity(&mut self, key: &SessionKey, until: Millis) -> Result<()> {
        self.tx
            .execute("UPDATE sessions SET active_at = $2 WHERE id = $1 AND active_at < $2", args![key.as_str(), until])
            .map(drop)
    }

    pub fn list_sessions(&mut self, tenant: &str, after: &str, limit: i64) -> Result<Vec<Session>> {
        let sql = format!("{SELECT} WHERE id > $1 AND substr(id, 1, length($2)) = $2 ORDER BY id LIMIT $3");
        let rows = self.tx.query(&sql, args![&format!("{tenant}/{after}"), &format!("{tenant}/"), limit])?;
        Ok(rows.iter().flat_map(parse).map(|row| self.describe_session(&row)).collect())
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
        let opens = !found.as_ref().is_some_and(SessionRow::is_open);
        if opens {
            self.check_session_quota(key.tenant())?;
        }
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
            if self.active_in(key)?.iter().any(closing) {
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
        if opens {
            self.leave_unfit_runner(&mut row)?;
        }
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
        self.audit_as(&self.who.clone().unwrap_or("idle_timeout".into()), key, "close_session", key.id(), "")?;
        self.cut_short(key, Cause { by: Actor::SessionClose, reason: reason.into(), quiet: true }, grace)
    }

    /// Stops a session's tasks unless it keeps them alive, and returns them.
    pub fn cut_short(&mut self, key: &SessionKey, cause: Cause, grace: Millis) -> Result<Vec<TaskRow>> {
        let session = self.session_or_default(key)?;
        let doomed = if self.keeps_alive(&session) { Vec::new() } else { self.active_in(key)? };
        // Children follow their parents, and their owners hear of it at their next turn.
        let roots: Vec<_> = doomed.iter().filter(|row| row.task.parent_task_id.is_empty()).cloned().collect();
        self.stop_each(&roots, &cause, grace)?;
        Ok(doomed)
    }

    /// Closes the session if no call has been open for its whole idle timeout, and forgets a closed one that holds nothing.
    pub fn tick_session(&mut self, key: String) -> Result<()> {
        let key = SessionKey(key);
        let Some(mut row) = self.find_session(&key)? else { return Ok(()) };
        // Another replica may have fired this timer meanwhile.
        let sql = "SELECT active_at FROM sessions WHERE id = $1 AND wake_at <= $2";
        let Some(shared) = self.tx.first(sql, args![key.as_str(), self.now])? else { return Ok(()) };
        if !row.is_open() {
            let sql = "DELETE FROM sessions WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM tasks WHERE session = $1) \
                       AND NOT EXISTS (SELECT 1 FROM agents WHERE session = $1)";
            return if self.tx.execute(sql, args![key.as_str()])? == 0 {
                self.snooze("sessions", key.as_str(), self.settings.tasks.retention.millis().max(1000))
            } else {
                Ok(())
            };
        }
        // Another replica tells of a call only at its next beat.
        let lag = if self.coordinator.store.is_shared() { 2 * self.settings.cluster.ping.millis() } else { 0 };
        let hub = &self.coordinator.hub;
        // No call could be made while the server was down, so that time does not count as idle.
        let last_active = hub.activity.last_active(&key, self.now).max(hub.steady_since(self.now)).max(shared.int(0)?);
        row.idle_check_at = last_active + row.idle_timeout + lag;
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
