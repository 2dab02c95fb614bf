//! Where a command's files are. They share one folder, since making a folder each would cost more than all the rest.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::COMMANDS;

const RECORD: &str = "record";
const LOG: &str = "log";
const LABELS: &str = "streams";

/// The paths of one command's files, which may not exist yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Files(PathBuf);

impl Files {
    pub fn new(folder: &Path, task_id: &str) -> Files {
        Files(folder.join(task_id))
    }

    /// Those of every command in `folder` that has a log.
    pub fn with_logs(folder: &Path) -> impl Iterator<Item = Files> + use<> {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.extension() == Some(LOG.as_ref())).map(|log| Files(log.with_extension("")))
    }

    pub(crate) fn are_of(&self, task_id: &str) -> bool {
        self.0.file_name().is_some_and(|name| name == task_id)
    }

    pub fn record(&self) -> PathBuf {
        self.0.with_extension(RECORD)
    }

    pub fn log(&self) -> PathBuf {
        self.0.with_extension(LOG)
    }

    pub(crate) fn labels(&self) -> PathBuf {
        self.0.with_extension(LABELS)
    }

    pub(crate) fn remove_log(&self) -> io::Result<()> {
        if_there(fs::remove_file(self.labels())).and(if_there(fs::remove_file(self.log())))
    }

    /// The record goes last, since only it accounts for the log.
    pub fn remove(&self) -> io::Result<()> {
        self.remove_log().and_then(|()| if_there(fs::remove_file(self.record())))
    }
}

pub(crate) fn create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn if_there(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Makes the folder, and migrates to it the first layout, `tasks/<task_id>/`. Keepers hold their files open, so
/// running commands go on.
pub fn prepare_folder(state: &Path) -> io::Result<PathBuf> {
    let (folder, former) = (state.join(COMMANDS), state.join("tasks"));
    fs::create_dir_all(&folder)?;
    if former.exists() {
        for task in fs::read_dir(&former)? {
            let task = task?;
            if !task.file_type()?.is_dir() {
                continue;
            }
            let files = Files(folder.join(task.file_name()));
            for (name, path) in [("output.log", files.log()), ("streams", files.labels()), ("record", files.record())] {
                if_there(fs::rename(task.path().join(name), path))?;
            }
        }
        fs::remove_dir_all(former)?;
    }
    Ok(folder)
}
