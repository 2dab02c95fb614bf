//! Which replicas are alive.

use sidework_proto::{Result, time::Millis};
use sidework_store::args;

use super::Ledger;

impl Ledger<'_, '_> {
    pub(super) fn is_alive(&mut self, replica: &str) -> Result<bool> {
        Ok(self.tx.first("SELECT id FROM replicas WHERE id = $1", args![replica])?.is_some())
    }

    /// Notes that this replica is alive, and removes those not seen since `dead_before` and its own predecessors.
    /// Says whether there were any, or whether it had been taken for dead itself.
    pub fn beat(&mut self, dead_before: Millis) -> Result<bool> {
        let replica = &self.coordinator.replica;
        self.tx.lock("replicas")?;
        let dead = "DELETE FROM replicas WHERE id <> $1 AND (home = $2 OR seen_at < $3)";
        let dead = self.tx.execute(dead, args![&replica.id, &replica.home, dead_before])? > 0;
        let unlisted =
            self.tx.execute("UPDATE replicas SET seen_at = $2 WHERE id = $1", args![&replica.id, self.now])? == 0;
        if unlisted {
            self.tx.execute(
                "INSERT INTO replicas (id, home, seen_at) VALUES ($1, $2, $3)",
                args![&replica.id, &replica.home, self.now],
            )?;
        }
        Ok(dead || unlisted)
    }
}
