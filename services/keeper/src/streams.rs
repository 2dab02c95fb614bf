//! The keeper's ends of a command's pipes or terminal.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl, open},
    pty::{posix_openpt, ptsname_r, unlockpt},
    sys::{stat::Mode, termios},
    unistd::{pipe2, write},
};
use sidework_proto::keeper::{Input, Size, Spawn};
use sidework_taskdir::Writer;

use crate::{spawn::ChildEnds, sys};

/// A new pipe's size. One that fills it at a stroke is busy.
const PIPE_BYTES: usize = 64 << 10;
const BUSY_FOR: Duration = Duration::from_secs(1);
/// A terminal that is editing a line drops the rest of it in silence.
const LONGEST_LINE: usize = 4095;
/// Four times the chunks of the largest write.
const REMEMBERED_INPUTS: usize = 1024;
const CTRL_C: u8 = 3;
const CTRL_D: u8 = 4;
const CTRL_U: u8 = 21;

#[derive(Default)]
pub struct Streams {
    /// stdout, or both merged; then stderr if it is apart.
    outputs: [Option<OwnedFd>; 2],
    input: Option<OwnedFd>,
    pending: Option<Input>,
    /// The ids of the latest input that was written or is pending, oldest first.
    taken: VecDeque<u64>,
    terminal: bool,
    /// Keeps a terminal alive while the command has it closed: it may still open `/dev/tty` to prompt.
    child_side: Option<OwnedFd>,
    /// The last input did not end its line.
    mid_line: bool,
    /// How much of that line the terminal holds for editing.
    line_length: usize,
    /// While a pipe is grown: when it will count as quiet again.
    pub busy_until: Option<Instant>,
    buffer: Vec<u8>,
}

impl Streams {
    pub fn open(order: &Spawn) -> io::Result<(Streams, ChildEnds)> {
        let (mut streams, mut child) = (Streams::default(), ChildEnds::default());
        if let Some(size) = order.terminal {
            let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
            let master = posix_openpt(flags | OFlag::O_NONBLOCK)?;
            unlockpt(&master)?;
            let slave = open(ptsname_r(&master)?.as_str(), flags, Mode::empty())?;
            sys::resize(master.as_fd(), size);
            let mut modes = termios::tcgetattr(&slave)?;
            modes.input_flags |= termios::InputFlags::IUTF8;
            termios::tcsetattr(&slave, termios::SetArg::TCSANOW, &modes)?;
            streams.outputs[0] = Some(master.as_fd().try_clone_to_owned()?);
            (streams.input, streams.terminal, streams.child_side) =
                (Some(master.into()), true, Some(slave.try_clone()?));
            return Ok((streams, [Some(slave.try_clone()?), Some(slave.try_clone()?), Some(slave)]));
        }
        let own = |end: OwnedFd| fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(|_| Some(end));
        for stream in 0..=usize::from(order.separate_stderr) {
            let (reading, writing) = pipe2(OFlag::O_CLOEXEC)?;
            (streams.outputs[stream], child[stream + 1]) = (own(reading)?, Some(writing));
        }
        if let [_, Some(stdout), stderr @ None] = &mut child {
            // One pipe for both is what keeps their order.
            *stderr = Some(stdout.try_clone()?);
        }
        if order.open_stdin {
            let (reading, writing) = pipe2(OFlag::O_CLOEXEC)?;
            (streams.input, child[0]) = (own(writing)?, Some(reading));
        }
        Ok((streams, child))
    }

