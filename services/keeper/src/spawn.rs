//! Starts the command in a session of its own, the way `vfork` does: nothing is copied, and a failure before
//! `exec` comes back with its cause.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    ptr,
};

use nix::errno::Errno;
use sidework_proto::{
    Reason, Result,
    keeper::{Spawn, User},
};

/// What the child gets as descriptors 0, 1 and 2. `None` leaves the keeper's `/dev/null`.
pub type ChildEnds = [Option<OwnedFd>; 3];

#[derive(Clone, Copy)]
enum Step {
    Cgroup,
    Streams,
    User,
    Folder,
    Exec,
}

struct Plan<'a> {
    ends: &'a ChildEnds,
    terminal: bool,
    umask: Option<u32>,
    user: Option<User>,
    cgroups: Vec<File>,
    cwd: CString,
    candidates: Vec<CString>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<(Step, Errno)>,
}

/// Returns the child's pid once it has called `exec`.
pub fn spawn(order: &Spawn, ends: &ChildEnds) -> Result<i32> {
    let argv = c_strings(order.argv.iter().map(String::as_bytes))?;
    let env = c_strings(order.env.iter().map(Vec::as_slice))?;
    let join = |path: &String| File::options().write(true).open(Path::new(path).join("cgroup.procs"));
    let cgroups = order.cgroups.iter().map(|cgroup| join(&cgroup.path)).collect::<io::Result<_>>();
    let pointers = |strings: &[CString]| strings.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
    let mut plan = Plan {
        ends,
        terminal: order.terminal.is_some(),
        umask: order.umask,
        user: order.user,
        cgroups: cgroups.map_err(|error| explain(order, Step::Cgroup, &error))?,
        cwd: c_strings([order.cwd.as_bytes()].into_iter())?.remove(0),
        candidates: c_strings(candidates(order).iter().map(Vec::as_slice))?,
        argv: pointers(&argv),
        env: pointers(&env),
        failure: None,
    };
    let mut stack = Vec::<u128>::with_capacity(2048);
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: this process sleeps until the child has called exec or exited, so the child has `stack` and `plan`
    // to itself. Every signal is blocked and none has a handler.
    let pid = unsafe { libc::clone(child, stack.as_mut_ptr().add(2048).cast(), flags, (&raw mut plan).cast()) };
    if pid < 0 {
        return Err(sidework_taskdir::refusal("start a process", &io::Error::last_os_error()));
    }
    let Some((step, errno)) = plan.failure else { return Ok(pid) };
    let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid), None);
    Err(explain(order, step, &errno.into()))
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a [u8]>) -> Result<Vec<CString>> {
    let strings = texts.map(CString::new).collect::<Result<_, _>>();
    strings.map_err(|_| Reason::InvalidArgument.error("a command cannot hold a NUL byte"))
}

/// The paths to try, by the command's own `PATH`.
fn candidates(order: &Spawn) -> Vec<Vec<u8>> {
    if order.program.contains('/') {
        return vec![order.program.clone().into()];
    }
    let path = order.env.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or(b"/usr/bin:/bin");
    let join = |folder: &[u8]| [if folder.is_empty() { b"." } else { folder }, b"/", order.program.as_bytes()].concat();
    path.split(|byte| *byte == b':').map(join).collect()
}

fn explain(order: &Spawn, step: Step, error: &io::Error) -> sidework_proto::Error {
    let shown = |text: &str| text[..text.floor_char_boundary(500)].to_owned();
    match step {
        Step::Cgroup => Reason::LimitUnenforceable.error(format_args!("cannot enter the task's cgroup: {error}; run the runner in a child of runner.cgroup")),
        Step::Streams => sidework_taskdir::refusal("connect the command's streams", error),
        Step::User => Reason::SpawnFailed.error(format_args!("cannot become runner.user: {error}")),
        Step::Folder => Reason::BadDirectory.error(format_args!(
            "cannot work in {:?}: {error}; give a folder that exists on the runner",
            shown(&order.cwd)
        )),
        Step::Exec if error.kind() == io::ErrorKind::ArgumentListTooLong => Reason::SpawnFailed.error(
            "its arguments and its whole environment together pass Linux's limit, a quarter of `ulimit -s`; pass data in a file",
        ),
        Step::Exec => Reason::SpawnFailed.error(format_args!("cannot run {:?}: {error}", shown(&order.program))),
    }
}

extern "C" fn child(plan: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Plan` and does not touch it until this process is done with it.
    let plan = unsafe { &mut *plan.cast::<Plan>() };
    plan.failure = become_command(plan).err();
    127
}

/// Runs in the keeper's memory, so it only makes system calls: no allocation, no unwinding.
fn become_command(plan: &Plan) -> Result<(), (Step, Errno)> {
    let check = |step, result: isize| if result < 0 { Err((step, Errno::last())) } else { Ok(()) };
    // SAFETY: every pointer is to a NUL-terminated string, or a null-terminated list of them, that `spawn` keeps alive.
    unsafe {
        for cgroup in &plan.cgroups {
            check(Step::Cgroup, libc::write(cgroup.as_raw_fd(), c"0".as_ptr().cast(), 1))?;
        }
        check(Step::Streams, libc::setsid() as isize)?;
        for (target, end) in (0..).zip(plan.ends) {
            if let Some(end) = end {
                check(Step::Streams, libc::dup2(end.as_raw_fd(), target) as isize)?;
            }
        }
        if plan.terminal {
            check(Step::Streams, libc::ioctl(0, libc::TIOCSCTTY, 0) as isize)?;
        }
        if let Some(User { uid, gid }) = plan.user {
            // A program that opens /dev/stdout needs to own what is behind it.
            for end in plan.ends.iter().flatten() {
                check(Step::User, libc::fchown(end.as_raw_fd(), uid, gid) as isize)?;
            }
            // The raw calls, since libc's would try to change the keeper's threads too.
            check(Step::User, libc::syscall(libc::SYS_setresgid, gid, gid, gid) as isize)?;
            check(Step::User, libc::syscall(libc::SYS_setresuid, uid, uid, uid) as isize)?;
        }
        check(Step::Folder, libc::chdir(plan.cwd.as_ptr()) as isize)?;
        if let Some(mask) = plan.umask {
            libc::umask(mask);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut());
        let mut cause = Errno::ENOENT;
        for candidate in &plan.candidates {
            libc::execve(candidate.as_ptr(), plan.argv.as_ptr(), plan.env.as_ptr());
            if !matches!(Errno::last(), Errno::ENOENT | Errno::ENOTDIR) {
                cause = Errno::last();
            }
        }
        Err((Step::Exec, cause))
    }
}
