//! Finding the server, and starting a local one on demand.

use std::{
    fs::{DirBuilder, File},
    io::{Read, Seek, SeekFrom},
    os::unix::{fs::DirBuilderExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use sidework_proto::{
    Reason, Result,
    error::root_cause,
    fail,
    transport::{SINGLE_SERVICE, connect_unix, tuned, unix_channel_from},
};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::Client;

const SOCKET: &str = "sidework.sock";
const CONNECTING: Duration = Duration::from_secs(10);
const STARTUP: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub enum Target {
    /// The socket in a state folder.
    Local(PathBuf),
    Remote {
        address: String,
        token: String,
    },
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Pings find a server that froze or vanished in the middle of a call.
fn watchful(endpoint: Endpoint) -> Endpoint {
    tuned(endpoint).http2_keep_alive_interval(Duration::from_secs(30))
}

/// `SIDEWORK_STATE_DIR`, or `sidework` in the user's state folder.
pub fn default_state_dir() -> PathBuf {
    let states = || {
        variable("XDG_STATE_HOME")
            .map_or_else(|| std::env::home_dir().unwrap_or_default().join(".local/state"), PathBuf::from)
    };
    variable("SIDEWORK_STATE_DIR").map_or_else(|| states().join("sidework"), PathBuf::from)
}

impl Target {
    /// `SIDEWORK_ADDR` with `SIDEWORK_TOKEN` if the first is set, and else the local server.
    pub fn from_env(state_dir: PathBuf) -> Target {
        match variable("SIDEWORK_ADDR") {
            Some(address) => Target::Remote { address, token: variable("SIDEWORK_TOKEN").unwrap_or_default() },
            None => Target::Local(state_dir),
        }
    }

    /// For when no server answers. A whole new one in a single service's folder would pass for the deployment.
    pub fn check_not_deployed(&self) -> Result<()> {
        match self {
            Target::Local(state_dir) if state_dir.join(SINGLE_SERVICE).exists() => fail!(
                Unavailable,
                "no coordinator answers in {}, which `sidework serve SERVICE` uses; start one, or set SIDEWORK_ADDR. \
                 A runner or a subagent service is ended with SIGTERM",
                state_dir.display()
            ),
            _ => Ok(()),
        }
    }
}

impl Client {
    /// Fails at once if nothing listens there.
    pub async fn connect(target: &Target) -> Result<Client> {
        match target {
            Target::Local(state_dir) => match connect_unix(&state_dir.join(SOCKET)).await {
                Ok(first) => Ok(Client::new(unix_channel_from(watchful, Some(first), state_dir.join(SOCKET)))),
                Err(error) => fail!(Unavailable, "no server answers in {}: {error}", state_dir.display()),
            },
            Target::Remote { address, token } => {
                let authority = variable("SIDEWORK_CA").map(PathBuf::from);
                Client::connect_remote(address, token, authority.as_deref()).await
            }
        }
    }

    /// An `https://` address is checked against the system's roots, and any address against `authority` if that
    /// PEM file is given.
    pub async fn connect_remote(address: &str, token: &str, authority: Option<&Path>) -> Result<Client> {
        let scheme = if authority.is_some() { "https" } else { "http" };
        let url = if address.contains("://") { address.into() } else { format!("{scheme}://{address}") };
        let mut endpoint = Endpoint::from_shared(url)
            .map_err(|_| Reason::InvalidArgument.error(format_args!("{address:?} is not a host:port address")))?;
        let plaintext = endpoint.uri().scheme_str() != Some("https");
        if !plaintext {
            let unusable =
                |cause| Reason::InvalidArgument.error(format_args!("cannot load the certificate authority: {cause}"));
            let tls = ClientTlsConfig::new().timeout(CONNECTING);
            let tls = match authority.map(|path| (path.display(), std::fs::read_to_string(path))) {
                Some((_, Ok(pem))) => tls.ca_certificate(Certificate::from_pem(pem.trim_start_matches('\u{feff}'))),
                Some((path, Err(error))) => return Err(unusable(format!("{path}: {error}"))),
                None => tls.with_native_roots(),
            };
            endpoint = endpoint.tls_config(tls).map_err(|error| unusable(root_cause(&error)))?;
        }
        let channel = watchful(endpoint).connect_timeout(CONNECTING).connect().await.map_err(|error| {
            Reason::Unavailable.error(format_args!("no server answers at {address}: {}", root_cause(&error)))
        })?;
        Client { plaintext, ..Client::new(channel) }.with_header("authorization", &format!("Bearer {}", token.trim()))
    }

    /// As `connect`, but where no local server runs it starts `program serve` in the background, socket only.
    pub async fn connect_or_start(target: &Target, program: &Path) -> Result<Client> {
        let connected = Client::connect(target).await;
        let (Err(_), Target::Local(state_dir)) = (&connected, target) else { return connected };
        target.check_not_deployed()?;
        let failed = |error: std::io::Error| {
            Reason::Unavailable.error(format_args!("cannot start a server in {}: {error}", state_dir.display()))
        };
        let mut log = spawn_server(state_dir, program).map_err(failed)?;
        let (began, mut said) = (Instant::now(), String::new());
        // If several clients start one at once, the others' servers give up and the winner's answers.
        let is_fatal = |line: &str| line.starts_with("sidework:") && !line.contains("already uses");
        let mut earlier = 0;
        // An error comes in several writes, so it counts only once the log has stopped growing.
        while began.elapsed() < STARTUP
            && !(said.len() == earlier && said.ends_with('\n') && said.lines().any(is_fatal))
        {
            if let Ok(client) = Client::connect(target).await
                && client.is_whole().await
            {
                return Ok(client);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
            earlier = said.len();
            let _ = log.read_to_string(&mut said);
        }
        fail!(Unavailable, "the server did not start: {}", said.trim())
    }

    /// Until all its services have met, a new server shows the tasks as its predecessor left them.
    async fn is_whole(&self) -> bool {
        let mut client = HealthClient::new(self.channel.clone());
        let health = tokio::time::timeout(CONNECTING, client.check(HealthCheckRequest::default())).await;
        matches!(health, Ok(Ok(health)) if health.get_ref().status() == ServingStatus::Serving)
    }
}

/// Returns the server's log from where this run's lines begin.
fn spawn_server(state_dir: &Path, program: &Path) -> std::io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    let (state_dir, log_path) = (state_dir.canonicalize()?, state_dir.join("server.log"));
    let log = File::options().append(true).create(true).open(&log_path)?;
    if log.metadata()?.len() > 8 << 20 {
        log.set_len(0)?;
    }
    let mut reader = File::open(log_path)?;
    reader.seek(SeekFrom::End(0))?;
    let mut command = Command::new(program);
    command
        .args(["serve", "--listen", "none", "--state-dir"])
        .arg(state_dir)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log);
    // The server must not depend on the folder of whoever happened to start it.
    command.current_dir(std::env::home_dir().filter(|home| home.is_dir()).unwrap_or("/".into()));
    if let Some(config) = variable("SIDEWORK_CONFIG") {
        command.env("SIDEWORK_CONFIG", std::path::absolute(config)?);
    }
    // The server is shared, so it must not be this process's child: some hosts end all of a tool's descendants.
    // SAFETY: the forked child has one thread, and makes only system calls before exec.
    unsafe {
        command.pre_exec(|| match nix::unistd::fork()? {
            nix::unistd::ForkResult::Parent { .. } => nix::libc::_exit(0),
            nix::unistd::ForkResult::Child => Ok(nix::unistd::setsid().map(drop)?),
        })
    };
    command.spawn()?.wait()?;
    Ok(reader)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_that_listens_and_never_answers_is_not_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        let _frozen = std::os::unix::net::UnixListener::bind(folder.path().join(SOCKET)).unwrap();
        let client = Client::connect(&Target::Local(folder.path().into())).await.unwrap();
        assert_eq!(tokio::time::timeout(STARTUP, client.is_whole()).await, Ok(false));
        let call = crate::call!(client.tasks.list_tasks(crate::v1::ListTasksRequest::default()));
        let gave_up = tokio::time::timeout(Duration::from_secs(120), call).await.unwrap();
        assert_eq!(gave_up.unwrap_err().reason, Reason::Unavailable);
    }
}
