//! The person's own terminal: its size, its modes and its keys.

use std::io::{IsTerminal, Read, stdin, stdout};

use nix::{
    sys::termios::{self, LocalFlags, SetArg, Termios},
    unistd::{getpgrp, tcgetpgrp},
};
use sidework_client::v1::TerminalSize;
use tokio::sync::mpsc;

nix::ioctl_read_bad!(window_size, nix::libc::TIOCGWINSZ, nix::pty::Winsize);

pub fn size() -> Option<TerminalSize> {
    let mut size = nix::pty::Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize`.
    unsafe { window_size(nix::libc::STDOUT_FILENO, &mut size) }.ok()?;
    (size.ws_col > 0)
        .then(|| TerminalSize { rows: size.ws_row.min(1000).into(), columns: size.ws_col.min(1000).into() })
}

/// Whether a person is at the keyboard, and this process may read it without being stopped or fighting a pager.
pub fn is_attended() -> bool {
    stdout().is_terminal() && tcgetpgrp(stdin()) == Ok(getpgrp())
}

/// Puts the terminal's modes back when it is dropped.
pub struct Modes(Termios);

impl Modes {
    /// Every key goes through untouched, Ctrl-C too.
    pub fn raw() -> Option<Modes> {
        Modes::change(termios::cfmakeraw)
    }

    /// Keys come one at a time and unseen, and Ctrl-C still signals.
    pub fn keys() -> Option<Modes> {
        Modes::change(|modes| modes.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO))
    }

    fn change(change: impl FnOnce(&mut Termios)) -> Option<Modes> {
        let before = termios::tcgetattr(stdin()).ok().filter(|_| is_attended())?;
        let mut modes = before.clone();
        change(&mut modes);
        termios::tcsetattr(stdin(), SetArg::TCSANOW, &modes).ok().map(|()| Modes(before))
    }
}

impl Drop for Modes {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), SetArg::TCSANOW, &self.0);
    }
}

/// What stdin gives, until it ends. Reading pauses while nobody takes it.
pub fn input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(size @ 1..) = stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..size].to_vec()).is_err() {
                break;
            }
        }
    });
    receiver
}
