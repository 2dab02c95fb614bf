//! The person's own terminal: its size, its modes and its keys.

use std::io::{IsTerminal, Read, stdin, stdout};

use nix::{
    sys::termios::{self, LocalFlags, SetArg, SpecialCharacterIndices, Termios},
    unistd::{getpgrp, tcgetpgrp},
};
use sidework_client::v1::TerminalSize;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

/// Leaves the alternate screen, or else the cursor where it is; then shows it, and turns off mouse and paste modes.
const RESET: &[u8] = b"\x1b7\x1b[?1049l\x1b[?25h\x1b[?1l\x1b[?2004l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[m";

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
pub struct Modes {
    before: Termios,
    farewell: &'static [u8],
}

impl Modes {
    /// Every key goes through untouched, Ctrl-C too, and whatever a full-screen program turns on is turned off after.
    pub fn raw() -> Option<Modes> {
        Modes::change(RESET, termios::cfmakeraw)
    }

    /// Lines are edited as usual, but `key` ends one as Enter does.
    pub fn lines_until(key: u8) -> Option<Modes> {
        Modes::change(b"", |modes| modes.control_chars[SpecialCharacterIndices::VEOL as usize] = key)
    }

    fn change(farewell: &'static [u8], change: impl FnOnce(&mut Termios)) -> Option<Modes> {
        let before = termios::tcgetattr(stdin()).ok().filter(|_| is_attended())?;
        let mut modes = before.clone();
        change(&mut modes);
        termios::tcsetattr(stdin(), SetArg::TCSANOW, &modes).ok().map(|()| Modes { before, farewell })
    }
}

impl Drop for Modes {
    fn drop(&mut self) {
        let _ = nix::unistd::write(stdout(), self.farewell);
        let _ = termios::tcsetattr(stdin(), SetArg::TCSANOW, &self.before);
    }
}

/// True once the person presses `key`, and false at once if nobody is there. Ctrl-C still signals.
pub async fn await_key(key: u8) -> bool {
    let listen = || Modes::change(b"", |modes| modes.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO));
    let (Some(_modes), Ok(mut resumed)) = (listen(), signal(SignalKind::from_raw(nix::libc::SIGCONT))) else {
        return false;
    };
    let mut keys = input();
    loop {
        tokio::select! {
            typed = keys.recv() => match typed {
                Some(typed) if !typed.contains(&key) => {}
                typed => return typed.is_some(),
            },
            // The shell put its own modes back while this process was suspended.
            _ = resumed.recv() => std::mem::forget(listen()),
        }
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
