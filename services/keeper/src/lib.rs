//! A keeper is the parent of one command at a time and the subreaper of all that it starts. It moves the output
//! to the log, stores the exit before announcing it, and outlives the runner.
//!
//! There is one for each running command, so it has one thread, no runtime and no policy.

mod command;
mod link;
mod nursery;
mod spawn;
mod streams;
mod sys;

use std::{fs, io, os::unix::net::UnixListener, path::Path};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
pub use nursery::run_nursery;
use sidework_proto::keeper::{ProcessId, Record, Spawn, record::Ending, report::Report};
use sidework_taskdir::{COMMANDS, Files, KEEPERS, Writer, keeper_name, keeper_socket, refusal};

use crate::{command::Command, link::Link};

/// The `argv[0]` under which the binary is the nursery.
pub const PROGRAM_NAME: &str = "sidework-keeper";

struct Keeper {
    id: ProcessId,
    nursery: ProcessId,
    link: Link,
    child_exits: SignalFd,
}

impl Keeper {
    fn new(nursery: ProcessId) -> io::Result<Keeper> {
        nix::unistd::setsid()?;
        nix::sys::prctl::set_name(sidework_proctree::KEEPER_NAME)?;
        nix::sys::prctl::set_child_subreaper(true)?;
        sys::default_action(Signal::SIGCHLD as i32);
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let child_exits = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)?;
        let id = sidework_proctree::identify(std::process::id() as i32);
        Ok(Keeper { id, nursery, link: Link::new(UnixListener::bind(keeper_socket(&id))?), child_exits })
    }

    /// Keeps one command after another, until it is idle and has no runner.
    fn serve(mut self) {
        while let Some(spawn) = self.link.await_spawn() {
            self.keep(spawn);
        }
        let _ = self.stock().remove();
        let _ = fs::remove_file(keeper_socket(&self.id));
    }

    fn stock(&self) -> Files {
        Files::new(Path::new(KEEPERS), &keeper_name(&self.id))
    }

    fn keep(&mut self, spawn: Spawn) {
        let record = Record {
            task_id: spawn.task_id.clone(),
            boot_id: spawn.boot_id.clone(),
            keeper: Some(self.id),
            nursery: Some(self.nursery),
            labelled: spawn.separate_stderr,
            terminal: spawn.terminal,
            cgroups: spawn.cgroups.clone(),
            ..Record::default()
        };
        let files = Files::new(Path::new(COMMANDS), &spawn.task_id);
        let last_word = match Writer::claim(files, self.stock(), record.clone(), spawn.log_cap) {
            Ok(None) => Report::Taken(true),
            Ok(Some(writer)) => Report::Record(Command::run(self, writer, spawn)),
            Err(error) => {
                let refusal = refusal("make the task's log", &error).into();
                Report::Record(Record { ending: Some(Ending::Refusal(refusal)), finished: true, ..record })
            }
        };
        self.link.send(last_word);
    }
}
