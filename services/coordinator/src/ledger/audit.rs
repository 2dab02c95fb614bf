//! Who did what, written in the transaction that does it. An entry outlasts its task.

use prost::Message;
use sidework_proto::{
    Result,
    time::{self, Millis},
    v1::AuditEntry,
};
use sidework_store::args;

use super::{Ledger, decode, sessions::SessionKey, stamp};

impl Ledger<'_, '_> {
    pub fn audit(&mut self, session: &SessionKey, action: &str, subject: &str, detail: &str) -> Result<()> {
        self.audit_as(self.who.clone().as_deref().unwrap_or_default(), session, action, subject, detail)
    }

    /// For what belongs to no session.
    pub fn audit_in(&mut self, tenant: &str, action: &str, subject: &str, detail: &str) -> Result<()> {
        self.audit(&SessionKey::stored(format!("{tenant}/")), action, subject, detail)
    }

    pub fn audit_as(
        &mut self,
        who: &str,
        session: &SessionKey,
        action: &str,
        subject: &str,
        detail: &str,
    ) -> Result<()> {
        let entry = AuditEntry {
            at: Some(time::timestamp(self.now)),
            who: who.into(),
            action: action.into(),
            subject: subject.into(),
            session_id: session.id().into(),
            detail: sidework_output::prefix(detail, 256).into(),
        };
        let (tenant, body) = (session.tenant(), entry.encode_to_vec());
        let sql = "INSERT INTO audit (tenant, seq, body) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        // Another replica may have drawn the same microsecond.
        while self.tx.execute(sql, args![tenant, stamp(), &body])? == 0 {}
        Ok(())
    }

    /// Deletes a batch of each tenant's expired entries. Returns when the oldest that is left expires.
    pub fn expire_audit(&mut self) -> Result<Millis> {
        self.tx.lock("old audit entries")?;
        let (mut tenant, mut oldest) = (String::new(), self.now);
        let next = "SELECT tenant FROM audit WHERE tenant > $1 ORDER BY tenant LIMIT 1";
        let expire = "DELETE FROM audit WHERE tenant = $1 AND seq <= \
                      (SELECT max(seq) FROM (SELECT seq FROM audit WHERE tenant = $1 AND seq < $2 ORDER BY seq LIMIT 1000) AS old)";
        let first = "SELECT seq FROM audit WHERE tenant = $1 ORDER BY seq LIMIT 1";
        while let Some(row) = self.tx.first(next, args![&tenant])? {
            tenant = row.text(0)?;
            self.tx.execute(expire, args![&tenant, self.oldest_audited()])?;
            if let Some(row) = self.tx.first(first, args![&tenant])? {
                oldest = oldest.min(row.int(0)?.div_euclid(1000) + 1);
            }
        }
        Ok(oldest + self.settings.audit.retention.millis())
    }

    fn oldest_audited(&self) -> i64 {
        (self.now - self.settings.audit.retention.millis()) * 1000
    }

    /// Newest first, each with its place.
    pub fn list_audit(&mut self, tenant: &str, before: i64, limit: i64) -> Result<Vec<(i64, AuditEntry)>> {
        let sql = "SELECT seq, body FROM audit WHERE tenant = $1 AND seq < $2 AND seq >= $3 ORDER BY seq DESC LIMIT $4";
        let rows = self.tx.query(sql, args![tenant, before, self.oldest_audited(), limit])?;
        rows.iter().map(|row| Ok((row.int(0)?, decode(row.bytes(1)?)?))).collect()
    }
}
