//! Gets keepers: an idle one, a new one from the nursery, or the one that a record names.

use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::{fs::MetadataExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use bytes::{Buf, BytesMut};
use nix::sys::resource::{Resource, setrlimit};
use prost::Message;
use sidework_proctree::Process;
use sidework_proto::{
    keeper::{self, ProcessId, order::Order, report::Report},
    transport::connect_unix,
};
use sidework_taskdir::{Files, KEEPERS, keeper_name, keeper_socket};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

/// Enough for a busy host to never wait for a fork.
const MOST_IDLE: usize = 32;

pub struct Keeper {
    socket: UnixStream,
    received: BytesMut,
}

impl Keeper {
    pub async fn send(&mut self, order: Order) -> io::Result<()> {
        let order = keeper::Order { order: Some(order) };
        let mut frame = Vec::with_capacity(4 + order.encoded_len());
        frame.extend((order.encoded_len() as u32).to_be_bytes());
        order.encode(&mut frame)?;
        self.socket.write_all(&frame).await
    }

    /// `None` once the connection has ended. Safe to cancel.
    pub async fn receive(&mut self) -> Option<Report> {
        loop {
            let length = self.received.first_chunk().map(|length| u32::from_be_bytes(*length) as usize);
            if let Some(length) = length.filter(|length| self.received.len() >= 4 + length) {
                self.received.advance(4);
                if let Some(report) = keeper::Report::decode(self.received.split_to(length)).ok()?.report {
                    return Some(report);
                }
            } else {
                self.received.reserve(512);
                self.socket.read_buf(&mut self.received).await.ok().filter(|size| *size > 0)?;
            }
        }
    }
}

pub struct Keepers {
    state: PathBuf,
    /// As it was before the runner raised it: programs that use `select` break on a high one.
    file_limit: (u64, u64),
    nursery: tokio::sync::Mutex<Option<UnixStream>>,
    idle: parking_lot::Mutex<Vec<Keeper>>,
}

impl Keepers {
    pub fn new(state: &Path, file_limit: (u64, u64)) -> Keepers {
        Keepers { state: state.into(), file_limit, nursery: Default::default(), idle: Default::default() }
    }

    /// Has a keeper ready for the first command, and clears away what killed keepers left.
    pub async fn warm_up(&self) {
        if let Ok(keeper) = self.take().await {
            self.give_back(keeper);
        }
        let folder = self.state.join(KEEPERS);
        tokio::task::spawn_blocking(move || {
            for path in std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
                if owner_of(&path).is_some_and(|keeper| Process::find(&keeper).is_none()) {
                    let _ = std::fs::remove_file(&path);
                }
            }
        });
    }

    pub async fn take(&self) -> io::Result<Keeper> {
        if let Some(keeper) = self.idle.lock().pop() {
            return Ok(keeper);
        }
        // A nursery that was killed shows only when it is asked, so one failure earns a new one.
        let id = match self.fork().await {
            Ok(id) => id,
            Err(_) => self.fork().await?,
        };
        if id.pid < 0 { Err(io::Error::from_raw_os_error(-id.pid)) } else { self.connect(&id).await }
    }

    /// A keeper that is dropped instead exits by itself.
    pub fn give_back(&self, keeper: Keeper) {
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push(keeper);
        }
    }

    /// For when an idle keeper turns out to be dead: whatever killed it may have killed the rest.
    pub fn dismiss_idle(&self) {
        self.idle.lock().clear();
    }

    pub async fn connect(&self, id: &ProcessId) -> io::Result<Keeper> {
        Ok(Keeper { socket: connect_unix(&self.state.join(keeper_socket(id))).await?, received: BytesMut::new() })
    }

    /// For a damaged record. A keeper still at work has a second name for that file, and stores its record afresh
    /// whenever it is called.
    pub async fn have_rewritten(&self, record: &Path) {
        let inode = |path: &Path| path.metadata().ok().map(|file| file.ino());
        let (wanted, entries) = (inode(record), std::fs::read_dir(self.state.join(KEEPERS)).into_iter().flatten());
        let book = entries.flatten().map(|entry| entry.path()).find(|path| inode(path) == wanted);
        if let Some(id) = book.as_deref().and_then(owner_of)
            && let Ok(mut keeper) = self.connect(&id).await
        {
            // An idle one does not answer.
            let _ = tokio::time::timeout(Duration::from_secs(5), keeper.receive()).await;
        }
    }

    /// For a keeper that was killed.
    pub fn remove_files(&self, id: &ProcessId) {
        let _ = Files::new(&self.state.join(KEEPERS), &keeper_name(id)).remove();
        let _ = std::fs::remove_file(self.state.join(keeper_socket(id)));
    }

    async fn fork(&self) -> io::Result<ProcessId> {
        let mut slot = self.nursery.lock().await;
        let mut nursery = slot.take().map_or_else(|| self.start_nursery(), Ok)?;
        let ask = async {
            nursery.write_all(&[1]).await?;
            io::Result::Ok(ProcessId { pid: nursery.read_i32().await?, seen_at: nursery.read_u64().await? })
        };
        let id = tokio::time::timeout(Duration::from_secs(10), ask).await??;
        *slot = Some(nursery);
        Ok(id)
    }

    fn start_nursery(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command = std::process::Command::new("/proc/self/exe");
        command.arg0(&*sidework_proctree::KEEPER_NAME.to_string_lossy()).env_clear().current_dir(&self.state);
        // Memory that malloc holds in its caches is never given back, and there may be thousands of keepers.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let (soft, hard) = self.file_limit;
        // SAFETY: setrlimit is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)) };
        let mut nursery = tokio::process::Command::from(command).spawn()?;
        tokio::spawn(async move { nursery.wait().await });
        ours.set_nonblocking(true)?;
        UnixStream::from_std(ours)
    }
}

fn owner_of(path: &Path) -> Option<ProcessId> {
    let (pid, seen_at) = path.file_stem()?.to_str()?.split_once('-')?;
    Some(ProcessId { pid: pid.parse().ok()?, seen_at: seen_at.parse().ok()? })
}