    pub fn output(&self, stream: usize) -> Option<BorrowedFd<'_>> {
        self.outputs[stream].as_ref().map(AsFd::as_fd)
    }

    pub fn shell_exited(&mut self) {
        self.child_side = None;
    }

    pub fn outputs_closed(&self) -> bool {
        self.outputs.iter().all(Option::is_none)
    }

    pub fn pipe_inode(&self) -> u64 {
        let pipe = self.output(0).filter(|_| !self.terminal);
        pipe.and_then(|pipe| nix::sys::stat::fstat(pipe).ok()).map_or(0, |stat| stat.st_ino)
    }

    /// Moves one batch of output to the log. Says whether there was any.
    pub fn pump(&mut self, stream: usize, log: &mut Writer) -> bool {
        let Some(source) = self.outputs[stream].as_ref().map(AsFd::as_fd) else { return false };
        let spliced = if self.terminal { None } else { log.splice_from(source) };
        let moved = spliced.unwrap_or_else(|| {
            self.buffer.clear();
            // Most commands are read only once this way, and a large buffer would cost them a mapping.
            // With two streams, a short read would let one cut into a write to the other.
            self.buffer.reserve(if log.total() == 0 && !log.record.labelled { 1024 } else { 4 * PIPE_BYTES });
            sys::read_into(source, &mut self.buffer).inspect(|_| log.append(&self.buffer, stream == 1))
        });
        match moved {
            Err(Errno::EAGAIN) => {}
            // A terminal that nobody has open any more gives EIO.
            Ok(0) | Err(_) => self.outputs[stream] = None,
            // Pipe memory has a quota for each user, so only a busy pipe grows, and a refusal is fine.
            Ok(PIPE_BYTES..) if self.busy_until.replace(Instant::now() + BUSY_FOR).is_none() => {
                let _ = fcntl(source, FcntlArg::F_SETPIPE_SZ(1 << 20));
            }
            Ok(_) => {}
        }
        moved.is_ok_and(|size| size > 0)
    }

    /// Gives the quota back. A pipe that is too full for that will be found busy again.
    pub fn shrink_if_quiet(&mut self, now: Instant) {
        if self.busy_until.take_if(|until| *until <= now).is_some() {
            for pipe in self.outputs.iter().flatten() {
                let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32));
            }
        }
    }

    /// Takes what is waiting now, though a leftover process may never stop adding to it.
    pub fn drain(&mut self, log: &mut Writer) {
        for stream in 0..2 {
            let enough = log.total() + (1 << 20);
            while log.total() < enough && self.pump(stream, log) {}
        }
    }

    pub fn resize(&self, size: Size) {
        if let Some(terminal) = self.input.as_ref().filter(|_| self.terminal) {
            sys::resize(terminal.as_fd(), size);
        }
    }

    pub fn blocked_input(&self) -> Option<BorrowedFd<'_>> {
        self.input.as_ref().filter(|_| self.pending.is_some()).map(AsFd::as_fd)
    }

    /// Input left waiting by a runner that has died goes first.
    pub fn queue_input(&mut self, mut input: Input) {
        if input.id.is_some_and(|id| self.taken.contains(&id)) {
            self.pending.get_or_insert_default();
            return;
        }
        if self.taken.len() == REMEMBERED_INPUTS {
            self.taken.pop_front();
        }
        self.taken.extend(input.id);
        self.mid_line = input.data.last().map_or(self.mid_line, |last| !matches!(*last, b'\n' | b'\r' | CTRL_D));
        if self.terminal && std::mem::take(&mut input.close) {
            // In mid-line the first only hands over the line.
            input.data.extend(std::iter::repeat_n(CTRL_D, 1 + usize::from(std::mem::take(&mut self.mid_line))));
        }
        let pending = self.pending.get_or_insert_default();
        pending.data.append(&mut input.data);
        (pending.close, pending.id) = (pending.close | input.close, pending.id.or(input.id));
    }

    /// Writes what fits. Once the waiting input is done with, gives 0 or the errno that refused it.
    pub fn feed(&mut self) -> Option<i32> {
        let pending = self.pending.as_mut()?;
        let edits_lines = |input: &OwnedFd| {
            termios::tcgetattr(input).is_ok_and(|modes| modes.local_flags.contains(termios::LocalFlags::ICANON))
        };
        let editing = self.terminal && self.input.as_ref().is_some_and(edits_lines);
        if editing && line_lengths(self.line_length, &pending.data).any(|length| length > LONGEST_LINE) {
            return Some(self.refuse(Errno::EMSGSIZE));
        }
        while !pending.data.is_empty() {
            let open = self.input.as_ref().filter(|_| !self.terminal || self.outputs[0].is_some());
            match open.map_or(Err(Errno::EPIPE), |input| write(input, &pending.data)) {
                Ok(size) => {
                    let last = editing.then(|| line_lengths(self.line_length, &pending.data[..size]).last());
                    self.line_length = last.flatten().unwrap_or(0);
                    pending.data.drain(..size);
                }
                Err(Errno::EAGAIN) => return None,
                Err(errno) => return Some(self.refuse(errno)),
            }
        }
        if self.pending.take()?.close {
            self.input = None;
        }
        Some(0)
    }

    pub fn last_taken(&self) -> Option<u64> {
        self.taken.back().copied()
    }

    /// Forgets the waiting input, so that a repeat of it is refused too.
    fn refuse(&mut self, errno: Errno) -> i32 {
        let first = self.pending.take().and_then(|pending| pending.id);
        self.taken.truncate(self.taken.iter().position(|id| Some(*id) == first).unwrap_or(usize::MAX));
        errno as i32
    }
}

/// Of each line in `data`, where the first goes on from `begun` bytes. Ctrl-C and Ctrl-U discard a line.
fn line_lengths(mut begun: usize, data: &[u8]) -> impl Iterator<Item = usize> {
    let lines = data.split(|byte| matches!(*byte, b'\n' | b'\r' | CTRL_C | CTRL_D | CTRL_U));
    lines.map(move |line| line.len() + std::mem::take(&mut begun))
}

#[cfg(test)]
mod tests {
    use sidework_proto::keeper::Record;
    use sidework_taskdir::Files;

    use super::*;

    #[test]
    fn a_first_write_is_taken_whole_before_the_other_stream_has_its_turn() {
        let folder = tempfile::tempdir().unwrap();
        let (files, stock) = (Files::new(folder.path(), "task"), Files::new(folder.path(), "keeper"));
        let record = Record { labelled: true, ..Record::default() };
        let mut log = Writer::claim(files, stock, record, 1 << 20).unwrap().unwrap();
        let (mut streams, ends) = Streams::open(&Spawn { separate_stderr: true, ..Spawn::default() }).unwrap();
        write(ends[1].as_ref().unwrap(), &[b'o'; 3000]).unwrap();
        streams.pump(0, &mut log);
        assert_eq!(log.total(), 3000);
    }
}
