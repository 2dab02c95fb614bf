//! Request ids, and the stored replies of calls that start no task.

use prost::Message;
use sha2::{Digest, Sha256};
use sidework_proto::{Result, fail};
use sidework_store::args;

use super::{Ledger, decode, sessions::SessionKey};
use crate::caller::Caller;

/// A request id within its session, and the request that it was used for.
#[derive(Clone)]
pub struct Key {
    pub(super) name: String,
    pub(super) digest: Vec<u8>,
}

impl Key {
    /// `request` must leave out whatever may differ between repeats.
    pub fn new(caller: &Caller, request_id: &str, request: &impl Message) -> Result<Option<Key>> {
        crate::checks::label("request_id", request_id)?;
        let digest = || Sha256::digest(request.encode_to_vec())[..16].to_vec();
        Ok((!request_id.is_empty()).then(|| Key { name: format!("{} {request_id}", caller.owner()), digest: digest() }))
    }

    /// For a second thing that one request does. No caller's id has a control character.
    pub fn part(&self, name: &str) -> Key {
        Key { name: format!("{}\n{name}", self.name), digest: self.digest.clone() }
    }

    /// Stands for it where there is little room. Another request under the same id must not pass for a repeat.
    pub fn number(&self, session: &SessionKey) -> u64 {
        let name = format!("{}\n{}", session.as_str(), self.name);
        let hash = Sha256::digest([name.as_bytes(), &self.digest[..]].concat());
        hash[..8].iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    pub(super) fn check(&self, first: &[u8]) -> Result<()> {
        if self.digest != first {
            fail!(RequestConflict, "this request_id was already used for a different request; send a fresh one");
        }
        Ok(())
    }
}

impl Ledger<'_, '_> {
    pub fn earlier_reply<M: Message + Default>(
        &mut self,
        session: &SessionKey,
        key: Option<&Key>,
    ) -> Result<Option<M>> {
        let Some(key) = key else { return Ok(None) };
        self.tx.lock(&format!("request {} {}", session.as_str(), key.name))?;
        let sql = "SELECT digest, body FROM replies WHERE session = $1 AND request = $2";
        let row = self.tx.first(sql, args![session.as_str(), &key.name])?;
        row.map(|row| key.check(row.bytes(0)?).and_then(|()| decode(row.bytes(1)?))).transpose()
    }

    pub fn remember_reply(&mut self, session: &SessionKey, key: Option<&Key>, reply: &impl Message) -> Result<()> {
        let Some(key) = key else { return Ok(()) };
        let expires_at = self.now + self.settings.tasks.retention.millis();
        let sql = "INSERT INTO replies (session, request, wake_at, digest, body) VALUES ($1, $2, $3, $4, $5) \
                   ON CONFLICT (session, request) DO UPDATE SET body = $5";
        self.tx.execute(sql, args![session.as_str(), &key.name, expires_at, &key.digest, &reply.encode_to_vec()])?;
        self.set_alarm(Some(expires_at));
        Ok(())
    }

    /// The reply to an earlier try, or else `None` with `unknown` noted as the reply until a better one is.
    pub fn begin_once<M: Message + Default>(
        &mut self,
        session: &SessionKey,
        key: Option<&Key>,
        unknown: &M,
    ) -> Result<Option<M>> {
        let earlier = self.earlier_reply(session, key)?;
        if earlier.is_none() {
            self.remember_reply(session, key, unknown)?;
        }
        Ok(earlier)
    }

    pub fn expire_replies(&mut self) -> Result<()> {
        let sql = "DELETE FROM replies WHERE (session, request) IN (SELECT session, request FROM replies WHERE wake_at <= $1 LIMIT 1000)";
        if self.tx.first("SELECT wake_at FROM replies WHERE wake_at <= $1 LIMIT 1", args![self.now])?.is_some() {
            self.tx.lock("old replies")?;
            self.tx.execute(sql, args![self.now])?;
        }
        Ok(())
    }
}
