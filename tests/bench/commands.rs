//! Commands, each measure taken in turns with its floor so that both see the same machine.

use std::{
    os::fd::AsFd,
    process::{Command, Stdio},
    time::Instant,
};

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use serde_json::json;
use sidework_proto::v1::{start_task_request::Spec, *};

use crate::{
    Samples, row, rpc,
    support::{calls::*, eventually, server::Server},
};

const IN_FLIGHT: usize = 16;
const TRUE: [&str; 3] = ["sh", "-c", "true"];

fn argv(words: &[&str]) -> StartTaskRequest {
    request(Spec::Process(ProcessSpec {
        argv: words.iter().map(|word| word.to_string()).collect(),
        ..Default::default()
    }))
}

/// With the same small environment that the server's commands get.
fn bare(server: &Server, words: &[&str]) -> Command {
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

async fn compare(measure: &str, rounds: usize, ours: impl AsyncFn(), mut floor: Command) {
    let (mut times, mut floors) = (Samples::default(), Samples::default());
    for _ in 0..rounds / 100 {
        for _ in 0..100 {
            times.time(ours()).await;
        }
        for _ in 0..100 {
            assert!(floors.time(async { floor.status() }).await.unwrap().success());
        }
    }
    for percent in [50, 99] {
        row(&format!("{measure}, p{percent}"), times.percentile(percent), Some(floors.percentile(percent)), "ms");
    }
}

pub async fn latency() {
    let server = Server::start().await;
    let start = async || assert_eq!(server.run(argv(&TRUE)).await.0.status(), TaskStatus::Completed);
    compare("`sh -c true`, start to result", 3000, start, bare(&server, &TRUE)).await;
    let tool = async || assert_eq!(server.tool_ok("Bash", json!({ "command": "echo hello" })).await, "hello");
    compare("The Bash tool, `echo hello`", 1000, tool, bare(&server, &["bash", "-c", "echo hello"])).await;
}

pub async fn throughput() {
    const TASKS: usize = 3200;
    let (server, mut times, mut floors) = (Server::start().await, Samples::default(), Samples::default());
    for _ in 0..5 {
        let tasks = stream::iter(0..TASKS).map(|_| server.run(argv(&TRUE))).buffer_unordered(IN_FLIGHT);
        assert!(times.time(tasks.all(async |(task, _)| task.status() == TaskStatus::Completed)).await);
        let lane = |mut command: Command| {
            std::thread::spawn(move || (0..TASKS / IN_FLIGHT).all(|_| command.status().unwrap().success()))
        };
        let lanes = async {
            (0..IN_FLIGHT)
                .map(|_| lane(bare(&server, &TRUE)))
                .collect::<Vec<_>>()
                .into_iter()
                .all(|lane| lane.join().unwrap())
        };
        assert!(floors.time(lanes).await);
    }
    let rate = |samples: &mut Samples| TASKS as f64 * 1000.0 / samples.percentile(50);
    row("Tasks per second, 16 in flight", rate(&mut times), Some(rate(&mut floors)), "/s");
}

pub async fn cli() {
    let server = Server::start().await;
    let run = async || assert!(server.command().args(["run", "true"]).status().unwrap().success());
    compare("`sidework run true`", 500, run, bare(&server, &TRUE)).await;
}

pub async fn stop() {
    let (server, mut times, mut floors) = (Server::start().await, Samples::default(), Samples::default());
    let asleep = async |pid: i32| {
        eventually(
            async || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap(),
            |stat| stat.contains("(sleep) S"),
        )
        .await
    };
    for _ in 0..200 {
        let task = server.spawn(argv(&["sleep", "600"])).await;
        asleep(task.process().unwrap().pid).await;
        assert_eq!(times.time(server.stop(&task.task_id)).await.status(), TaskStatus::Killed);
        let mut child = bare(&server, &["sleep", "600"]).spawn().unwrap();
        asleep(child.id() as i32).await;
        floors.time(async { child.kill().and(child.wait()) }).await.unwrap();
    }
    row("Stop `sleep`, to the reply, p50", times.percentile(50), Some(floors.percentile(50)), "ms");
}

pub async fn output() {
    const BYTES: usize = 256 << 20;
    let server = Server::start().await;
    server.git(&format!("base64 -w 79 /dev/urandom | head -c {BYTES} > input; sync input"));
    let (mut spools, mut follows, mut floors) = (Samples::default(), Samples::default(), Samples::default());
    let delete = |task_id| rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id });
    for _ in 0..5 {
        let (task, output) = spools.time(server.run(argv(&["cat", "input"]))).await;
        assert_eq!((output.total_bytes, output.dropped_bytes), (BYTES as i64, 0));
        delete(task.task_id).await.unwrap();

        let events = server.client.run(argv(&["cat", "input"]));
        let count =
            events.try_fold((0, None), async |(size, task), event| Ok((size + event.data.len(), event.task.or(task))));
        let (size, task) = follows.time(count).await.unwrap();
        assert_eq!(size, BYTES);
        delete(task.unwrap().task_id).await.unwrap();

        let spool = async {
            let (file, mut cat) = (
                std::fs::File::create(server.work("copy")).unwrap(),
                bare(&server, &["cat", "input"]).stdout(Stdio::piped()).spawn().unwrap(),
            );
            let pipe = cat.stdout.take().unwrap();
            fcntl(pipe.as_fd(), FcntlArg::F_SETPIPE_SZ(1 << 20)).unwrap();
            while splice(&pipe, None, &file, None, 1 << 20, SpliceFFlags::empty()).unwrap() > 0 {}
            cat.wait().unwrap()
        };
        floors.time(spool).await;
        std::fs::remove_file(server.work("copy")).unwrap();
    }
    row(
        "Spool 256 MiB, beside a splice through a 1 MiB pipe",
        spools.percentile(50),
        Some(floors.percentile(50)),
        "ms",
    );
    row("Follow 256 MiB live, beside the same", follows.percentile(50), Some(floors.percentile(50)), "ms");

    server.git("mkfifo lines");
    let task_id = server.spawn(argv(&["cat", "lines"])).await.task_id;
    let (mut chunks, mut lines) = (Box::pin(server.client.follow(&task_id, 0)), Samples::default());
    let mut fifo = std::fs::File::options().write(true).open(server.work("lines")).unwrap();
    for _ in 0..500 {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        lines.time(async { (std::io::Write::write_all(&mut fifo, b"a line\n").unwrap(), chunks.next().await) }).await;
    }
    row("A written line reaches a follower, p50", lines.percentile(50), None, "ms");
}

