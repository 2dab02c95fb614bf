//! The real binary, serving from a scratch folder.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use sidework_client::Client;
use sidework_proctree::Process;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{eventually, is_alive, signal};

pub fn binary() -> PathBuf {
    std::env::var_os("SIDEWORK_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_sidework").into()).into()
}

pub struct Server {
    /// Over loopback TCP, with the token.
    pub client: Client,
    pub address: String,
    pub root: PathBuf,
    pub state: PathBuf,
    pub env: Vec<(String, String)>,
    /// A shell line that runs before the server, in the process that becomes it.
    pub preamble: String,
    pub binary: PathBuf,
    /// Set if it serves TLS.
    pub authority: Option<PathBuf>,
    launcher: Option<Child>,
    _scratch: tempfile::TempDir,
}

impl Server {
    /// Not yet started. With `SIDEWORK_TEST_POSTGRES` it gets a database of its own there.
    pub fn prepare(settings: &str) -> Server {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let mut env = Vec::new();
        if let Ok(url) = std::env::var("SIDEWORK_TEST_POSTGRES") {
            let name = format!("test_{}", sidework_proto::id::unique());
            assert!(
                Command::new("psql")
                    .args([&url, "-qc", &format!("CREATE DATABASE {name}")])
                    .status()
                    .unwrap()
                    .success()
            );
            env.push(("SIDEWORK_STORE_URL".into(), format!("{}/{name}", url.rsplit_once('/').unwrap().0)));
        }
        let client = Client::new(sidework_proto::transport::unix_channel(root.join("nowhere")));
        let (state, address, preamble) = (root.join("state"), String::new(), String::new());
        let server = Server {
            client,
            address,
            root,
            state,
            env,
            preamble,
            binary: binary(),
            authority: None,
            launcher: None,
            _scratch: scratch,
        };
        for folder in ["work", "home", "crash"] {
            fs::create_dir(server.root.join(folder)).unwrap();
        }
        server.configure(settings);
        server
    }

    pub async fn start() -> Server {
        Server::with("").await
    }

    pub async fn with(settings: &str) -> Server {
        Server::prepare(settings).launched().await
    }

    pub async fn launched(mut self) -> Server {
        self.launch().await;
        self
    }

    pub fn store_url(&self) -> String {
        self.env.iter().find(|(name, _)| name == "SIDEWORK_STORE_URL").expect("set SIDEWORK_TEST_POSTGRES").1.clone()
    }

    pub fn configure(&self, settings: &str) {
        fs::write(self.root.join("config.toml"), settings).unwrap();
    }

    /// The binary with only this server's environment, in its workspace.
    pub fn command(&self) -> Command {
        self.environ(Command::new(&self.binary))
    }

