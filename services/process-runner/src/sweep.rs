//! Ends the tree of a command whose keeper was killed.

use std::{collections::HashSet, fs, path::Path};

use nix::sys::signal::Signal;
use sidework_proctree::{KEEPER_NAME, NURSERY_NAME, Process};
use sidework_proto::keeper::Record;
use sidework_serving::Backoff;

/// Returns once none of it is left, so a task with a process that cannot be killed stays running.
pub async fn sweep(record: &Record, log: &Path) {
    // The shell still held its pid when the keeper last wrote, so whatever was then in that session is the command's.
    let quiet_for = log.metadata().and_then(|log| log.modified()).ok().and_then(|at| at.elapsed().ok());
    let vouched_until = quiet_for
        .filter(|_| record.ending.is_none())
        .map_or(0, |quiet_for| sidework_proctree::ticks_ago(quiet_for) + 1);
    let mut backoff = Backoff::default();
    loop {
        let record = record.clone();
        let round = tokio::task::spawn_blocking(move || {
            let strays = strays(&record, vouched_until);
            strays.iter().for_each(|process| process.signal(Signal::SIGKILL as i32));
            strays.len()
        });
        if matches!(round.await, Ok(0)) {
            return;
        }
        backoff.pause().await;
    }
}

/// With the nursery alive this finds everything. Without it, it misses only a process that has left the
/// cgroups, the sessions, the family and the output pipe of all the others.
fn strays(record: &Record, vouched_until: u64) -> Vec<Process> {
    let nursery = record.nursery.as_ref().and_then(Process::find).map(|nursery| nursery.pid);
    let shell = record.shell.as_ref().and_then(Process::find).map(|shell| shell.pid);
    let mut everything = sidework_proctree::all();
    // Read after the processes: a pid recycled in between names a process that has gone, which is not signalled.
    let members = |path: &String| fs::read_to_string(Path::new(path).join("cgroup.procs")).unwrap_or_default();
    let members: String = record.cgroups.iter().map(|cgroup| members(&cgroup.path)).collect();
    let members: HashSet<i32> = members.lines().filter_map(|pid| pid.parse().ok()).collect();
    let pipe = format!("pipe:[{}]", record.pipe_inode);
    let writes_to_pipe =
        |pid| (1..=2).any(|fd| fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|link| link == pipe));
    let is_keeper =
        |process: &Process| [KEEPER_NAME, NURSERY_NAME].iter().any(|name| name.to_bytes() == process.name.as_bytes());

    let mut found: Vec<Process> = everything
        .extract_if(.., |process| {
            Some(process.pid) == shell
                || (record.shell.is_some_and(|shell| shell.pid == process.session) && process.started <= vouched_until)
                || members.contains(&process.pid)
                || (Some(process.parent) == nursery && !is_keeper(process))
                || (nursery.is_none() && writes_to_pipe(process.pid))
        })
        .collect();
    loop {
        // Nobody can join a session from outside, so one stray vouches for its whole session.
        let (pids, sessions): (HashSet<_>, HashSet<_>) = found.iter().map(|stray| (stray.pid, stray.session)).unzip();
        let before = found.len();
        found.extend(
            everything.extract_if(.., |process| pids.contains(&process.parent) || sessions.contains(&process.session)),
        );
        if found.len() == before {
            found.retain(|process| !process.zombie);
            return found;
        }
    }
}
