//! The process-runner: the only service that runs commands and touches workspace files.
//!
//! It holds nothing that matters in memory. Keepers hold the commands and `tasks/` holds the facts, so a new
//! runner picks up wherever the last one died.

mod budget;
mod cgroup;
mod commands;
mod driver;
mod keepers;
mod launch;
mod mcp;
mod reading;
mod service;
mod sweep;
mod workspace;

use std::sync::Arc;

use anyhow::Context;
use sidework_proto::{
    runner::{
        Hello,
        mcp_service_server::{self, McpServiceServer},
        runner_service_server::{self, RunnerServiceServer},
        workspace_service_server::{self, WorkspaceServiceServer},
    },
    transport::MAX_MESSAGE,
};
use sidework_serving::Setup;
use sidework_taskdir::{KEEPERS, TASKS};
use tonic::service::Routes;

use crate::{budget::Budget, commands::Commands, keepers::Keepers, launch::Launcher, workspace::Workspaces};

/// Descriptors kept back from commands, so that status, output and stop still work when the runner is full.
const SPARE_FILES: u64 = 32;

pub async fn run(setup: Setup) -> anyhow::Result<()> {
    let _lock = setup.state.lock("runner")?;
    for folder in [TASKS, KEEPERS] {
        std::fs::create_dir_all(setup.state.join(folder)).context("cannot write in the state folder")?;
    }
    let file_limit = sidework_serving::raise_file_limit()?;
    // Unlike `current_dir`, this still answers if the folder has been deleted, and only starts that need it fail.
    let own_folder = std::fs::read_link("/proc/self/cwd").context("sidework needs Linux with /proc mounted")?;
    let hello = Hello {
        runner_id: setup.state.lasting("runner-id", || sidework_proto::id::draw("runner"))?,
        boot_id: sidework_proctree::boot_id()?,
        workspace: own_folder.to_string_lossy().into(),
    };
    let capacity = (setup.settings.runner.capacity.0 as u64).min(file_limit.1.saturating_sub(SPARE_FILES));
    let commands = Arc::new(Commands {
        tasks: setup.state.join(TASKS),
        launcher: Launcher::new(&setup.settings, &hello.boot_id),
        keepers: Keepers::new(setup.state.path(), file_limit),
        budget: Budget::new(&setup.settings.output),
        capacity: capacity as usize,
        hello,
        live: Default::default(),
        coordinator: Default::default(),
    });
    commands.keepers.warm_up().await;
    tokio::spawn(budget::enforce(commands.clone()));

    let mcp_servers = mcp::McpServers::new(own_folder.clone(), &setup.settings);
    let workspaces = Workspaces::new(own_folder, &setup);
    let routes = Routes::new(RunnerServiceServer::from_arc(commands).max_decoding_message_size(MAX_MESSAGE))
        .add_service(McpServiceServer::new(mcp_servers).max_decoding_message_size(MAX_MESSAGE))
        .add_service(WorkspaceServiceServer::new(workspaces).max_decoding_message_size(MAX_MESSAGE));
    let services =
        [mcp_service_server::SERVICE_NAME, runner_service_server::SERVICE_NAME, workspace_service_server::SERVICE_NAME];
    sidework_serving::serve_internal(setup, "runner", routes, &services).await
}