    pub fn environ(&self, mut command: Command) -> Command {
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.root.join("home"));
        command.env("SIDEWORK_STATE_DIR", &self.state).env("SIDEWORK_CONFIG", self.root.join("config.toml"));
        command.env("SIDEWORK_CRASH_DIR", self.root.join("crash")).envs(self.env.iter().cloned());
        command.current_dir(self.work("")).stdin(Stdio::null());
        command
    }

    pub async fn cli(&self, arguments: &[&str]) -> (i32, String, String) {
        let Output { status, stdout, stderr } =
            tokio::process::Command::from(self.command()).args(arguments).output().await.unwrap();
        (status.code().unwrap(), String::from_utf8_lossy(&stdout).into(), String::from_utf8_lossy(&stderr).into())
    }

    pub async fn launch(&mut self) {
        let log = fs::File::create(self.root.join("server.log")).unwrap();
        let mut command = self.environ(Command::new("bash"));
        command.arg("-c").arg(format!("{}\nexec \"$0\" serve --listen 127.0.0.1:0", self.preamble)).arg(&self.binary);
        self.launcher = Some(command.stdout(Stdio::null()).stderr(log).spawn().unwrap());
        let log =
            eventually(async || self.log(), |log| log.contains("sidework is serving") || log.contains("sidework: "))
                .await;
        self.address =
            log.split_once("listen=").unwrap_or_else(|| panic!("{log}")).1.split_whitespace().next().unwrap().into();
        let token = fs::read_to_string(self.state.join("token")).unwrap();
        self.client = Client::connect_remote(&self.address, &token, self.authority.as_deref()).await.unwrap();
        self.healthy().await;
    }

    pub async fn healthy(&self) {
        let channel = sidework_proto::transport::unix_channel(self.state.join("sidework.sock"));
        let check = async || {
            HealthClient::new(channel.clone())
                .check(HealthCheckRequest::default())
                .await
                .map(|health| health.into_inner().status())
        };
        eventually(check, |status| matches!(status, Ok(ServingStatus::Serving))).await.unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.root.join("server.log")).unwrap_or_default()
    }

    pub fn work(&self, path: &str) -> PathBuf {
        self.root.join("work").join(path).components().collect()
    }

    pub fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.work(path).parent().unwrap()).unwrap();
        fs::write(self.work(path), text).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.work(path)).unwrap_or_default()
    }

    /// Waits for a command to write a pid there.
    pub async fn pid_in(&self, path: &str) -> i32 {
        eventually(async || self.read(path), |text| text.ends_with('\n')).await.trim().parse().unwrap()
    }

    pub fn launcher_pid(&self) -> i32 {
        self.launcher.as_ref().unwrap().id() as i32
    }

    pub fn service_pid(&self, service: &str) -> Option<i32> {
        let is_it = |process: &Process| {
            let arguments = fs::read_to_string(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
            process.parent == self.launcher_pid() && arguments.split('\0').nth(2) == Some(service)
        };
        sidework_proctree::descendants(self.launcher_pid()).into_iter().find(is_it).map(|process| process.pid)
    }

    /// `kill -9` of one service. Returns once the launcher has replaced it.
    pub async fn kill(&self, service: &str) {
        let pid = eventually(async || self.service_pid(service), Option::is_some).await;
        signal(pid.unwrap(), Signal::SIGKILL);
        eventually(async || self.service_pid(service), |now| now.is_some() && *now != pid).await;
    }

    /// `kill -9` of the launcher, which takes the services with it.
    pub async fn kill_all(&mut self) {
        let services: Vec<_> =
            ["coordinator", "runner", "subagent"].into_iter().filter_map(|name| self.service_pid(name)).collect();
        let mut launcher = self.launcher.take().unwrap();
        launcher.kill().and(launcher.wait()).unwrap();
        eventually(async || services.iter().any(|pid| is_alive(*pid)), |alive| !alive).await;
    }

    pub async fn restart(&mut self) {
        self.kill_all().await;
        self.launch().await;
    }

    /// Waits for the launcher to exit by itself.
    pub async fn exited(&mut self) -> std::process::ExitStatus {
        let mut launcher = self.launcher.take().unwrap();
        eventually(async || launcher.try_wait().unwrap(), Option::is_some).await.unwrap()
    }

    /// The service that next reaches this point dies there.
    pub fn arm(&self, point: &str) {
        fs::write(self.root.join("crash").join(point), "").unwrap();
    }

    pub async fn crashed(&self, point: &str) {
        eventually(async || (point, self.root.join("crash").join(point).exists()), |(_, armed)| !armed).await;
    }

    /// Their task ids.
    pub fn commands_with_files(&self) -> BTreeSet<String> {
        let paths = fs::read_dir(self.state.join("commands")).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| path.file_stem().unwrap().to_string_lossy().into()).collect()
    }

    /// For damaging a store on purpose.
    pub fn database(&self, name: &str) -> rusqlite::Connection {
        rusqlite::Connection::open(self.state.join(format!("{name}.db"))).unwrap()
    }

    /// Every process that works in this server's folders: its commands, keepers and services.
    pub fn processes(&self) -> Vec<Process> {
        let ours = |process: &Process| {
            fs::read_link(format!("/proc/{}/cwd", process.pid)).is_ok_and(|folder| folder.starts_with(&self.root))
        };
        sidework_proctree::all().into_iter().filter(ours).collect()
    }

    /// Those that commands started.
    pub fn strays(&self) -> Vec<Process> {
        self.processes()
            .into_iter()
            .filter(|process| !process.name.starts_with("sidework") && process.name != "exe")
            .collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
        if let Some(mut launcher) = self.launcher.take() {
            let _ = launcher.kill().and(launcher.wait());
        }
        // Keepers leave by themselves once their commands have, and remove their cgroups on the way.
        let began = Instant::now();
        while !self.processes().is_empty() && began.elapsed() < Duration::from_secs(20) {
            let doomed = if began.elapsed() < Duration::from_secs(1) { self.strays() } else { self.processes() };
            doomed.iter().for_each(|process| process.signal(Signal::SIGKILL as i32));
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// The contents of every regular file under `folder`.
pub fn files(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                fs::read(&path).map(|bytes| vec![(path, bytes)]).unwrap_or_default()
            }
        })
        .collect()
}
