//! An orderly end, asked for by a call or a signal.

use std::{collections::HashSet, sync::Arc};

use sidework_proto::{
    Result,
    v1::{ShutdownRequest, ShutdownResponse},
};

use super::watch::await_gone;
use crate::{
    Coordinator,
    caller::Caller,
    lifecycle::{Actor, Cause},
};

pub async fn shutdown(caller: &Caller, request: ShutdownRequest) -> Result<ShutdownResponse> {
    let coordinator = caller.coordinator.clone();
    super::see_through(async move { shut_down(&coordinator, request.keep_tasks).await })
        .await
        .map(|()| ShutdownResponse {})
}

pub async fn shut_down(coordinator: &Arc<Coordinator>, keep_tasks: bool) -> Result<()> {
    coordinator.hub.begin_shutdown();
    let grace = coordinator.settings.tasks.kill_grace.millis();
    let stopped = async {
        let active =
            coordinator.transact(move |ledger| if keep_tasks { Ok(Vec::new()) } else { ledger.all_active() }).await?;
        let sessions: HashSet<_> = active.into_iter().map(|row| row.session).collect();
        let stop = |session| {
            let cause = Cause { by: Actor::Shutdown, reason: "the server was shut down".into(), quiet: false };
            coordinator.transact(move |ledger| ledger.cut_short(&session, cause, grace))
        };
        futures::future::try_join_all(sessions.into_iter().map(stop)).await.map(|stopped| stopped.concat())
    };
    let stopped = stopped.await;
    await_gone(coordinator, stopped.as_deref().unwrap_or_default(), grace).await;
    coordinator.finished.notify_one();
    stopped.map(drop)
}
