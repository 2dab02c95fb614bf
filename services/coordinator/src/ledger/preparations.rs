//! Agents and runs whose pin, script or worktree may exist while their task does not yet. A row comes before any of
//! those and goes with the admission, so whatever a crash leaves in between is found and removed.

use sidework_proto::{Result, fail, time::Millis};
use sidework_store::args;

use super::Ledger;

/// More than all the steps of a start can take.
const LONGEST: Millis = 900_000;

pub struct Abandoned {
    pub id: String,
    /// The runner that may have a worktree for it, and the folder that it was made from. Both are empty if none was asked for.
    pub runner: String,
    pub origin: String,
}

impl Ledger<'_, '_> {
    pub fn begin_preparation(&mut self, id: &str) -> Result<()> {
        self.set_alarm(Some(self.now + LONGEST));
        self.tx
            .execute("INSERT INTO preparations (id, wake_at) VALUES ($1, $2)", args![id, self.now + LONGEST])
            .map(drop)
    }

    pub fn expect_worktree(&mut self, id: &str, runner: &str, origin: &str) -> Result<()> {
        let sql = "UPDATE preparations SET runner = $2, origin = $3 WHERE id = $1";
        self.tx.execute(sql, args![id, runner, origin]).map(drop)
    }

    /// For the transaction that stores the task. Of this and `abandon_preparation`, only the first succeeds.
    pub fn complete_preparation(&mut self, id: &str) -> Result<()> {
        if self.tx.execute("DELETE FROM preparations WHERE id = $1 AND abandoned = 0", args![id])? == 0 {
            fail!(Unavailable, "this start took so long that it was given up; try again");
        }
        Ok(())
    }

    /// `None` if its task was stored after all. Otherwise it comes due again after `retry`, until it is forgotten.
    pub fn abandon_preparation(&mut self, id: String, retry: Millis) -> Result<Option<Abandoned>> {
        self.set_alarm(Some(self.now + retry));
        let sql = "UPDATE preparations SET abandoned = 1, wake_at = $2 WHERE id = $1";
        self.tx.execute(sql, args![&id, self.now + retry])?;
        let row = self.tx.first("SELECT runner, origin FROM preparations WHERE id = $1", args![&id])?;
        row.map(|row| Ok(Abandoned { id, runner: row.text(0)?, origin: row.text(1)? })).transpose()
    }

    pub fn forget_preparation(&mut self, id: &str) -> Result<()> {
        self.tx.execute("DELETE FROM preparations WHERE id = $1", args![id]).map(drop)
    }
}
