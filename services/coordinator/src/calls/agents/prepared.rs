//! What other services keep for an agent or a run before its task is stored, and removing that if it never is.

use std::time::Duration;

use sidework_proto::{
    Result,
    runner::{PruneWorktreeRequest, Worktree},
    subagent::ForgetRequest,
};
use sidework_serving::Backoff;
use tokio::{sync::watch, time::timeout};

use crate::{
    caller::Caller,
    calls::started::Started,
    ledger::{Ledger, task_row::TaskRow},
    peers::{GLANCE, LONG_WORK, ask_runner, ask_subagents},
};

/// How long a store may go on failing before what was prepared is left where it is.
const LONGEST_DISCARD: Duration = Duration::from_secs(900);

pub struct Prepared {
    caller: Caller,
    /// The agent's or the run's, under which its pin or its script is kept.
    pub id: String,
    /// With the id of its runner.
    pub worktree: Option<(String, Worktree)>,
    /// Has a receiver until the transaction that would store the task has run, which may be after its caller gave up.
    admission: watch::Sender<()>,
}

impl Prepared {
    pub fn new(caller: &Caller, id: String) -> Prepared {
        Prepared { caller: caller.clone(), id, worktree: None, admission: watch::Sender::new(()) }
    }

    /// As `Started::admit`.
    pub async fn admit<F>(&self, task_id: &str, admit: F) -> Result<Started>
    where
        F: FnOnce(&mut Ledger, &Caller) -> Result<TaskRow> + Send + 'static,
    {
        let pending = self.admission.subscribe();
        let admit = move |ledger: &mut Ledger, caller: &Caller| {
            let _pending = pending;
            admit(ledger, caller)
        };
        Started::admit(&self.caller, task_id, admit).await
    }

    /// The caller waits for this only briefly, since the store that failed the start may hold it up too.
    pub async fn discard_unless_stored(self, outcome: &Result<Started>) {
        let certain = Started::never_stored(outcome, |row| row.actor() == self.id);
        if outcome.is_ok() && !certain {
            return;
        }
        let discard = async move {
            let mut backoff = Backoff::default();
            while self.try_to_discard(certain).await.is_err() {
                backoff.pause().await;
            }
        };
        let _ = timeout(GLANCE, tokio::spawn(timeout(LONGEST_DISCARD, discard))).await;
    }

    async fn try_to_discard(&self, certain: bool) -> Result<()> {
        if !certain && self.was_stored().await? {
            return Ok(());
        }
        let coordinator = &self.caller.coordinator;
        ask_subagents!(coordinator, forget(ForgetRequest { id: self.id.clone() }))?;
        if let Some((runner, worktree)) = self.worktree.clone() {
            let request = PruneWorktreeRequest { worktree: Some(worktree) };
            let _ = ask_runner!(coordinator, &runner, workspace.prune_worktree(request), LONG_WORK);
        }
        Ok(())
    }

    async fn was_stored(&self) -> Result<bool> {
        self.admission.closed().await;
        let id = self.id.clone();
        let found = self.caller.transact(move |ledger, caller| {
            // The session's lock waits out a commit that is still under way.
            ledger.find_session(&caller.session)?;
            Ok(ledger.find_agent(&id)?.is_some() || ledger.peek_task(&id)?.is_some())
        });
        found.await
    }
}
