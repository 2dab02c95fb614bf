//! Lets tests kill a service at an exact place. A release build has none of it.

/// Dies as by `kill -9` if the folder that `SIDEWORK_CRASH_DIR` names holds a file called `name`. The file is
/// removed, so the restarted service gets past the place. One that holds a number lets that many pass first.
#[cfg(debug_assertions)]
pub fn crash_point(name: impl std::fmt::Display) {
    use std::{
        fs,
        path::PathBuf,
        sync::{LazyLock, Mutex},
    };

    static FOLDER: LazyLock<Option<Mutex<PathBuf>>> =
        LazyLock::new(|| std::env::var_os("SIDEWORK_CRASH_DIR").map(|folder| Mutex::new(folder.into())));
    let Some(Ok(folder)) = FOLDER.as_ref().map(Mutex::lock) else { return };
    let file = folder.join(name.to_string());
    match fs::read_to_string(&file).map(|text| text.parse::<u32>()) {
        // In place, since a file that the test has just removed must stay so.
        Ok(Ok(passes @ 1..)) => {
            let reopened = fs::File::options().write(true).truncate(true).open(&file);
            let _ =
                reopened.and_then(|mut file| std::io::Write::write_all(&mut file, (passes - 1).to_string().as_bytes()));
        }
        Ok(_) if fs::remove_file(&file).is_ok() => drop(nix::sys::signal::raise(nix::sys::signal::SIGKILL)),
        Ok(_) | Err(_) => {}
    }
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn crash_point(_: impl std::fmt::Display) {}
