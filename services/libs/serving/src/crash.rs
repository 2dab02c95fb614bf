//! Lets tests kill a service at an exact place. A release build has none of it.

/// Dies as by `kill -9` if the folder that `SIDEWORK_CRASH_DIR` names holds a file called `name`.
/// The file is removed, so the restarted service gets past the place.
#[cfg(debug_assertions)]
pub fn crash_point(name: &str) {
    use std::{path::PathBuf, sync::LazyLock};

    static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::var_os("SIDEWORK_CRASH_DIR").map(Into::into));
    if FOLDER.as_ref().is_some_and(|folder| std::fs::remove_file(folder.join(name)).is_ok()) {
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    }
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn crash_point(_: &str) {}
