//! What process 1 owes its container: it reaps orphans, passes signals on, and restarts a service that dies, since
//! its own exit would end every command.

use std::{os::unix::process::CommandExt, process::Command, time::Duration};

use anyhow::Result;
use nix::{
    sys::{
        signal::{SigSet, Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

/// The exit codes of a shutdown, and of a start that was refused and would be again.
const FINAL: [i32; 2] = [0, 125];

/// Runs this command line as a child. Must be called before any thread is started.
pub fn run() -> Result<u8> {
    nix::sys::prctl::set_dumpable(false)?;
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let spawn = || {
        let mut command = Command::new("/proc/self/exe");
        // Its own group, or a Ctrl-C would reach it twice.
        command.arg0("sidework").args(std::env::args_os().skip(1)).process_group(0);
        // SAFETY: setting the signal mask is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || Ok(signals.thread_unblock()?)) };
        command.spawn().map(|child| Pid::from_raw(child.id() as i32))
    };
    let (mut child, mut leaving) = (spawn()?, false);
    loop {
        let signal = signals.wait()?;
        if signal != Signal::SIGCHLD {
            leaving = true;
            kill(child, signal)?;
        }
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) | Err(nix::Error::ECHILD) => break,
                Ok(WaitStatus::Exited(pid, code)) if pid == child && FINAL.contains(&code) => return Ok(code as u8),
                Ok(ended) if ended.pid() == Some(child) && leaving => return Ok(0),
                Ok(ended) if ended.pid() == Some(child) => {
                    std::thread::sleep(Duration::from_millis(200));
                    child = spawn()?;
                }
                Ok(_) | Err(_) => {}
            }
        }
    }
}
