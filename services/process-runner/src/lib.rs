//! The process-runner: the only service that runs commands and touches workspace files.
//!
//! It holds nothing that matters in memory. Keepers hold the commands and `commands/` holds the facts, so a new
//! runner picks up wherever the last one died.

mod budget;
mod cgroup;
mod commands;
mod coordinators;
mod driver;
mod keepers;
mod launch;
mod mcp;
mod reading;
mod service;
mod sweep;
mod user;
mod workspace;

use std::sync::Arc;

use anyhow::Context;
use sidework_proto::{
    runner::{
        Hello, JoinRequest,
        mcp_service_server::{self, McpServiceServer},
        runner_service_server::{self, RunnerServiceServer},
        workspace_service_server::{self, WorkspaceServiceServer},
    },
    transport::MAX_MESSAGE,
};
use sidework_serving::{Cluster, Internal, Peer, Setup};
use sidework_taskdir::{KEEPERS, prepare_folder};
use tonic::service::Routes;

use crate::{
    budget::Budget, commands::Commands, keepers::Keepers, launch::Launcher, user::WorkUser, workspace::Workspaces,
};

/// Descriptors kept back from commands, so that status, output and stop still work when the runner is full.
const SPARE_FILES: u64 = 32;

pub async fn run(setup: Setup) -> anyhow::Result<()> {
    let _lock = setup.state.lock("runner")?;
    let folder = std::fs::create_dir_all(setup.state.join(KEEPERS))
        .and_then(|()| prepare_folder(setup.state.path()))
        .context("cannot write in the state folder")?;
    let file_limit = sidework_serving::raise_file_limit()?;
    // Unlike `current_dir`, this still answers if the folder has been deleted, and only starts that need it fail.
    let own_folder = std::fs::read_link("/proc/self/cwd").context("sidework needs Linux with /proc mounted")?;
    let (settings, user) = (&setup.settings, WorkUser::adopt(&setup.settings, &own_folder)?);
    let capacity = (settings.runner.capacity.0 as u64).min(file_limit.1.saturating_sub(SPARE_FILES));
    let hello = Hello {
        runner_id: setup.state.lasting("runner-id", || sidework_proto::id::draw("runner"))?,
        boot_id: sidework_proctree::boot_id()? + &setup.state.restoration(),
        workspace: own_folder.to_string_lossy().into(),
        tenant: settings.runner.tenant.clone(),
        labels: settings.runner.label_map(),
        capacity: capacity.try_into().unwrap_or(i32::MAX),
        mcp_servers: settings.mcp_servers.keys().cloned().collect(),
    };
    let (cluster, coordinators) = (Cluster::new(&setup, Peer::Runner(&hello.tenant))?, &settings.cluster.coordinators);
    let tcp =
        (!coordinators.is_empty()).then(|| cluster.listen("runner.listen", &settings.runner.listen)).transpose()?;
    let address = match &tcp {
        Some((_, listener)) if settings.runner.advertise.is_empty() => match listener.local_addr()? {
            address if address.ip().is_unspecified() => format!(":{}", address.port()),
            address => address.to_string(),
        },
        _ => settings.runner.advertise.clone(),
    };
    let commands = Arc::new(Commands {
        folder,
        launcher: Launcher::new(settings, &hello.boot_id, user.clone()),
        keepers: Keepers::new(setup.state.path(), file_limit),
        budget: Budget::new(&settings.output),
        hello: hello.clone(),
        live: Default::default(),
        coordinators: Default::default(),
        deleted: Default::default(),
    });
    commands.keepers.warm_up().await;
    tokio::spawn(budget::enforce(commands.clone()));

    let mcp_servers = mcp::McpServers::new(own_folder.clone(), settings, user.clone());
    let workspaces = Workspaces::new(own_folder, &setup, user);
    let routes = Routes::new(RunnerServiceServer::from_arc(commands.clone()).max_decoding_message_size(MAX_MESSAGE))
        .add_service(McpServiceServer::new(mcp_servers).max_decoding_message_size(MAX_MESSAGE))
        .add_service(WorkspaceServiceServer::new(workspaces).max_decoding_message_size(MAX_MESSAGE));
    let services = &[
        mcp_service_server::SERVICE_NAME,
        runner_service_server::SERVICE_NAME,
        workspace_service_server::SERVICE_NAME,
    ];
    let (channel, join) = (cluster.dial(Peer::Coordinator, coordinators)?, JoinRequest { hello: Some(hello), address });
    let joining = commands.coordinators.keep_joined(channel, join, settings.cluster.ping.0);
    Internal { routes, services, tcp, serving: commands.coordinators.any.subscribe() }
        .serve(setup, "runner", joining)
        .await
}
