//! What one tenant may hold at once, and spend in a day.

use sidework_proto::{Result, fail};
use sidework_settings::{Count, Quotas};
use sidework_store::args;

use super::Ledger;
use crate::kinds;

const DAY: i64 = 86_400_000;

impl Ledger<'_, '_> {
    /// Locks the tenant, which is done only after its session.
    fn quotas(&mut self, tenant: &str) -> Result<Option<Quotas>> {
        self.settings.quotas(tenant).map(|quotas| self.tx.lock(&format!("tenant {tenant}")).map(|_| quotas)).transpose()
    }

    pub(super) fn check_task_quotas(&mut self, tenant: &str, kind: &str) -> Result<()> {
        let Some(quotas) = self.quotas(tenant)? else { return Ok(()) };
        let active = "SELECT count(*) FROM tasks WHERE shelf = 0 AND tenant = $1";
        check(
            tenant,
            self.tx.int(active, args![tenant])?,
            quotas.max_tasks,
            "max_tasks",
            "wait for a task, or stop one",
        )?;
        if kind == kinds::AGENT {
            let turns = self.tx.int(&format!("{active} AND kind = $2"), args![tenant, kind])?;
            check(tenant, turns, quotas.max_agents, "max_agents", "wait for an agent to finish")?;
            let spent = self
                .tx
                .int("SELECT tokens FROM spending WHERE tenant = $1 AND day = $2", args![tenant, self.now / DAY])?;
            check(tenant, spent, quotas.max_daily_tokens, "max_daily_tokens", "it begins again at midnight UTC")?;
        }
        Ok(())
    }

    pub(super) fn check_session_quota(&mut self, tenant: &str) -> Result<()> {
        let Some(quotas) = self.quotas(tenant)? else { return Ok(()) };
        let open = self.tx.int("SELECT count(*) FROM sessions WHERE open_in = $1", args![tenant])?;
        check(tenant, open, quotas.max_sessions, "max_sessions", "close a session")
    }

    pub(super) fn spend(&mut self, tenant: &str, tokens: i64) -> Result<()> {
        if tokens > 0 && self.settings.quotas(tenant).is_some() {
            let sql = "INSERT INTO spending (tenant, day, tokens) VALUES ($1, $2, $3) ON CONFLICT (tenant) DO UPDATE \
                       SET tokens = $3 + CASE WHEN spending.day = $2 THEN spending.tokens ELSE 0 END, day = $2";
            self.tx.execute(sql, args![tenant, self.now / DAY, tokens])?;
        }
        Ok(())
    }
}

fn check(tenant: &str, used: i64, Count(limit): Count, key: &str, advice: &str) -> Result<()> {
    if used >= limit {
        fail!(QuotaExceeded, "the tenant has reached its quota of {limit} (tenants.{tenant}.{key}); {advice}");
    }
    Ok(())
}
