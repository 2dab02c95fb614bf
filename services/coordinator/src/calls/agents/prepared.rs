//! The span of a start in which other services keep something for an agent or a run whose task is not yet stored.

use sidework_proto::Result;

use crate::{
    caller::Caller,
    calls::started::Started,
    ledger::{Ledger, task_row::TaskRow},
    peers::GLANCE,
    timers,
};

pub struct Prepared {
    caller: Caller,
    /// The agent's or the run's, under which its pin or its script is kept.
    pub id: String,
}

impl Prepared {
    pub async fn begin(caller: &Caller, id: String) -> Result<Prepared> {
        let prepared = Prepared { caller: caller.clone(), id: id.clone() };
        caller.coordinator.transact(move |ledger| ledger.begin_preparation(&id)).await.map(|()| prepared)
    }

    pub async fn expect_worktree(&self, runner: String, origin: String) -> Result<()> {
        let id = self.id.clone();
        self.caller.coordinator.transact(move |ledger| ledger.expect_worktree(&id, &runner, &origin)).await
    }

    /// As `Started::admit`.
    pub async fn admit<F>(&self, task_id: &str, admit: F) -> Result<Started>
    where
        F: FnOnce(&mut Ledger, &Caller) -> Result<TaskRow> + Send + 'static,
    {
        let id = self.id.clone();
        let admit = move |ledger: &mut Ledger, caller: &Caller| {
            let row = admit(ledger, caller)?;
            if row.actor() == id {
                ledger.complete_preparation(&id)?;
            }
            Ok(row)
        };
        Started::admit(&self.caller, task_id, admit).await
    }

    /// The caller waits for this only briefly, since the store that failed the start may hold it up too.
    pub async fn discard_unless_stored(self, outcome: &Result<Started>) {
        if !outcome.as_ref().is_ok_and(|started| started.watch.row.actor() == self.id) {
            let _ = tokio::time::timeout(GLANCE, tokio::spawn(timers::discard(self.caller.coordinator, self.id))).await;
        }
    }
}