/// The proportional set size of sidework's own processes, in KiB.
pub fn footprint(server: &Server) -> f64 {
    let size = |pid| {
        let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        rollup.split_once("Pss:")?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    server
        .processes()
        .iter()
        .filter(|process| process.name.starts_with("sidework"))
        .filter_map(|process| size(process.pid))
        .sum()
}

pub async fn memory() {
    const TASKS: usize = 1000;
    let mut server = Server::with(&format!("[tasks]\nmax_running = {TASKS}")).await;
    server.run(argv(&TRUE)).await;
    let idle = footprint(&server);
    row("Memory when idle, all processes (PSS)", idle / 1024.0, None, "MiB");
    let tasks: Vec<_> = stream::iter(0..TASKS)
        .map(|_| server.spawn(argv(&["sleep", "600"])))
        .buffer_unordered(IN_FLIGHT)
        .collect()
        .await;
    row("Memory for each of 1,000 running commands (PSS)", (footprint(&server) - idle) / TASKS as f64, None, "KiB");
    server.kill_all().await;
    let began = Instant::now();
    server.launch().await;
    assert!(
        join_all(tasks.iter().map(|task| server.get(&task.task_id))).await.iter().all(|task| task
            .process()
            .unwrap()
            .live_pids
            .len()
            == 1)
    );
    row("Restart, until all 1,000 are seen alive", began.elapsed().as_secs_f64() * 1000.0, None, "ms");
}
