//! The launcher: runs the three services as its children, and restarts any that dies.

use std::{
    net::TcpListener,
    os::fd::OwnedFd,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::{prctl, signal::Signal},
    unistd::{Pid, getpid, getppid, setsid},
};
use sidework_serving::StateDir;
use sidework_settings::{Settings, Source};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::serve::Service;

/// A service that dies at once is restarted no more often than this.
const RESTART_PAUSE: Duration = Duration::from_millis(200);

/// A second signal this soon is the first again: `timeout` sends it to both the process and its group.
const ECHO: Duration = Duration::from_millis(100);

/// The variable in which a service gets the settings that the launcher started with.
pub const SNAPSHOT: &str = "SIDEWORK_SNAPSHOT";

struct Launcher {
    state: StateDir,
    source: Source,
    settings: Settings,
    /// Held here, so that callers queue instead of being refused while the coordinator restarts.
    tcp: Option<TcpListener>,
    ready: watch::Sender<usize>,
    /// It has been asked to shut down.
    leaving: watch::Sender<bool>,
}

pub async fn run(state: StateDir, source: Source, settings: Settings) -> Result<()> {
    // Its environment holds the provider keys.
    prctl::set_dumpable(false)?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let _lock = state.lock("server")?;
    let _ = std::fs::remove_file(state.join(sidework_proto::transport::SINGLE_SERVICE));
    let tcp = sidework_coordinator::bind_tcp(&settings.server)?;
    let address =
        tcp.as_ref().map(TcpListener::local_addr).transpose()?.map_or("none".into(), |address| address.to_string());
    let launcher =
        Launcher { state, source, settings, tcp, ready: watch::Sender::new(0), leaving: watch::Sender::new(false) };
    let announce = async {
        let _ = launcher.ready.subscribe().wait_for(|count| *count == 3).await;
        tracing::info!(state = %launcher.state.path().display(), listen = %address, "sidework is serving");
        std::future::pending().await
    };
    let relay_signals = async {
        let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        signalled().await;
        launcher.leaving.send_replace(true);
        let first = Instant::now();
        while first.elapsed() < ECHO {
            signalled().await;
        }
        // The stops are stored, and the next server will see them through.
        tracing::warn!("leaving without waiting for the tasks to stop");
        Ok(())
    };
    // Leaving kills the services, which is how they always end: they keep nothing that matters in memory.
    tokio::select! {
        done = launcher.keep(Service::Coordinator) => done,
        done = launcher.keep(Service::Runner) => done,
        done = launcher.keep(Service::Subagent) => done,
        done = relay_signals => done,
        done = announce => done,
    }
}

impl Launcher {
    /// Returns when the coordinator has shut down, or when a service cannot start at all.
    async fn keep(&self, service: Service) -> Result<()> {
        let (name, mut ever_ready) = (service.name(), false);
        loop {
            let began = Instant::now();
            match self.live_once(service, &mut ever_ready).await {
                Ok(status) if status.success() && service == Service::Coordinator => return Ok(()),
                Ok(status) if !ever_ready && status.code().is_some() => {
                    bail!("the {name} could not start; its own message is above")
                }
                Err(error) if !ever_ready => return Err(error).with_context(|| format!("cannot start the {name}")),
                Ok(status) => tracing::warn!(%status, "restarting the {name}"),
                Err(error) => tracing::error!(%error, "cannot restart the {name}; trying again"),
            }
            tokio::time::sleep(RESTART_PAUSE.saturating_sub(began.elapsed())).await;
        }
    }

    async fn live_once(&self, service: Service, ever_ready: &mut bool) -> std::io::Result<std::process::ExitStatus> {
        let mut child = self.spawn(service)?;
        if let (Some(mut stdout), Some(pid)) = (child.stdout.take(), child.id())
            && stdout.read_u8().await.is_ok()
        {
            self.ready.send_modify(|count| *count += usize::from(!std::mem::replace(ever_ready, true)));
            let mut leaving = self.leaving.subscribe();
            tokio::select! {
                status = child.wait() => return status,
                // The child has not been reaped, so the pid is still its own.
                _ = leaving.wait_for(|leaving| *leaving), if service == Service::Coordinator => nix::sys::signal::kill(Pid::from_raw(pid as i32), Signal::SIGUSR1)?,
            }
        }
        child.wait().await
    }

    fn spawn(&self, service: Service) -> std::io::Result<Child> {
        // This names the running binary even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sidework").args(["serve", service.name(), "--supervised"]);
        command.env(SNAPSHOT, self.settings.snapshot()).env_remove("SIDEWORK_LISTEN");
        command.arg("--state-dir").arg(self.state.path());
        if let Some(file) = &self.source.file {
            command.arg("--config").arg(file);
        }
        for key in self.settings.key_variables().iter().filter(|_| service != Service::Subagent) {
            command.env_remove(key);
        }
        let listener =
            self.tcp.as_ref().filter(|_| service == Service::Coordinator).map(TcpListener::try_clone).transpose()?;
        command.stdin(listener.map_or(Stdio::null(), |listener| OwnedFd::from(listener).into())).stdout(Stdio::piped());
        command.kill_on_drop(true);
        let launcher = getpid();
        let set_apart = move || {
            // Ctrl-C must reach only the launcher, which stops the tasks first. The scheduler also shares the CPU
            // among sessions, and each command has one.
            setsid()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() == launcher { Ok(()) } else { Err(std::io::ErrorKind::BrokenPipe.into()) }
        };
        // SAFETY: these are bare system calls, which are allowed between fork and exec.
        unsafe { command.pre_exec(set_apart) }.spawn()
    }
}
