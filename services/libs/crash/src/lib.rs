//! Lets tests break a service at an exact place. A release build has none of it.

/// Dies as by `kill -9` if the place is armed.
pub fn crash_point(name: impl std::fmt::Display) {
    if is_armed(name) {
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    }
}

/// Whether the folder that `SIDEWORK_CRASH_DIR` names holds a file called `name`. The file is removed, so the next
/// try gets past the place. One that holds a number lets that many pass first.
#[cfg(debug_assertions)]
pub fn is_armed(name: impl std::fmt::Display) -> bool {
    use std::{
        fs,
        io::Write,
        path::PathBuf,
        sync::{LazyLock, Mutex},
    };

    static FOLDER: LazyLock<Option<Mutex<PathBuf>>> =
        LazyLock::new(|| std::env::var_os("SIDEWORK_CRASH_DIR").map(|folder| Mutex::new(folder.into())));
    let Some(Ok(folder)) = FOLDER.as_ref().map(Mutex::lock) else { return false };
    let file = folder.join(name.to_string());
    let Ok(text) = fs::read_to_string(&file) else { return false };
    let Ok(passes @ 1..) = text.parse::<u32>() else { return fs::remove_file(&file).is_ok() };
    // In place, since a file that the test has just removed must stay so.
    let reopened = fs::File::options().write(true).truncate(true).open(&file);
    let _ = reopened.and_then(|mut file| write!(file, "{}", passes - 1));
    false
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn is_armed(_: impl std::fmt::Display) -> bool {
    false
}
