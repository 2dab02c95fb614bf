//! Output in bulk, and a line at a time.

use std::{io::Write, os::fd::AsFd, process::Stdio, time::Duration};

use futures::{StreamExt, TryStreamExt};
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use sidework_proto::v1::*;

use crate::{
    Samples,
    codex::{Codex, Event},
    commands::{argv, bare, succeed},
    peers::{Pueue, spooler},
    row, rpc,
    support::server::Server,
};

const BYTES: usize = 256 << 20;
const CAT: [&str; 2] = ["cat", "input"];

fn splice_to_file(server: &Server) {
    let (file, mut cat) = (
        std::fs::File::create(server.work("copy")).unwrap(),
        bare(server, &CAT).stdout(Stdio::piped()).spawn().unwrap(),
    );
    let pipe = cat.stdout.take().unwrap();
    fcntl(pipe.as_fd(), FcntlArg::F_SETPIPE_SZ(1 << 20)).unwrap();
    while splice(&pipe, None, &file, None, 1 << 20, SpliceFFlags::empty()).unwrap() > 0 {}
    cat.wait().unwrap();
}

pub async fn bulk() {
    let server = Server::start().await;
    server.git(&format!("base64 -w 79 /dev/urandom | head -c {BYTES} > input; sync input"));
    let (codex, pueue) = (Codex::start(&server, true).await, Pueue::start(&server).await);
    let [mut spools, mut follows, mut floors, mut spoolers, mut pueues, mut codexes]: [Samples; 6] = Default::default();
    let delete = |task_id| rpc!(server, tasks.delete_task, DeleteTaskRequest { task_id });
    for _ in 0..5 {
        let (task, output) = spools.time(server.run(argv(&CAT))).await;
        assert_eq!((output.total_bytes, output.dropped_bytes), (BYTES as i64, 0));
        delete(task.task_id).await.unwrap();

        let events = server.client.run(argv(&CAT));
        let count =
            events.try_fold((0, None), async |(size, task), event| Ok((size + event.data.len(), event.task.or(task))));
        let (size, task) = follows.time(count).await.unwrap();
        assert_eq!(size, BYTES);
        delete(task.unwrap().task_id).await.unwrap();

        floors.time(async { splice_to_file(&server) }).await;
        server.git("rm copy");
        succeed(spooler(&server, &CAT), 1, &mut spoolers).await;
        server.git("rm ../home/ts-out.*");
        pueues.time(async { pueue.run("cat input") }).await;
        server.git("rm ../pueue/task_logs/*");
        assert_eq!(codexes.time(codex.run(&CAT)).await, BYTES);
    }
    let peers = [("task-spooler", spoolers.median()), ("pueue", pueues.median())];
    row("Spool 256 MiB", "ms", spools.median(), Some(floors.median()), &peers);
    row("Follow 256 MiB live", "ms", follows.median(), Some(floors.median()), &[("Codex", codexes.median())]);
}

pub async fn line() {
    let server = Server::start().await;
    server.git("mkfifo ours theirs");
    let codex = Codex::start(&server, true).await;
    let mut ours = Box::pin(server.client.follow(&server.spawn(argv(&["cat", "ours"])).await.task_id, 0));
    let mut theirs = codex.spawn(&["cat", "theirs"]).1;
    theirs.recv().await;
    let [mut to_ours, mut to_theirs] =
        ["ours", "theirs"].map(|name| std::fs::File::options().write(true).open(server.work(name)).unwrap());
    let [mut times, mut codexes]: [Samples; 2] = Default::default();
    for _ in 0..500 {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let (_, chunk) = times.time(async { (to_ours.write_all(b"a line\n"), ours.next().await) }).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
        let (_, event) = codexes.time(async { (to_theirs.write_all(b"a line\n"), theirs.recv().await) }).await;
        assert_eq!((chunk.unwrap().unwrap().data.len(), event), (7, Some(Event::Output(7))));
    }
    row("A written line reaches a follower, p50", "ms", times.median(), None, &[("Codex", codexes.median())]);
}
