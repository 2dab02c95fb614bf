//! Makes the cgroups that hold a command to its limits, in either version of the hierarchy.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use sidework_proto::{Result, fail, keeper::Cgroup, v1::ProcessLimits};

const MOUNT: &str = "/sys/fs/cgroup";
/// Linux has no more, and refuses a higher limit.
const MOST_PIDS: i64 = 1 << 22;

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
        check_may_limit_children(&parent)?;
        set(&parent, "cgroup.subtree_control", &format!("+{controller}"))?;
    }
    let path = parent.join(format!("sidework-{task_id}"));
    fs::create_dir(&path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })?;
    let value = if controller == "pids" { amount.min(MOST_PIDS) } else { amount }.to_string();
    // Swap is limited too where the kernel counts it, or the limit would only make the command slow.
    let (limit_file, swap, events_file, events_key) = match (controller, unified) {
        ("memory", true) => ("memory.max", Some(("memory.swap.max", "0")), "memory.events", "oom"),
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

/// Only the root, which has no type, may both hold processes and limit its children. Any other would accept `+pids`,
/// and be unusable from then on.
fn check_may_limit_children(cgroup: &Path) -> io::Result<()> {
    if cgroup.join("cgroup.type").exists() && !fs::read_to_string(cgroup.join("cgroup.procs"))?.is_empty() {
        return Err(io::Error::other(format!("the v2 cgroup {} holds processes", cgroup.display())));
    }
    Ok(())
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
        (None, Some(path)) => Ok((path, true)),
        (None, None) => Err(io::ErrorKind::Unsupported.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_own_cgroup_is_found_in_either_hierarchy() {
        let own = |memberships| own_cgroup("pids", memberships, Path::new("/m")).unwrap();
        assert_eq!(own("0::/service"), ("/m/service".into(), true));
        assert_eq!(own("4:pids:/old\n0::/service"), ("/m/pids/old".into(), false));
    }

    #[test]
    fn a_v2_cgroup_with_processes_is_left_as_it_is() {
        let parent = tempfile::tempdir().unwrap();
        for (file, text) in [("cgroup.type", "domain"), ("cgroup.procs", "1\n"), ("cgroup.subtree_control", "")] {
            fs::write(parent.path().join(file), text).unwrap();
        }
        let limits = ProcessLimits { processes: 3, ..Default::default() };
        let refusal = create(parent.path().to_str().unwrap(), "task", &limits).unwrap_err();
        assert!(refusal.message.contains("holds processes"), "{refusal}");
        assert_eq!(fs::read_to_string(parent.path().join("cgroup.subtree_control")).unwrap(), "");
    }
}
