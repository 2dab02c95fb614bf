//! Finds, measures and signals process trees. A pid alone is never trusted: it may have been recycled.

use std::{
    collections::HashSet,
    fs,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    time::Duration,
};

use nix::{
    time::{ClockId, clock_gettime},
    unistd::{SysconfVar, sysconf},
};
use sidework_proto::keeper::ProcessId;

pub const KEEPER_NAME: &std::ffi::CStr = c"sidework-keeper";
pub const NURSERY_NAME: &std::ffi::CStr = c"sidework-nurse";

/// The unit of times in `/proc`, which Linux fixes for user space.
const TICKS_PER_SECOND: u64 = 100;

/// One line of `/proc/<pid>/stat`.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub name: String,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// It has exited and waits to be reaped.
    pub zombie: bool,
    /// Its own, and that of the children it has reaped.
    pub cpu_micros: u64,
    pub resident_bytes: u64,
    /// In ticks since boot.
    pub started: u64,
}

/// Names a process that is known to hold `pid` at this moment: oneself, or a child not yet reaped.
pub fn identify(pid: i32) -> ProcessId {
    ProcessId { pid, seen_at: ticks_ago(Duration::ZERO) }
}

/// A moment in the past, on the clock that start times are given by.
pub fn ticks_ago(age: Duration) -> u64 {
    let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default();
    since_boot.saturating_sub(age).as_millis() as u64 * TICKS_PER_SECOND / 1000
}

impl Process {
    pub fn read(pid: i32) -> Option<Process> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name may itself hold spaces and brackets.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let page = sysconf(SysconfVar::PAGE_SIZE).ok()?? as u64;
        Some(Process {
            pid,
            name: name.into(),
            parent: number(4)? as i32,
            group: number(5)? as i32,
            session: number(6)? as i32,
            // A leader that has left other threads running reads as a zombie too.
            zombie: matches!(fields[0], "Z" | "X") && number(20)? <= 1,
            cpu_micros: (14..=17).filter_map(number).sum::<u64>() * (1_000_000 / TICKS_PER_SECOND),
            resident_bytes: number(24)? * page,
            started: number(22)?,
        })
    }

    /// The process that `id` names, unless it has exited. Only meaningful within one boot.
    pub fn find(id: &ProcessId) -> Option<Process> {
        Process::read(id.pid).filter(|process| process.started <= id.seen_at && !process.zombie)
    }

    /// Does nothing if the process has gone, even if another now has its pid.
    pub fn signal(&self, signal: i32) {
        // SAFETY: pidfd_open takes no pointers.
        let descriptor = unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) };
        if descriptor < 0 {
            return;
        }
        // SAFETY: the descriptor was just opened and nothing else owns it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
        // The pidfd now pins one process; this shows that it is the one that was read before.
        if Process::read(self.pid).is_some_and(|now| now.started == self.started) {
            // SAFETY: a null `info` is allowed, and asks for what kill(2) would send.
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, 0usize, 0) };
        }
    }
}

pub fn all() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?)).collect()
}

/// Everything below `root`, parents first.
pub fn descendants(root: i32) -> Vec<Process> {
    // Kernels built without CONFIG_PROC_CHILDREN leave only the slow way.
    let everything = (!Path::new("/proc/thread-self/children").exists()).then(all);
    let mut family = HashSet::from([root]);
    let mut found: Vec<Process> = Vec::new();
    let (mut parent, mut next) = (root, 0);
    loop {
        let children = match &everything {
            Some(everything) => everything.iter().filter(|process| process.parent == parent).cloned().collect(),
            None => children(parent),
        };
        // A listed pid may have been recycled since; then its parent is a stranger.
        found.extend(children.into_iter().filter(|child| family.contains(&child.parent) && family.insert(child.pid)));
        let Some(process) = found.get(next) else { return found };
        (parent, next) = (process.pid, next + 1);
    }
}

/// Each thread lists the children that it forked itself.
fn children(pid: i32) -> Vec<Process> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|child| Process::read(child.parse().ok()?)).collect()
}

/// Changes whenever every process of this machine or container has died at once.
pub fn boot_id() -> std::io::Result<String> {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let namespace = fs::read_link("/proc/self/ns/pid")?;
    // A new container can be given the number of an old one's namespace.
    let first_started = Process::read(1).map_or(0, |first| first.started);
    Ok(format!("{}/{}/{first_started}", kernel.trim(), namespace.display()))
}

#[cfg(test)]
mod tests {
    use std::{io::Read, os::unix::process::ExitStatusExt, process::*};

    use super::*;

    #[test]
    fn a_process_that_started_after_the_sighting_is_a_stranger() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let id = identify(child.id() as i32);
        let process = Process::find(&id).unwrap();
        assert!(Process::find(&ProcessId { seen_at: process.started - 1, ..id }).is_none());

        Process { started: process.started - 1, ..process.clone() }.signal(libc::SIGKILL);
        process.signal(libc::SIGTERM);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    }

    #[test]
    fn descendants_include_other_sessions() {
        let script = "setsid sh -c 'echo; exec sleep 60' & wait";
        let mut shell = Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        shell.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let found = descendants(shell.id() as i32);
        assert_eq!(found.iter().map(|process| process.session == process.pid).collect::<Vec<_>>(), [true]);
        found[0].signal(libc::SIGKILL);
        shell.wait().unwrap();
    }
}
