//! The subagent service: model loops, definitions, transcripts, pins, the resume gate and workflow scripts.
//!
//! It alone holds provider keys, and it never reaches a runner. It is a worker like any other: it claims tasks
//! from the coordinator and calls the same tools as a host.

mod acp;
mod checks;
mod claim;
mod definitions;
mod gate;
mod pin;
mod providers;
mod records;
mod routes;
mod service;
mod transcript;
mod turn;
mod workflow;

use std::{sync::Arc, time::Duration};

use sidework_client::Client;
use sidework_proto::{
    subagent::subagent_service_server::{SERVICE_NAME, SubagentServiceServer},
    transport::MAX_MESSAGE,
};
use sidework_serving::{Cluster, Internal, Peer, Setup};
use sidework_settings::Source;

use tonic::service::Routes;

pub use workflow::{INTERPRETER_NAME, run_interpreter};

use crate::{providers::Http, records::Records};

struct Service {
    /// Read afresh for each start, resume and turn.
    settings: Source,
    records: Records,
    coordinator: Client,
    http: Http,
    /// The gate reads a pin and writes it back.
    gate: tokio::sync::Mutex<()>,
}

pub async fn run(setup: Setup) -> anyhow::Result<()> {
    // Keeps the keys in this process's memory and environment from other processes of the same user.
    nix::sys::prctl::set_dumpable(false)?;
    let _lock = setup.state.lock("subagent")?;
    sidework_serving::raise_file_limit()?;
    let (cluster, coordinators) = (Cluster::new(&setup, Peer::Subagent)?, &setup.settings.cluster.coordinators);
    let tcp = (!coordinators.is_empty())
        .then(|| cluster.listen("subagents.listen", &setup.settings.subagents.listen))
        .transpose()?;
    let service = Arc::new(Service {
        settings: setup.source.clone(),
        records: Records::open(setup.store("subagent")).await?,
        coordinator: Client::new(cluster.dial(Peer::Coordinator, coordinators)?).with_patience(Duration::MAX),
        http: Http::default(),
        gate: Default::default(),
    });
    let worker_id = setup.state.lasting("subagent-id", || sidework_proto::id::draw("worker"))?;
    let work = claim::work(service.clone(), worker_id);
    let routes = Routes::new(SubagentServiceServer::from_arc(service).max_decoding_message_size(MAX_MESSAGE));
    Internal { routes, services: &[SERVICE_NAME], tcp, serving: tokio::sync::watch::channel(true).1 }
        .serve(setup, "subagent", work)
        .await
}
