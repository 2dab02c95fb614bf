//! Short commands. Each measure is taken in turns with its floor and its peers, so that all see the same machine.

use std::{
    os::unix::fs::FileExt,
    process::{Command, Stdio},
};

use futures::{StreamExt, stream};
use serde_json::json;
use sidework_client::{Client, Target};
use sidework_proto::v1::{start_task_request::Spec, *};

use crate::{
    Samples,
    codex::Codex,
    peers::{Pueue, node, spooler},
    row,
    support::{calls::*, eventually, server::Server},
};

pub const IN_FLIGHT: usize = 16;
pub const TRUE: [&str; 3] = ["sh", "-c", "true"];

pub fn argv(words: &[&str]) -> StartTaskRequest {
    request(Spec::Process(ProcessSpec {
        argv: words.iter().map(|word| word.to_string()).collect(),
        ..Default::default()
    }))
}

/// With the same small environment that the server's commands get.
pub fn bare(server: &Server, words: &[&str]) -> Command {
    let mut command = server.environ(Command::new(which(words[0])));
    command.args(&words[1..]).stdout(Stdio::null());
    command
}

/// A full path lets the standard library use `posix_spawn`, which is the fastest that a caller could do.
fn which(program: &str) -> std::path::PathBuf {
    std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|folder| folder.join(program))
        .find(|path| path.exists())
        .unwrap()
}

pub async fn succeed(mut command: Command, rounds: usize, samples: &mut Samples) {
    for _ in 0..rounds {
        assert!(samples.time(async { command.status() }).await.unwrap().success());
    }
}

pub async fn run_true(server: &Server) {
    assert_eq!(server.run(argv(&TRUE)).await.0.status(), TaskStatus::Completed);
}

async fn beside_floor(server: &Server, measure: &str, hundreds: usize, ours: impl AsyncFn(), floor: &[&str]) {
    let [mut times, mut floors] = Default::default();
    for _ in 0..hundreds {
        Samples::repeat(&mut times, 100, &ours).await;
        succeed(bare(server, floor), 100, &mut floors).await;
    }
    row(measure, "ms", times.median(), Some(floors.median()), &[]);
}

pub async fn latency() {
    let server = Server::start().await;
    let (codex, pueue) = (Codex::start(&server, false).await, Pueue::start(&server).await);
    let [mut times, mut floors, mut spoolers, mut codexes, mut pueues, mut syncs]: [Samples; 6] = Default::default();
    let block = std::fs::File::create(server.work("block")).unwrap();
    for _ in 0..20 {
        syncs.repeat(25, async || block.write_all_at(&[1; 4096], 0).and(block.sync_data()).unwrap()).await;
        times.repeat(150, async || run_true(&server).await).await;
        succeed(bare(&server, &TRUE), 150, &mut floors).await;
        succeed(spooler(&server, &TRUE), 25, &mut spoolers).await;
        codexes.repeat(15, async || assert_eq!(codex.run(&TRUE).await, 0)).await;
        pueues.repeat(1, async || pueue.run("true")).await;
    }
    let mut peers =
        [("task-spooler", spoolers), ("Node", node(&server, "latency", 500)), ("Codex", codexes), ("pueue", pueues)];
    for percent in [50, 99] {
        let peers = peers.each_mut().map(|(name, samples)| (*name, samples.percentile(percent)));
        row(
            &format!("`sh -c true`, start to result, p{percent}"),
            "ms",
            times.percentile(percent),
            Some(floors.percentile(percent)),
            &peers,
        );
    }
    row("Of that, the least that the disk takes to sync an ending, p50", "ms", syncs.median(), None, &[]);
    let tool = async || assert_eq!(server.tool_ok("Bash", json!({ "command": "echo hello" })).await, "hello");
    beside_floor(&server, "The Bash tool, `echo hello`, p50", 10, tool, &["bash", "-c", "echo hello"]).await;
}

