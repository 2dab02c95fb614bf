//! Makes the cgroups that hold a command to its limits, in either version of the hierarchy.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use sidework_proto::{Result, fail, keeper::Cgroup, v1::ProcessLimits};

const MOUNT: &str = "/sys/fs/cgroup";

/// One for each limit. `root` is a delegated v2 cgroup, or empty for the runner's own.
pub fn create(root: &str, task_id: &str, limits: &ProcessLimits) -> Result<Vec<Cgroup>> {
    let mut made = Vec::new();
    for (controller, amount) in [("memory", limits.memory_bytes), ("pids", limits.processes.into())] {
        if amount > 0
            && let Err(error) = limit(root, task_id, controller, amount, &mut made)
        {
            remove(&made);
            fail!(
                LimitUnenforceable,
                "the runner cannot use the {controller} cgroup controller: {error}; \
                 delegate a cgroup to it and name that in runner.cgroup, or start the command without limits"
            );
        }
    }
    Ok(made)
}

pub fn remove(cgroups: &[Cgroup]) {
    for cgroup in cgroups {
        let _ = fs::remove_dir(&cgroup.path);
    }
}

fn limit(root: &str, task_id: &str, controller: &str, amount: i64, made: &mut Vec<Cgroup>) -> io::Result<()> {
    let (parent, unified) = match root {
        "" => own_cgroup(controller, &fs::read_to_string("/proc/self/cgroup")?, Path::new(MOUNT))?,
        root => (root.into(), true),
    };
    if unified {
        set(&parent, "cgroup.subtree_control", &format!("+{controller}"))?;
    }
    let path = parent.join(format!("sidework-{task_id}"));
    fs::create_dir(&path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })?;
    let value = amount.to_string();
    // Swap is limited too where the kernel counts it, or the limit would only make the command slow.
    let (limit_file, swap, events_file, events_key) = match (controller, unified) {
        ("memory", true) => ("memory.max", Some(("memory.swap.max", "0")), "memory.events", "oom_kill"),
        ("memory", false) => {
            ("memory.limit_in_bytes", Some(("memory.memsw.limit_in_bytes", &*value)), "memory.oom_control", "oom_kill")
        }
        _ => ("pids.max", None, "pids.events", "max"),
    };
    let limit = match controller {
        "memory" => format!("it reached its memory limit of {amount} bytes"),
        _ => format!("it reached its limit of {amount} processes"),
    };
    made.push(Cgroup {
        path: path.to_string_lossy().into(),
        events_file: events_file.into(),
        events_key: events_key.into(),
        limit,
    });
    set(&path, limit_file, &value)?;
    swap.filter(|(file, _)| path.join(file).exists()).map_or(Ok(()), |(file, value)| set(&path, file, value))
}

/// Never creates the file: in a folder that is not a cgroup that would look like success.
fn set(cgroup: &Path, file: &str, value: &str) -> io::Result<()> {
    io::Write::write_all(&mut fs::File::options().write(true).open(cgroup.join(file))?, value.as_bytes())
}

/// The runner's cgroup for `controller`, and whether it is in the v2 hierarchy.
fn own_cgroup(controller: &str, memberships: &str, mount: &Path) -> io::Result<(PathBuf, bool)> {
    let find = |wanted: &str| {
        let mut entries = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (controllers, path) = entries.find(|(controllers, _)| controllers.split(',').any(|name| name == wanted))?;
        Some(mount.join(controllers).join(path.trim_start_matches('/')))
    };
    match (find(controller), find("")) {
        (Some(path), _) => Ok((path, false)),
        // Only the root, which has no type, may both hold processes and limit its children.
        (None, Some(path)) if path.join("cgroup.type").exists() => {
            Err(io::Error::other("its own v2 cgroup holds processes"))
        }
        (None, Some(path)) => Ok((path, true)),
        (None, None) => Err(io::ErrorKind::Unsupported.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_own_v2_cgroup_will_do_only_if_that_is_the_root() {
        let mount = tempfile::tempdir().unwrap();
        let mount = mount.path();
        fs::create_dir(mount.join("service")).and(fs::write(mount.join("service/cgroup.type"), "domain")).unwrap();
        let own = |memberships| own_cgroup("pids", memberships, mount).map_err(|error| error.to_string());
        assert_eq!(own("0::/"), Ok((mount.into(), true)));
        assert_eq!(own("0::/service"), Err("its own v2 cgroup holds processes".into()));
        assert_eq!(own("4:pids:/old\n0::/service"), Ok((mount.join("pids/old"), false)));
    }
}
