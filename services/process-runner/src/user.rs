//! The user that does a workspace's work, when that is not the runner's own.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{self, Gid, Uid, geteuid};
use sidework_settings::Settings;

#[derive(Clone)]
pub struct WorkUser {
    /// `None` for the runner's own.
    pub id: Option<sidework_proto::keeper::User>,
    pub home: Option<PathBuf>,
    name: String,
}

impl WorkUser {
    /// Must be called before anything is spawned, which inherits what this gives up.
    pub fn adopt(settings: &Settings, own_folder: &Path) -> Result<WorkUser> {
        let given = settings.runner.user.trim();
        let own = WorkUser { id: None, home: std::env::home_dir(), name: String::new() };
        if given.is_empty() {
            return Ok(own);
        }
        let numbers = given
            .split_once(':')
            .and_then(|(uid, gid)| Some((Uid::from_raw(uid.parse().ok()?), Gid::from_raw(gid.parse().ok()?))));
        let entry = numbers
            .map_or_else(|| unistd::User::from_name(given), |(uid, _)| unistd::User::from_uid(uid))
            .ok()
            .flatten();
        let (uid, gid) = numbers
            .or(entry.as_ref().map(|entry| (entry.uid, entry.gid)))
            .with_context(|| format!("runner.user: {given:?} is neither a user's name nor UID:GID"))?;
        ensure!(!uid.is_root(), "runner.user: {given:?} is root; name an ordinary user");
        if uid == geteuid() {
            return Ok(own);
        }
        unistd::setgroups(&[])
            .context("runner.user needs a runner that is root, with CAP_SETUID, CAP_SETGID, CAP_CHOWN and CAP_KILL")?;
        // Or any setuid program would make a command root again.
        nix::sys::prctl::set_no_new_privs()?;
        let user = WorkUser {
            id: Some(sidework_proto::keeper::User { uid: uid.as_raw(), gid: gid.as_raw() }),
            home: Some(
                entry.as_ref().map(|entry| entry.dir.clone()).filter(|home| home.is_dir()).unwrap_or(own_folder.into()),
            ),
            name: entry.map_or_else(|| uid.to_string(), |entry| entry.name),
        };
        ensure!(user.on_files(|| unistd::setfsuid(uid)) == uid, "runner.user needs a runner that has CAP_SETUID");
        let key = Path::new(&settings.cluster.credentials).join("tls.key");
        ensure!(
            settings.cluster.credentials.is_empty() || user.on_files(|| File::open(&key)).is_err(),
            "runner.user could read {}, and so pose as this runner; give it mode 0600 and the owner root",
            key.display()
        );
        Ok(user)
    }

    /// What takes the place of the runner's own variables.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let home = self.home.as_ref().filter(|_| self.id.is_some()).map(|home| home.to_string_lossy().into());
        home.map(|home| vec![("HOME", home), ("USER", self.name.clone()), ("LOGNAME", self.name.clone())])
            .unwrap_or_default()
    }

    /// A program with a command's user and environment.
    pub fn command(&self, program: &str) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(program);
        command.env_clear().envs(sidework_proto::env::inheritable()).envs(self.env());
        if let Some(id) = self.id {
            command.uid(id.uid).gid(id.gid);
        }
        command
    }

    /// Runs `work` with this user's rights to files, so that no link or race can lead it to the runner's own.
    pub fn on_files<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Uid, Gid);
        impl Drop for Restore {
            fn drop(&mut self) {
                unistd::setfsuid(self.0);
                unistd::setfsgid(self.1);
            }
        }
        // These two calls change only this thread.
        let _restore = self.id.map(|id| Restore(unistd::setfsuid(id.uid.into()), unistd::setfsgid(id.gid.into())));
        work()
    }
}