/// Does `tasks` in all, on one thread for each in flight.
fn in_threads<F: FnMut() + Send>(tasks: usize, make: impl Fn() -> F) {
    std::thread::scope(|scope| {
        for mut work in (0..IN_FLIGHT).map(|_| make()) {
            scope.spawn(move || (0..tasks / IN_FLIGHT).for_each(|_| work()));
        }
    });
}

pub async fn throughput() {
    let server = Server::start().await;
    let codex = Codex::start(&server, false).await;
    let [mut times, mut floors, mut spoolers, mut codexes, mut pueues]: [Samples; 5] = Default::default();
    let succeeding = |mut command: Command| move || assert!(command.status().unwrap().success());
    succeeding(spooler(&server, &TRUE))();
    for _ in 0..5 {
        times.time(stream::iter(0..3200).for_each_concurrent(IN_FLIGHT, |_| run_true(&server))).await;
        floors.time(async { in_threads(3200, || succeeding(bare(&server, &TRUE))) }).await;
        spoolers.time(async { in_threads(800, || succeeding(spooler(&server, &TRUE))) }).await;
        codexes
            .time(stream::iter(0..160).for_each_concurrent(IN_FLIGHT, async |_| assert_eq!(codex.run(&TRUE).await, 0)))
            .await;
    }
    let pueue = Pueue::start(&server).await;
    pueues.time(async { in_threads(160, || || pueue.run("true")) }).await;
    let rate = |tasks: f64, mut samples: Samples| tasks * 1000.0 / samples.median();
    let peers = [
        ("task-spooler", rate(800.0, spoolers)),
        ("Node", rate(800.0, node(&server, "throughput", 3))),
        ("Codex", rate(160.0, codexes)),
        ("pueue", rate(160.0, pueues)),
    ];
    row("Tasks per second, 16 in flight", "/s", rate(3200.0, times), Some(rate(3200.0, floors)), &peers);
}

pub async fn cli() {
    let server = Server::start().await;
    let run = async || assert!(server.command().args(["run", "true"]).status().unwrap().success());
    beside_floor(&server, "`sidework run true`, p50", 5, run, &TRUE).await;
}

pub async fn stop() {
    const SLEEP: [&str; 2] = ["sleep", "600"];
    let server = Server::start().await;
    let codex = Codex::start(&server, false).await;
    let [mut times, mut floors, mut codexes]: [Samples; 3] = Default::default();
    let asleep = async || {
        let stat = |process: &sidework_proctree::Process| {
            std::fs::read_to_string(format!("/proc/{}/stat", process.pid)).unwrap_or_default()
        };
        eventually(async || server.strays().iter().any(|process| stat(process).contains("(sleep) S")), |asleep| *asleep)
            .await
    };
    for _ in 0..200 {
        let task = server.spawn(argv(&SLEEP)).await;
        asleep().await;
        assert_eq!(times.time(server.stop(&task.task_id)).await.status(), TaskStatus::Killed);
        let mut child = bare(&server, &SLEEP).spawn().unwrap();
        asleep().await;
        floors.time(async { child.kill().and(child.wait()) }).await.unwrap();
        let (id, mut events) = codex.spawn(&SLEEP);
        events.recv().await;
        asleep().await;
        codexes.time(codex.stop(&id)).await;
    }
    let peers = [("Codex", codexes.median()), ("Node", node(&server, "stop", 100).median())];
    row("Stop `sleep`, to the reply, p50", "ms", times.median(), Some(floors.median()), &peers);
}

pub async fn floods() {
    let (server, mut floods) = (Server::start().await, Vec::new());
    for _ in 0..4 {
        let (task_id, target) = (server.spawn(argv(&["yes"])).await.task_id, Target::Local(server.state.clone()));
        let followed = task_id.clone();
        let follow = async move { Client::connect(&target).await.unwrap().follow(&followed, 0).count().await };
        let follower = std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(follow)
        });
        floods.push((task_id, follower));
    }
    beside_floor(
        &server,
        "`sh -c true` beside four followed `yes` floods, p50",
        3,
        async || run_true(&server).await,
        &TRUE,
    )
    .await;
    for (task_id, follower) in floods {
        server.stop(&task_id).await;
        assert!(follower.join().unwrap() > 100);
    }
}
