//! The coordinator: the only public address, and the owner of sessions, task status, inboxes and tools.
//!
//! A call passes through `api` (who is asking), `calls` (checking and waiting) and `ledger` (one transaction),
//! which asks `lifecycle` what happens next.

mod access;
mod activity;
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
mod observe;
mod peers;
mod replicas;
mod runners;
mod timers;
mod tools;

use std::sync::Arc;

pub use listen::bind_tcp;
use sidework_proto::id;
use sidework_serving::{Cluster, Peer, Setup};
use sidework_settings::Settings;
use sidework_store::Store;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use crate::{access::Tokens, hub::Hub, peers::Subagents, replicas::Replica, runners::Runners};

struct Coordinator {
    settings: Settings,
    store: Store,
    hub: Hub,
    tokens: Tokens,
    replica: Replica,
    cluster: Cluster,
    runners: Runners,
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
    let (settings, cluster) = (setup.settings.clone(), Cluster::new(&setup, Peer::Coordinator)?);
    let store = Store::open(setup.store("coordinator"), ledger::schema::MIGRATIONS).await?;
    let coordinator = Arc::new(Coordinator {
        hub: Hub::new(store.is_shared().then(|| settings.cluster.ping.millis())),
        tokens: Tokens::new(&setup.state.lasting("token", || id::unique() + &id::unique())?),
        replica: Replica::new(setup.state.lasting("coordinator-id", || id::draw("coordinator"))?),
        runners: Runners::default(),
        subagents: Subagents::new(cluster.dial(Peer::Subagent, &settings.cluster.subagents)?),
        finished: Notify::new(),
        settings,
        store,
        cluster,
    });
    replicas::start(&coordinator).await?;
    tokio::spawn(runners::follow_roster(coordinator.clone()));
    tokio::spawn(timers::run(coordinator.clone()));
    let signalled = async {
        shutdown_signal.recv().await;
        calls::shutdown::shut_down(&coordinator, false).await?;
        std::future::pending().await
    };
    tokio::select! {
        served = listen::serve(coordinator.clone(), setup, tcp) => served,
        failed = signalled => failed,
    }
}
