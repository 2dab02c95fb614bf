//! Finding the runner and the folder that a call's work belongs in.

use sidework_proto::Result;
use tokio::time::{Instant, timeout_at};

use crate::{
    caller::Caller,
    checks,
    ledger::{Ledger, sessions::SessionRow},
    peers::PATIENCE,
};

pub struct Site {
    pub runner: String,
    /// Relative if it is within the runner's own folder.
    pub folder: String,
    pub mcp_servers: Vec<String>,
    pub session: SessionRow,
}

impl Caller {
    /// For work that leaves something on the runner, so the session stays there from now on.
    pub async fn site(&self, cwd: &str) -> Result<Site> {
        self.find_site(cwd, true).await
    }

    /// For a look, which stores nothing.
    pub async fn glance(&self, cwd: &str) -> Result<Site> {
        self.find_site(cwd, false).await
    }

    /// Returns once the session has a runner to work on, or fails as a start would.
    pub async fn await_runner(&self) -> Result<()> {
        if !self.coordinator.runners.all_connected(self.session.tenant()) {
            Box::pin(self.glance("")).await?;
        }
        Ok(())
    }

    async fn find_site(&self, cwd: &str, settle: bool) -> Result<Site> {
        checks::text("cwd", cwd, checks::PATH)?;
        let find = move |ledger: &mut Ledger, caller: &Caller| {
            let key = &caller.session;
            let mut session = match ledger.find_session(key)? {
                None if settle => ledger.open_session(key, None, |_| {})?,
                found => found.unwrap_or_default(),
            };
            // Work that was kept alive in a closed session stays where it is.
            if !session.is_open() && caller.acting.is_none() {
                ledger.leave_unfit_runner(&mut session)?;
            }
            let link = if settle { ledger.place(key, &session)? } else { ledger.runners_for(key, &session)?.remove(0) };
            Ok((link, session))
        };
        let (link, session) = self.awaiting_runners(find).await?;
        let folder = self.folder(&session.session.workspace, cwd);
        Ok(Site { runner: link.id().into(), folder, mcp_servers: link.hello.mcp_servers.clone(), session })
    }

    /// Repeats a transaction that fails for want of a runner, each time that one connects.
    pub async fn awaiting_runners<T, F>(&self, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Ledger, &Caller) -> Result<T> + Clone + Send + 'static,
    {
        let (deadline, mut links) = (Instant::now() + PATIENCE, self.coordinator.runners.links.subscribe());
        loop {
            let result = self.transact(work.clone()).await;
            let waiting = result.as_ref().is_err_and(|error| error.is_transient());
            if !waiting || timeout_at(deadline, links.changed()).await.is_err() {
                return result;
            }
        }
    }
}
