//! Safe wrappers for the system calls that `nix` lacks, or has only in a form that costs memory.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use nix::errno::Errno;
use sidework_proto::keeper::{Size, exit::Status};

/// The raw call, because glibc refuses to reset the two signals that its own `posix_spawn` leaves ignored.
pub fn default_action(signal: i32) {
    let action = [0u64; 4];
    // SAFETY: all zeroes is SIG_DFL with no flags and an empty mask, and the old action is not asked for.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, action.as_ptr(), 0usize, 8usize) };
}

/// Must be called before this process opens anything of its own.
pub fn close_above_stderr() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns these; they were inherited.
        unsafe { libc::close(descriptor) };
    }
}

/// Reads into the spare capacity, so that only the pages that receive data are ever touched.
pub fn read_into(source: BorrowedFd, buffer: &mut Vec<u8>) -> nix::Result<usize> {
    let spare = buffer.spare_capacity_mut();
    // SAFETY: the kernel writes at most `spare.len()` bytes there.
    let size = Errno::result(unsafe { libc::read(source.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) })?;
    // SAFETY: it has just initialised that many.
    unsafe { buffer.set_len(buffer.len() + size as usize) };
    Ok(size as usize)
}

#[derive(Clone, Copy)]
pub enum Want {
    Read,
    Write,
}

/// Which of `sources` are ready, a hang-up included. All signals are blocked, so nothing interrupts it.
pub fn poll<const N: usize>(sources: [Option<(BorrowedFd, Want)>; N], timeout: Option<Duration>) -> [bool; N] {
    let mut entries = sources.map(|source| match source {
        Some((fd, Want::Read)) => libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 },
        Some((fd, Want::Write)) => libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLOUT, revents: 0 },
        None => libc::pollfd { fd: -1, events: 0, revents: 0 },
    });
    let timeout = timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000) as i32);
    // SAFETY: the array holds N entries, and the kernel passes over negative descriptors.
    unsafe { libc::poll(entries.as_mut_ptr(), N as libc::nfds_t, timeout) };
    entries.map(|entry| entry.revents != 0)
}

pub enum Reaped {
    Child {
        pid: i32,
        status: Status,
        cpu_micros: u64,
        peak_bytes: u64,
    },
    NoneYet,
    /// A subreaper with no child has no descendant either.
    NoChildren,
}

pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `rusage` is plain numbers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live locals.
    match unsafe { libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage) } {
        0 => Reaped::NoneYet,
        ..0 => Reaped::NoChildren,
        pid => Reaped::Child {
            pid,
            status: match libc::WIFEXITED(status) {
                true => Status::Code(libc::WEXITSTATUS(status)),
                false => Status::Signal(libc::WTERMSIG(status)),
            },
            cpu_micros: [usage.ru_utime, usage.ru_stime]
                .iter()
                .map(|t| (t.tv_sec * 1_000_000 + t.tv_usec) as u64)
                .sum(),
            peak_bytes: usage.ru_maxrss as u64 * 1024,
        },
    }
}

/// `group` must be that of an unreaped child, which keeps its number from being recycled.
pub fn signal_group(group: i32, signal: i32) {
    // Group 0 would be our own, and 1 every process there is.
    if group > 1 {
        // SAFETY: killpg takes no pointers.
        unsafe { libc::killpg(group, signal) };
    }
}

/// The kernel then sends SIGWINCH to the terminal's foreground group.
pub fn resize(terminal: BorrowedFd, size: Size) {
    let size = libc::winsize { ws_row: size.rows as u16, ws_col: size.columns as u16, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ reads one `winsize`.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) };
}

pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only returns free pages to the kernel.
    unsafe {
        libc::malloc_trim(0);
    }
}
