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
    let (parent, unified) = if root.is_empty() { own_cgroup(controller)? } else { (root.into(), true) };
    // Only the root, which has no type, may both hold processes and limit its children.
    if unified && root.is_empty() && parent.join("cgroup.type").exists() {
        return Err(io::Error::other("its own v2 cgroup holds processes"));
    }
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
fn own_cgroup(controller: &str) -> io::Result<(PathBuf, bool)> {
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    let find = |wanted: &str| {
        let mut entries = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (controllers, path) = entries.find(|(controllers, _)| controllers.split(',').any(|name| name == wanted))?;
        Some(Path::new(MOUNT).join(controllers).join(path.trim_start_matches('/')))
    };
    let v1 = find(controller).map(|path| (path, false));
    v1.or_else(|| find("").map(|path| (path, true))).ok_or_else(|| io::ErrorKind::Unsupported.into())
}
