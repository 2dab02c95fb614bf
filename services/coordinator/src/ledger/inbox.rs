//! Each owner's inbox: endings and messages, kept until they are acknowledged or handed over.

use sidework_output::Part;
use sidework_proto::Result;
use sidework_store::args;

use super::{Ledger, sessions::SessionKey, task_row::TaskRow};
use crate::{
    kinds::Executor,
    lifecycle::{Event, Status},
    notices,
    replicas::News,
};

const REMINDER_PREFIX: &str = "reminder:";
/// One read stops after this many entries, or at the entry that takes it past this many bytes.
pub const PAGE: i64 = 500;
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Ending = 0,
    Message = 1,
    /// Shown only in the restore reminder.
    CutShort = 2,
}

pub struct Entry {
    pub id: String,
    pub position: i64,
    pub task_id: String,
    pub text: String,
}

fn ending_id(row: &TaskRow) -> String {
    format!("task:{}:{}", row.id(), row.status().word())
}

impl Ledger<'_, '_> {
    fn deliver(
        &mut self,
        session: &SessionKey,
        owner: &str,
        id: &str,
        sort: Sort,
        task_id: &str,
        text: &str,
    ) -> Result<()> {
        let position = self.next_position(session)?;
        let sql = "INSERT INTO inbox (id, session, owner, seq, sort, task, body) VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING";
        self.tx.execute(sql, args![id, session.as_str(), owner, position, sort as i64, task_id, text.as_bytes()])?;
        if owner.is_empty() {
            self.inbox_changed(session);
        } else if let Some(turn) = self.current_turn(owner)? {
            self.rouse(turn)?;
        }
        Ok(())
    }

    pub(super) fn inbox_changed(&mut self, session: &SessionKey) {
        self.tell_replicas(|| News::Inbox(session.as_str().into()));
        let session = session.clone();
        self.announce(move |hub| hub.inboxes.publish(session.as_str(), || ()));
    }

    pub(super) fn notify(&mut self, row: &mut TaskRow) -> Result<()> {
        let output = match row.executor() {
            Executor::Runner => row.facts.tail.take().or(row.view.clone()).unwrap_or_default(),
            _ => self.view_output(row, Part::End, 0)?,
        };
        if row.life.ending().is_some_and(|ending| ending.cause.by.cuts_short()) {
            // Its note for the restore reminder has the same id.
            self.withdraw(row)?;
        }
        let id = ending_id(row);
        let text = notices::notification(&id, &row.to_task(), &output);
        self.deliver(&row.session, &row.task.owner, &id, Sort::Ending, row.id(), &text)
    }

    pub(super) fn note_cut_short(&mut self, row: &TaskRow) -> Result<()> {
        if row.life.owes_notification() {
            return Ok(());
        }
        self.deliver(&row.session, "", &ending_id(row), Sort::CutShort, row.id(), "")
    }

    /// Returns the message's id.
    pub fn post_message(&mut self, session: &SessionKey, agent_id: &str, text: &str) -> Result<String> {
        let id = format!("message:{}", sidework_proto::id::unique());
        self.deliver(session, agent_id, &id, Sort::Message, "", text).map(|()| id)
    }

    /// The next page of entries after `position`, oldest first.
    pub fn read_inbox(&mut self, session: &SessionKey, owner: &str, position: i64, limit: i64) -> Result<Vec<Entry>> {
        let sql = "SELECT id, seq, task, CASE WHEN length(body) <= 8192 THEN body END FROM inbox \
                   WHERE session = $1 AND owner = $2 AND seq > $3 AND sort <> 2 ORDER BY seq LIMIT $4";
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for row in self.tx.query(sql, args![session.as_str(), owner, position, limit])? {
            let id = row.text(0)?;
            // A message may have 16 MiB, so long ones are fetched only if there is room.
            let long = |_| {
                self.tx
                    .first("SELECT body FROM inbox WHERE id = $1", args![&id])?
                    .map_or(Ok(String::new()), |body| body.text(0))
            };
            let text = row.text(3).or_else(long)?;
            bytes += text.len();
            entries.push(Entry { id, position: row.int(1)?, task_id: row.text(2)?, text });
            if bytes > PAGE_BYTES {
                break;
            }
        }
        Ok(entries)
    }

