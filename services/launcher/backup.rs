//! `sidework backup` and `sidework restore`. A backup is a state folder, without what only a live server has.

use std::{
    collections::HashMap,
    fs,
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use sidework_serving::RESTORATION;

/// In this order, so that whatever a copied store refers to is in a later copy.
const STORES: [&str; 2] = ["coordinator.db", "subagent.db"];
const KEPT: [&str; 7] = ["token", "coordinator-id", "runner-id", "subagent-id", "commands", "tasks", "worktrees"];

pub fn back_up(state: &Path, to: &Path) -> Result<u8> {
    ensure!(STORES.iter().chain(&KEPT).any(|name| state.join(name).exists()), "{} holds no state", state.display());
    if state.join("coordinator-id").exists() && !state.join(STORES[0]).exists() {
        eprintln!("sidework: this server's store is in PostgreSQL and is not copied; back it up with pg_dump");
    }
    copy_state(state, to).with_context(|| format!("cannot back up to {}", to.display()))
}

pub fn restore(from: &Path, state: &Path) -> Result<u8> {
    ensure!(from.join(RESTORATION).exists(), "{} is not a finished backup", from.display());
    copy_state(from, state).with_context(|| format!("cannot restore to {}", state.display()))
}

fn copy_state(from: &Path, to: &Path) -> Result<u8> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(to)?;
    // A new volume has this.
    let empty = fs::read_dir(to)?.flatten().all(|entry| entry.file_name() == "lost+found");
    ensure!(empty, "it is not empty; choose a new folder, or move what is there away");
    let to = sidework_serving::StateDir::open(to)?;
    ensure!(
        !KEPT.iter().any(|name| from.join(name).canonicalize().is_ok_and(|kept| to.path().starts_with(kept))),
        "it is inside what would be copied"
    );
    for name in STORES.iter().filter(|name| from.join(name).exists()) {
        sidework_store::copy_sqlite(&from.join(name), &to.join(name))?;
    }
    let mut linked = Linked::new();
    for name in KEPT {
        copy(&from.join(name), &to.join(name), &mut linked).with_context(|| format!("cannot copy {name}"))?;
    }
    nix::unistd::syncfs(fs::File::open(to.path())?)?;
    to.lasting(RESTORATION, sidework_proto::id::unique).map(|_| 0)
}

/// The copies of files that have several names, by device and inode.
type Linked = HashMap<(u64, u64), PathBuf>;

/// What a running server deletes meanwhile is passed over.
fn copy(from: &Path, to: &Path, linked: &mut Linked) -> io::Result<()> {
    let copied = fs::symlink_metadata(from).and_then(|entry| {
        if entry.is_dir() {
            fs::create_dir(to)?;
            fs::read_dir(from)?
                .try_for_each(|child| child.and_then(|child| copy(&child.path(), &to.join(child.file_name()), linked)))
        } else if entry.is_symlink() {
            symlink(fs::read_link(from)?, to)
        } else if let Some(first) = linked.get(&(entry.dev(), entry.ino())).filter(|_| entry.nlink() > 1) {
            // A backup's file system need not have hard links.
            fs::hard_link(first, to).or_else(|_| fs::copy(from, to).map(drop))
        } else if entry.is_file() {
            fs::copy(from, to)?;
            linked.extend((entry.nlink() > 1).then(|| ((entry.dev(), entry.ino()), to.into())));
            Ok(())
        } else {
            Ok(())
        }
    });
    copied.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
