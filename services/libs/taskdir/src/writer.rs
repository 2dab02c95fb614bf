//! The keeper's side. Appending never fails and never blocks for long: what cannot be stored is counted.

use std::{
    fs::{self, File},
    io,
    os::{fd::BorrowedFd, unix::fs::FileExt},
};

use nix::fcntl::{SpliceFFlags, splice};
use sidework_proto::keeper::{Record, Ring};

use crate::{Files, VERSION, files::create, locate, record::Slot};

/// Less stored output than this is not worth turning into a ring when the disk fills.
const SMALLEST_RING: u64 = 8192;

pub struct Writer {
    files: Files,
    /// What this writer keeps ready, under a name that is no command's: its book of records and an empty log.
    stock: Files,
    pub record: Record,
    slot: Slot,
    /// Made at the first output, like `labels`: many commands have none.
    log: Option<File>,
    labels: Option<File>,
    cap: u64,
    total: u64,
}

impl Writer {
    /// Takes a task's id by storing its first record. `None` if somebody already has it.
    pub fn claim(files: Files, stock: Files, record: Record, cap: u64) -> io::Result<Option<Writer>> {
        let record = Record { version: VERSION, ..record };
        let Some(slot) = Slot::claim(&files, &stock.record(), &record)? else { return Ok(None) };
        let cap = cap / copies(&record);
        Ok(Some(Writer { files, stock, record, slot, log: None, labels: None, cap, total: 0 }))
    }

    /// For an idle moment. It leaves the first output only a file to rename.
    pub fn stock_up(&self) {
        let _ = create(&self.stock.log());
    }

    /// The labels come first, so that a reader who finds the log finds both.
    fn make_log(&mut self) -> io::Result<File> {
        self.labels = self.record.labelled.then(|| create(&self.files.labels())).transpose()?;
        let _ = fs::rename(self.stock.log(), self.files.log());
        create(&self.files.log())
    }