    /// The task ids of an owner's entries of one sort; a message has an empty one.
    pub fn inbox_tasks(&mut self, session: &SessionKey, owner: &str, sort: Sort) -> Result<Vec<String>> {
        let sql = "SELECT task FROM inbox WHERE session = $1 AND owner = $2 AND sort = $3 ORDER BY seq LIMIT 1000";
        self.tx.query(sql, args![session.as_str(), owner, sort as i64])?.iter().map(|row| row.text(0)).collect()
    }

    pub fn acknowledge_through(&mut self, session: &SessionKey, owner: &str, position: i64) -> Result<()> {
        let sql = "DELETE FROM inbox WHERE session = $1 AND owner = $2 AND seq <= $3";
        self.tx.execute(sql, args![session.as_str(), owner, position]).map(drop)
    }

    /// Acknowledges through `position` and reads on from there. Most steps find no mail, which takes one query.
    pub fn advance_inbox(&mut self, session: &SessionKey, owner: &str, position: i64) -> Result<Vec<Entry>> {
        let sql = "SELECT seq FROM inbox WHERE session = $1 AND owner = $2 LIMIT 1";
        if self.tx.first(sql, args![session.as_str(), owner])?.is_none() {
            return Ok(Vec::new());
        }
        self.acknowledge_through(session, owner, position)?;
        self.read_inbox(session, owner, position, PAGE)
    }

    /// For the host. A notification's id finds it in any session of the tenant, as a task's does.
    pub fn acknowledge(&mut self, session: &SessionKey, id: &str) -> Result<()> {
        if let Some(through) = id.strip_prefix(REMINDER_PREFIX).and_then(|through| through.parse().ok()) {
            return self.acknowledge_reminder(session, through);
        }
        let sql = "DELETE FROM inbox WHERE id = $1 AND owner = '' AND substr(session, 1, length($2)) = $2";
        self.tx.execute(sql, args![id, &format!("{}/", session.tenant())]).map(drop)
    }

    pub(super) fn withdraw(&mut self, row: &TaskRow) -> Result<()> {
        self.tx.execute("DELETE FROM inbox WHERE id = $1", args![&ending_id(row)]).map(drop)
    }

    /// The owner is being given this ending in a reply, so it must not be notified too.
    pub fn hand_over(&mut self, task_id: &str) -> Result<()> {
        let Some(mut row) = self.find_task(task_id)? else { return Ok(()) };
        self.withdraw(&row)?;
        if row.life.is_background() || std::mem::replace(&mut row.facts.handed_over, true) {
            return Ok(());
        }
        self.apply_and_save(row, Event::CallerBack).map(drop)
    }

    /// The reminder's id, and the tasks that a returning host has not yet been told about.
    pub fn restore_reminder(&mut self, session: &SessionKey) -> Result<(String, Vec<TaskRow>)> {
        let known = self.session_or_default(session)?;
        let mut rows = self.unfinished(session, i64::MAX)?;
        rows.extend(
            self.owned_by(session, "")?
                .into_iter()
                .filter(|row| row.seq > known.reminded_through && row.life.is_running()),
        );
        let through = rows.iter().map(|row| row.seq).fold(known.position, i64::max);
        Ok((if rows.is_empty() { String::new() } else { format!("{REMINDER_PREFIX}{through}") }, rows))
    }

    /// The lost and cut-short tasks in the host's inbox, up to a position.
    fn unfinished(&mut self, session: &SessionKey, through: i64) -> Result<Vec<TaskRow>> {
        let condition = "id IN (SELECT task FROM inbox WHERE session = $1 AND owner = '' AND seq <= $2 \
                         AND (sort = 2 OR id LIKE '%:lost' OR id LIKE '%:killed')) ORDER BY seq";
        let mut rows = self.tasks_where(condition, args![session.as_str(), through])?;
        rows.retain(|row| {
            row.life.ending().is_some_and(|ending| ending.status == Status::Lost || ending.cause.by.cuts_short())
        });
        Ok(rows)
    }

    fn acknowledge_reminder(&mut self, key: &SessionKey, through: i64) -> Result<()> {
        let Some(mut session) = self.find_session(key)? else { return Ok(()) };
        session.reminded_through = session.reminded_through.max(through);
        self.save_session(key, &session)?;
        self.unfinished(key, through)?.iter().try_for_each(|row| self.withdraw(row))
    }
}
