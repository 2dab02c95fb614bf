//! The private folder that holds everything a server stores.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

/// A file that marks a state folder as a copy, whose records name processes that are not its own.
pub const RESTORATION: &str = "backup-id";

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

impl StateDir {
    /// Makes the folder if need be, and closes it to other users.
    pub fn open(path: &Path) -> Result<StateDir> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let metadata = fs::metadata(path)?;
            if metadata.uid() != nix::unistd::geteuid().as_raw() || metadata.mode() & 0o1000 != 0 {
                bail!("it belongs to another user or is shared; choose a folder of your own with --state-dir");
            }
            fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
            Ok(StateDir(path.canonicalize()?))
        };
        open().with_context(|| format!("cannot use the state folder {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// The internal socket of `coordinator`, `runner` or `subagent`.
    pub fn socket_of(&self, service: &str) -> PathBuf {
        self.0.join(format!("{service}.sock"))
    }

    /// Takes the folder for one role until the file is dropped, giving a dying predecessor a moment to let go.
    pub fn lock(&self, role: &str) -> Result<File> {
        // A launcher that waited long could take over from one that had only just been shut down.
        let patience = Duration::from_millis(if role == "server" { 50 } else { 3000 });
        let file = File::create(self.join(&format!("{role}.lock")))
            .with_context(|| format!("cannot write in the state folder {}", self.0.display()))?;
        let started = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the state folder"),
                Err(TryLockError::WouldBlock) if started.elapsed() > patience => bail!(
                    "another sidework {role} already uses the state folder {}; end it with {}, \
                     or choose another folder with --state-dir",
                    self.0.display(),
                    if ["runner", "subagent"].contains(&role) { "SIGTERM" } else { "`sidework shutdown`" }
                ),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Differs in each backup, and is empty in a folder that never was one.
    pub fn restoration(&self) -> String {
        fs::read_to_string(self.join(RESTORATION)).unwrap_or_default()
    }

    /// The text of a file that is made once and then kept: the token, or a service's lasting id.
    pub fn lasting(&self, name: &str, make: impl FnOnce() -> String) -> Result<String> {
        let path = self.join(name);
        let read = || match fs::read_to_string(&path) {
            Ok(text) => match text.trim_start_matches('\u{feff}').trim() {
                "" => bail!("it is empty; remove it to have a new one made"),
                text => Ok(text.to_owned()),
            },
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let (text, draft) = (make(), path.with_extension("new"));
                let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
                writeln!(file, "{text}")?;
                file.sync_all()?;
                fs::rename(draft, &path)?;
                Ok(text)
            }
            Err(error) => Err(error.into()),
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }
}
