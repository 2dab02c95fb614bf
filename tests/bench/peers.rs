//! task-spooler, pueue and a Node spawner, each in the server's scratch folder and driven by its fastest interface.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    process::{Command, Stdio},
    sync::LazyLock,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    Samples,
    support::{eventually, server::Server},
};

/// `SIDEWORK_BENCH_PEERS` names a folder that already has them.
pub fn program(server: &Server, name: &str) -> Command {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("SIDEWORK_BENCH_PEERS").map(PathBuf::from).unwrap_or_else(|| {
            let installed = Command::new("tests/bench/install-peers").stderr(Stdio::inherit()).output().unwrap();
            assert!(installed.status.success(), "the peers could not be installed");
            String::from_utf8(installed.stdout).unwrap().trim().into()
        })
    });
    let mut command = server.environ(Command::new(FOLDER.join(name)));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub fn node(server: &Server, measure: &str, rounds: usize) -> Samples {
    let arguments = ["-e", include_str!("spawner.js"), measure, &rounds.to_string()];
    let output = server.environ(Command::new("node")).args(arguments).output().expect("the benchmark needs Node.js");
    assert!(output.status.success(), "{output:?}");
    Samples(
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .map(|line| Duration::from_secs_f64(line.parse::<f64>().unwrap() / 1000.0))
            .collect(),
    )
}

/// It has only a command line, which runs the task and waits for it. The first one starts its server.
pub fn spooler(server: &Server, words: &[&str]) -> Command {
    let mut command = program(server, "tsp");
    command
        .env("TS_SOCKET", server.root.join("tsp.sock"))
        .env("TS_SLOTS", "16")
        .env("TMPDIR", server.root.join("home"));
    command.arg("-f").args(words);
    command
}

#[derive(Clone)]
pub struct Pueue {
    folder: PathBuf,
    pub pid: i32,
}

impl Pueue {
    /// It ends with the server's other processes.
    pub async fn start(server: &Server) -> Pueue {
        let folder = server.root.join("pueue");
        std::fs::create_dir(&folder).unwrap();
        let shared = json!({ "pueue_directory": folder, "runtime_directory": folder, "use_unix_socket": true, "unix_socket_path": folder.join("socket") });
        std::fs::write(folder.join("pueue.yml"), json!({ "shared": shared }).to_string()).unwrap();
        let mut daemon = tokio::process::Command::from(program(server, "pueued"));
        let pid = daemon.arg("-c").arg(folder.join("pueue.yml")).spawn().unwrap().id().unwrap() as i32;
        eventually(async || folder.join("socket").exists(), |there| *there).await;
        Pueue { folder, pid }
    }

    /// It announces no ending, so this polls.
    pub fn run(&self, command: &str) {
        let mut socket = UnixStream::connect(self.folder.join("socket")).unwrap();
        exchange(&mut socket, &std::fs::read(self.folder.join("shared_secret")).unwrap());
        let mut ask = |message: Value| {
            let mut bytes = Vec::new();
            ciborium::into_writer(&message, &mut bytes).unwrap();
            ciborium::from_reader::<ciborium::Value, _>(&exchange(&mut socket, &bytes)[..]).unwrap()
        };
        let added = ask(json!({ "Add": {
            "command": command, "path": self.folder.with_file_name("work"), "envs": { "PATH": std::env::var("PATH").unwrap() },
            "start_immediately": true, "stashed": false, "group": "default", "enqueue_at": null, "dependencies": [], "priority": null, "label": null,
        } }));
        let task_id = added.deserialized::<Value>().unwrap()["AddedTask"]["task_id"].as_u64().unwrap();
        loop {
            let log = format!(
                "{:?}",
                ask(json!({ "Log": { "tasks": { "TaskIds": [task_id] }, "send_logs": false, "lines": null } }))
            );
            if log.contains("Done") {
                return assert!(log.contains("Success"), "{log}");
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn exchange(socket: &mut UnixStream, body: &[u8]) -> Vec<u8> {
    socket.write_all(&[&(body.len() as u64).to_be_bytes(), body].concat()).unwrap();
    let mut length = [0; 8];
    socket.read_exact(&mut length).unwrap();
    let mut answer = vec![0; u64::from_be_bytes(length) as usize];
    socket.read_exact(&mut answer).map(|()| answer).unwrap()
}
