//! `sidework serve`, with or without the name of one service.

use std::{io::Write, os::fd::AsFd, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use sidework_proto::transport::SINGLE_SERVICE;
use sidework_serving::{Setup, StateDir};
use sidework_settings::{Settings, Source};

use crate::supervise;

#[derive(Args)]
pub struct Serve {
    /// Run only this service; its exit leaves the tasks running
    service: Option<Service>,
    /// The TCP address, or `none` for the socket alone [default: 127.0.0.1:7433]
    #[arg(long, env = "SIDEWORK_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    /// The settings file [default: ~/.config/sidework/config.toml, if it exists]
    #[arg(long, env = "SIDEWORK_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Started by the launcher: stdin is the TCP listener if there is one, and stdout hears when the service is ready.
    #[arg(long, hide = true)]
    supervised: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Service {
    Coordinator,
    Runner,
    Subagent,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Service::Coordinator => "coordinator",
            Service::Runner => "runner",
            Service::Subagent => "subagent",
        }
    }
}

impl Serve {
    pub async fn run(self, state_dir: PathBuf) -> Result<()> {
        // Started through /proc/self/exe, it would otherwise be listed as `exe`.
        nix::sys::prctl::set_name(c"sidework")?;
        let source = Source { file: self.config.map(std::path::absolute).transpose()? };
        // A mistake made in the file since the launcher read it must not keep a service from restarting.
        let mut settings = match std::env::var(supervise::SNAPSHOT) {
            Ok(snapshot) if self.supervised => Settings::from_snapshot(&snapshot)?,
            _ => source.load()?,
        };
        settings.server.listen = self.listen.unwrap_or(settings.server.listen);
        sidework_serving::init_logging(settings.log.format);
        let state = StateDir::open(&state_dir)?;
        let Some(service) = self.service else { return supervise::run(state, source, settings).await };
        if !self.supervised {
            std::fs::File::create(state.join(SINGLE_SERVICE)).context("cannot write in the state folder")?;
        }
        sidework_serving::traces::start(&settings.traces.endpoint, service.name())?;

        let tcp = match (service, self.supervised, settings.server.listen.as_str()) {
            (Service::Coordinator, false, _) => sidework_coordinator::bind_tcp(&settings.server)?,
            (Service::Coordinator, true, address) if address != "none" => {
                Some(std::io::stdin().as_fd().try_clone_to_owned()?.into())
            }
            _ => None,
        };
        let ready = Box::new(move || match self.supervised {
            true => drop(std::io::stdout().write_all(b"\n")),
            false => tracing::info!("the {} is serving", service.name()),
        });
        let setup = Setup { state, source, settings, ready };
        match service {
            Service::Coordinator => sidework_coordinator::run(setup, tcp).await,
            Service::Runner => sidework_process_runner::run(setup).await,
            Service::Subagent => sidework_subagent::run(setup).await,
        }
    }
}
