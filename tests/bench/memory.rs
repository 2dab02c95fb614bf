//! What sidework's own processes hold and use while nothing happens.

use std::{fs, time::Duration};

use futures::{StreamExt, stream};

use crate::{
    codex::Codex,
    commands::{IN_FLIGHT, TRUE, argv, run_true},
    peers::Pueue,
    row,
    support::{calls::*, eventually, provider::*, server::Server},
};

const MANY: usize = 1000;

/// The proportional set size, in KiB.
fn size(pid: i32) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    rollup.split_once("Pss:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn own(server: &Server) -> impl Iterator<Item = i32> {
    server.processes().into_iter().filter(|process| process.name.starts_with("sidework")).map(|process| process.pid)
}

fn footprint(server: &Server) -> f64 {
    own(server).map(size).sum()
}

fn cpu_millis(server: &Server) -> f64 {
    let threads = own(server).flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let stats = threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6).sum()
}

pub async fn memory() {
    let server = Server::with(&format!("[tasks]\nmax_running = {MANY}")).await;
    let (codex, pueue) = (Codex::start(&server, false).await, Pueue::start(&server).await);
    tokio::join!(run_true(&server), codex.run(&TRUE), async { pueue.run("true") });
    let (idle, codex_pid) = (footprint(&server), codex.process.id().unwrap() as i32);
    let codex_idle = size(codex_pid);
    row(
        "Memory when idle, all processes (PSS)",
        "MiB",
        idle / 1024.0,
        None,
        &[("Codex", codex_idle / 1024.0), ("pueue", size(pueue.pid) / 1024.0)],
    );
    let before = cpu_millis(&server);
    tokio::time::sleep(Duration::from_secs(2)).await;
    row("CPU when idle, in 2 s", "ms", cpu_millis(&server) - before, None, &[]);

    stream::iter(0..MANY)
        .for_each_concurrent(IN_FLIGHT, async |_| drop(server.spawn(argv(&["sleep", "600"])).await))
        .await;
    let each = (footprint(&server) - idle) / MANY as f64;
    stream::iter(0..MANY)
        .for_each_concurrent(IN_FLIGHT, async |_| assert!(codex.spawn(&["sleep", "600"]).1.recv().await.is_some()))
        .await;
    row(
        "Memory for each of 1,000 running commands (PSS)",
        "KiB",
        each,
        None,
        &[("Codex", (size(codex_pid) - codex_idle) / MANY as f64)],
    );
    drop((codex, server));

    let script = |seen: &Seen| if seen.prompt() == "wait" { Say::stall() } else { Say::text("done") };
    let (server, provider) =
        scripted_with("openai", &format!("[tasks]\nmax_running = {MANY}\n[agents]\nmax_running = {MANY}"), script)
            .await;
    server.run(agent("", "warm up")).await;
    let idle = footprint(&server);
    stream::iter(0..MANY).for_each_concurrent(IN_FLIGHT, async |_| drop(server.spawn(agent("", "wait")).await)).await;
    eventually(async || provider.open_streams(), |open| *open == MANY).await;
    row(
        "Memory for each of 1,000 subagents that wait on a provider (PSS)",
        "KiB",
        (footprint(&server) - idle) / MANY as f64,
        None,
        &[],
    );
}
