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

use std::{
    fs, io,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
pub use nursery::run_nursery;
use sidework_proto::keeper::{ProcessId, Record, Spawn, record::Ending, report::Report};
use sidework_taskdir::{TASKS, Writer, keeper_socket, refusal};

use crate::{command::Command, link::Link};

/// The `argv[0]` under which the binary is the nursery.
pub const PROGRAM_NAME: &str = "sidework-keeper";

struct Keeper {
    id: ProcessId,
    nursery: ProcessId,
    link: Link,
    child_exits: SignalFd,
    /// The next command's files.
    spare: Option<Writer>,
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
        Ok(Keeper { id, nursery, link: Link::new(UnixListener::bind(keeper_socket(&id))?), child_exits, spare: None })
    }

    /// Keeps one command after another, until it is idle and has no runner.
    fn serve(mut self) {
        loop {
            self.prepare_spare();
            let Some(spawn) = self.link.await_spawn() else { break };
            let prepared = self.spare.take().map_or_else(|| Writer::prepare(self.spare_folder()), Ok);
            self.keep(prepared, spawn);
        }
        let _ = fs::remove_dir_all(self.spare_folder());
        let _ = fs::remove_file(keeper_socket(&self.id));
    }

    fn spare_folder(&self) -> PathBuf {
        keeper_socket(&self.id).with_extension("spare")
    }

    /// Making the files ahead of need keeps that out of a command's start.
    fn prepare_spare(&mut self) {
        self.spare = self.spare.take().or_else(|| Writer::prepare(self.spare_folder()).ok());
    }

    fn keep(&mut self, prepared: io::Result<Writer>, spawn: Spawn) {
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
        let claimed = prepared.and_then(|mut writer| {
            let folder = Path::new(TASKS).join(&spawn.task_id);
            Ok(writer.claim(folder, record.clone(), spawn.log_cap)?.then_some(writer))
        });
        let last_word = match claimed {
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
