//! The small process that keepers are forked from, so that each costs a few pages and no `exec`.
//!
//! Its stdin is a socket to the runner, and its folder is the state folder. Each byte asks for a keeper, which
//! answers with its pid, or a negated errno, and the time at which it had that pid.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
};

use nix::{
    sys::{
        prctl,
        signal::{SigHandler, SigSet, Signal, signal},
    },
    unistd::{ForkResult, dup2_stdin, fork, setsid},
};
use sidework_proto::keeper::ProcessId;

use crate::{Keeper, sys};

/// Must be called before any thread is started.
pub fn run_nursery() -> io::Result<()> {
    // Whatever this process inherited, every command would inherit in turn.
    sys::close_above_stderr();
    (1..=64).for_each(sys::default_action);
    // Only SIGKILL may end a keeper: `pkill sidework` must not cost a command, nor a closed pipe.
    SigSet::all().thread_block()?;
    setsid()?;
    prctl::set_name(sidework_proctree::NURSERY_NAME)?;
    // A killed keeper's tree lands here, where the runner can find all of it.
    prctl::set_child_subreaper(true)?;
    // SAFETY: ignoring a signal installs no handler. For SIGCHLD it has the kernel reap for us.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;

    let mut runner = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    let id = sidework_proctree::identify(std::process::id() as i32);
    while runner.read_exact(&mut [0]).is_ok() {
        // SAFETY: this process has one thread, so the child may do anything.
        match unsafe { fork() } {
            Ok(ForkResult::Parent { .. }) => {}
            Ok(ForkResult::Child) => {
                let keeper = Keeper::new(id);
                answer(&runner, keeper.as_ref().map(|keeper| keeper.id));
                drop(runner);
                return keeper.map(Keeper::serve);
            }
            Err(errno) => answer(&runner, Err(&errno.into())),
        }
    }
    // The runner has gone. With SIGCHLD ignored, this returns when the last keeper has too.
    let _ = nix::sys::wait::wait();
    Ok(())
}

fn answer(mut runner: &File, keeper: Result<ProcessId, &io::Error>) {
    let id = keeper.unwrap_or_else(|error| ProcessId { pid: -error.raw_os_error().unwrap_or(libc::EIO), seen_at: 0 });
    let _ = runner.write_all(&[&id.pid.to_be_bytes()[..], &id.seen_at.to_be_bytes()].concat());
}
