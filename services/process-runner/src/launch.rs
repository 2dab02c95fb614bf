//! Turns what a caller asked for into exactly what a keeper executes: program, arguments and environment.

use std::{collections::BTreeMap, os::unix::ffi::OsStringExt, path::Path};

use sidework_proto::{
    Result,
    env::is_withheld,
    keeper::{Size, Spawn},
    runner::Launch,
};
use sidework_settings::Settings;

use crate::{cgroup, user::WorkUser};

/// Linux refuses any one argument of 128 KiB or more.
const LONGEST_ARGUMENT: usize = 120 << 10;

/// Nobody is there to page, edit or type a password.
const UNATTENDED: [(&str, &str); 9] = [
    ("NO_COLOR", "1"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GH_PAGER", "cat"),
    ("MANPAGER", "cat"),
    ("SYSTEMD_PAGER", "cat"),
    ("AWS_PAGER", ""),
    // A message that git has prepared is taken as it is, and a commit without one fails.
    ("GIT_EDITOR", "true"),
    ("GCM_INTERACTIVE", "never"),
];
/// These would undo `NO_COLOR`, or describe some other shell.
const MISLEADING: [&str; 6] = ["FORCE_COLOR", "CLICOLOR_FORCE", "COLUMNS", "LINES", "OLDPWD", "_"];

pub struct Launcher {
    shell: &'static str,
    own_env: Vec<(Vec<u8>, Vec<u8>)>,
    key_variables: Vec<String>,
    boot_id: String,
    log_cap: u64,
    report_step: u64,
    cgroup_root: String,
    user: WorkUser,
}

impl Launcher {
    pub fn new(settings: &Settings, boot_id: &str, user: WorkUser) -> Launcher {
        let shells = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"];
        let mut launcher = Launcher {
            shell: shells.into_iter().find(|shell| Path::new(shell).exists()).unwrap_or("/bin/sh"),
            own_env: Vec::new(),
            key_variables: settings.key_variables(),
            boot_id: boot_id.into(),
            log_cap: settings.output.task_cap(),
            report_step: (settings.output.max_total.0 / 64).min(16 << 20),
            cgroup_root: settings.runner.cgroup.clone(),
            user,
        };
        launcher.own_env = std::env::vars_os()
            .filter(|(name, value)| launcher.inherits(&name.to_string_lossy(), &value.to_string_lossy()))
            .map(|(name, value)| (name.into_vec(), value.into_vec()))
            .collect();
        launcher
    }

    fn inherits(&self, name: &str, value: &str) -> bool {
        !is_withheld(name, value) && !MISLEADING.contains(&name) && !self.key_variables.iter().any(|key| key == name)
    }

    /// Makes the task's cgroups, if it has limits. Safe to repeat.
    pub fn plan(&self, task_id: &str, launch: &Launch) -> Result<Spawn> {
        let fallback = Default::default();
        let spec = launch.spec.as_ref().unwrap_or(&fallback);
        let user_env = self.user.env();
        let mut env: BTreeMap<&[u8], &[u8]> = BTreeMap::from([(&b"GIT_TERMINAL_PROMPT"[..], &b"0"[..])]);
        if launch.base_env.is_empty() {
            env.extend(self.own_env.iter().map(|(name, value)| (&name[..], &value[..])));
        }
        let inherited = launch.base_env.iter().map(as_strs).filter(|(name, value)| self.inherits(name, value));
        let term = if spec.terminal.is_some() { "xterm-256color" } else { "dumb" };
        let fixed = UNATTENDED.into_iter().chain([("TERM", term), ("SHELL", self.shell), ("PWD", &spec.cwd)]);
        let layers = inherited
            .chain(user_env.iter().map(|(name, value)| (*name, value.as_str())))
            .chain(fixed)
            .chain(spec.env.iter().map(as_strs));
        env.extend(layers.map(|(name, value)| (name.as_bytes(), value.as_bytes())));

        let argv = if spec.argv.is_empty() { shell_arguments(self.shell, &spec.command) } else { spec.argv.clone() };
        Ok(Spawn {
            task_id: task_id.into(),
            boot_id: self.boot_id.clone(),
            program: argv[0].clone(),
            argv,
            env: env.into_iter().map(|(name, value)| [name, b"=", value].concat()).collect(),
            cwd: spec.cwd.clone(),
            open_stdin: spec.open_stdin,
            terminal: spec.terminal.map(|size| Size { rows: size.rows as u32, columns: size.columns as u32 }),
            separate_stderr: spec.separate_stderr,
            log_cap: self.log_cap,
            report_step: self.report_step,
            cgroups: cgroup::create(&self.cgroup_root, task_id, &spec.limits.unwrap_or_default())?,
            lazy_report: launch.lazy_report,
            user: self.user.id,
            umask: spec.umask.map(|mask| mask as u32 & 0o777),
        })
    }
}

fn as_strs<'a>((name, value): (&'a String, &'a String)) -> (&'a str, &'a str) {
    (name, value)
}

/// A command too long for one argument travels in several, which the shell joins and then forgets.
fn shell_arguments(shell: &str, command: &str) -> Vec<String> {
    if command.len() <= LONGEST_ARGUMENT {
        // Without `--`, a command that begins with a sign would be read as an option.
        let guard = command.starts_with(['-', '+']).then_some("--");
        return [shell, "-c"].into_iter().chain(guard).chain([command]).map(String::from).collect();
    }
    let mut pieces = Vec::new();
    let mut rest = command;
    while !rest.is_empty() {
        let (piece, later) = rest.split_at(rest.floor_char_boundary(LONGEST_ARGUMENT));
        pieces.push(piece.to_owned());
        rest = later;
    }
    let joined: String = (1..=pieces.len()).map(|number| format!("${{{number}}}")).collect();
    [shell.into(), "-c".into(), format!("eval \"set --;{joined}\""), shell.into()].into_iter().chain(pieces).collect()
}