    /// Stores the record. If even that fails the runner is still told, so there is nothing better to do than go on.
    pub fn publish(&mut self) {
        self.record.stored_bytes = self.stored();
        let _ = self.slot.write(&self.record);
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Bytes on disk.
    pub fn stored(&self) -> u64 {
        let ring = self.record.ring.as_ref();
        ring.map_or(self.total, |ring| ring.head + ring.length.min(ring.total - ring.base)) * copies(&self.record)
    }

    /// Moves what `pipe` holds into the log without copying it through this process. `None`: use `append`.
    pub fn splice_from(&mut self, pipe: BorrowedFd) -> Option<nix::Result<usize>> {
        let plain = self.record.ring.is_none() && !self.record.labelled && self.total < self.cap;
        let log = self.log.as_ref().filter(|_| plain)?;
        let (mut at, room) = (self.total as i64, (self.cap - self.total).min(1 << 20) as usize);
        match splice(pipe, None, log, Some(&mut at), room, SpliceFFlags::SPLICE_F_NONBLOCK) {
            Ok(moved) => {
                self.total += moved as u64;
                Some(Ok(moved))
            }
            Err(nix::Error::EAGAIN) => Some(Err(nix::Error::EAGAIN)),
            Err(_) => None,
        }
    }

    pub fn append(&mut self, mut bytes: &[u8], stderr: bool) {
        while !bytes.is_empty() {
            if self.record.ring.is_none() && self.total >= self.cap {
                self.wrap();
            }
            let taken = self.write_some(bytes, stderr).unwrap_or_else(|error| self.make_do(&error, bytes.len()));
            bytes = &bytes[taken..];
            self.total += taken as u64;
            if let Some(ring) = &mut self.record.ring {
                ring.total = self.total;
                self.publish();
            }
        }
    }

    fn write_some(&mut self, bytes: &[u8], stderr: bool) -> io::Result<usize> {
        let (at, run) = locate(self.record.ring.as_ref(), self.total);
        let room = self.record.ring.map_or_else(|| self.cap - self.total, |ring| run.min(ring.length.div_ceil(2)));
        let bytes = &bytes[..bytes.len().min(room as usize)];
        if let Some(ring) = &mut self.record.ring {
            // Readers must know that the oldest bytes are gone before those are overwritten.
            ring.tail_start = ring.tail_start.max((self.total + bytes.len() as u64).saturating_sub(ring.length));
            self.publish();
        }
        let log = self.log.take().map_or_else(|| self.make_log(), Ok)?;
        let log = self.log.insert(log);
        if let Some(labels) = &self.labels {
            labels.write_all_at(&vec![stderr.into(); bytes.len()], at)?;
        }
        log.write_at(bytes, at)
    }

    /// Turns the file, at the size that it has now, into a head and a ring. No byte moves.
    fn wrap(&mut self) {
        let head = self.total / 4;
        self.record.ring =
            Some(Ring { head, length: self.total - head, base: head, tail_start: head, total: self.total });
    }

    /// After a failed write: goes on in the space that the file already has, or else drops `size` bytes.
    /// Returns how many it dropped.
    fn make_do(&mut self, error: &io::Error, size: usize) -> usize {
        self.record.log_notice = format!("some output could not be stored: {error}");
        match &mut self.record.ring {
            None if self.total >= SMALLEST_RING => self.wrap(),
            Some(ring) if (SMALLEST_RING..ring.length).contains(&(self.total - ring.base)) => {
                ring.length = self.total - ring.base;
            }
            ring => {
                let (head, total) = (ring.map_or(self.total, |ring| ring.head), self.total + size as u64);
                let length = self.cap.saturating_sub(head).max(SMALLEST_RING);
                *ring = Some(Ring { head, length, base: total, tail_start: total, total });
                return size;
            }
        }
        0
    }

    /// Lowers the cap and gives the space back, keeping the beginning and up to 1 MiB of the end.
    pub fn shrink(&mut self, cap: u64) {
        let cap = (cap / copies(&self.record)).max(SMALLEST_RING);
        if cap >= self.cap {
            return;
        }
        self.cap = cap;
        if self.record.ring.is_none() && self.total <= cap {
            return;
        }
        let old = self.record.ring;
        let head = old.map_or(self.total, |ring| ring.head).min(cap / 4);
        let base = old.map_or(head, |ring| ring.tail_start).max(self.total.saturating_sub((cap - head).min(1 << 20)));
        let tails = self.both().map(|file| read_span(file, old.as_ref(), base, self.total)).collect::<Vec<_>>();
        let mut ring = Ring { head, length: cap - head, base, tail_start: self.total, total: self.total };
        self.record.ring = Some(ring);
        self.record.log_notice = "output was dropped to keep the runner within output.max_total".into();
        self.publish();
        let moved = self.both().zip(tails).try_for_each(|(file, tail)| {
            let tail = tail?;
            file.write_all_at(&tail, head)?;
            file.set_len(head + tail.len() as u64)
        });
        ring.tail_start = if moved.is_ok() { base } else { self.total };
        self.record.ring = Some(ring);
        self.publish();
    }

    fn both(&self) -> impl Iterator<Item = &File> {
        self.log.iter().chain(&self.labels)
    }
}

/// Labels take as much room as the bytes that they label.
fn copies(record: &Record) -> u64 {
    1 + u64::from(record.labelled)
}

/// The output from `start` to `end`, which must be stored, wherever the ring has put it.
pub(crate) fn read_span(file: &File, ring: Option<&Ring>, start: u64, end: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (end - start) as usize];
    let mut filled = 0;
    while filled < bytes.len() {
        let (at, run) = locate(ring, start + filled as u64);
        let size = run.min((bytes.len() - filled) as u64) as usize;
        file.read_exact_at(&mut bytes[filled..filled + size], at)?;
        filled += size;
    }
    Ok(bytes)
}
