//! The coordinator: the only public address, and the owner of sessions, task status, inboxes and tools.
//!
//! A call passes through `api` (who is asking), `calls` (checking and waiting) and `ledger` (one transaction),
//! which asks `lifecycle` what happens next.

mod api;
mod caller;
mod calls;
mod checks;
mod hub;
mod kinds;
mod ledger;
mod lifecycle;
mod listen;
mod notices;
mod peers;
mod timers;
mod tools;

use std::sync::Arc;

pub use listen::bind_tcp;
use sidework_serving::Setup;
use sidework_settings::Settings;
use sidework_store::{Location, Store};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use crate::{
    hub::Hub,
    peers::{Runner, Subagents},
};

struct Coordinator {
    settings: Settings,
    store: Store,
    hub: Hub,
    runner: Runner,
    subagents: Subagents,
    /// A shutdown has been carried out.
    finished: Notify,
}

/// Serves until it is told to shut down, by a call or by SIGUSR1.
pub async fn run(setup: Setup, tcp: Option<std::net::TcpListener>) -> anyhow::Result<()> {
    let mut shutdown_signal = signal(SignalKind::user_defined1())?;
    let _lock = setup.state.lock("coordinator")?;
    sidework_serving::raise_file_limit()?;
    tools::check_disabled(&setup.settings)?;
    let location = Location::choose(&setup.settings.store.url, setup.state.path(), "coordinator");
    let coordinator = Arc::new(Coordinator {
        settings: setup.settings.clone(),
        store: Store::open(location, ledger::schema::MIGRATIONS).await?,
        hub: Hub::new(),
        runner: Runner::new(&setup.state),
        subagents: Subagents::new(&setup.state),
        finished: Notify::new(),
    });
    coordinator.transact(|ledger| ledger.recover()).await?;
    tokio::spawn(peers::supervise(coordinator.clone()));
    tokio::spawn(timers::run(coordinator.clone()));
    let signalled = async {
        shutdown_signal.recv().await;
        calls::sessions::shut_down(&coordinator, false).await?;
        std::future::pending().await
    };
    tokio::select! {
        served = listen::serve(coordinator.clone(), setup, tcp) => served,
        failed = signalled => failed,
    }
}
