//! The keeper's side. Appending never fails and never blocks for long: what cannot be stored is counted.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::{
        fd::BorrowedFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::PathBuf,
};

use nix::fcntl::{SpliceFFlags, splice};
use sidework_proto::keeper::{Record, Ring};

use crate::{LABELS, LOG, RECORD, VERSION, locate, record};

/// Less stored output than this is not worth turning into a ring when the disk fills.
const SMALLEST_RING: u64 = 8192;

pub struct Writer {
    folder: PathBuf,
    pub record: Record,
    record_file: File,
    log: File,
    labels: Option<File>,
    cap: u64,
    total: u64,
}

impl Writer {
    /// Makes the files, and sets the record's space aside, in a folder that belongs to no task yet.
    pub fn prepare(folder: PathBuf) -> io::Result<Writer> {
        fs::create_dir_all(&folder)?;
        let (record_file, log) = (create(folder.join(RECORD))?, create(folder.join(LOG))?);
        record_file.write_all_at(&[0; record::RESERVED], 0)?;
        Ok(Writer { folder, record: Record::default(), record_file, log, labels: None, cap: 0, total: 0 })
    }

    /// Takes a task's id by renaming the folder, record and all. False if somebody already has it.
    pub fn claim(&mut self, folder: PathBuf, record: Record, cap: u64) -> io::Result<bool> {
        self.record = Record { version: VERSION, ..record };
        self.labels = self.record.labelled.then(|| create(self.folder.join(LABELS))).transpose()?;
        self.cap = cap / self.files();
        record::write(&self.record_file, &self.record)?;
        match fs::rename(&self.folder, &folder) {
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => Ok(false),
            renamed => renamed.map(|()| self.folder = folder).map(|()| true),
        }
    }

    /// Stores the record. If even that fails the runner is still told, so there is nothing better to do than go on.
    pub fn publish(&mut self) {
        self.record.stored_bytes = self.stored();
        let _ = record::write(&self.record_file, &self.record);
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Bytes on disk.
    pub fn stored(&self) -> u64 {
        let ring = self.record.ring.as_ref();
        ring.map_or(self.total, |ring| ring.head + ring.length.min(ring.total - ring.base)) * self.files()
    }

    /// Labels take as much room as the bytes that they label.
    fn files(&self) -> u64 {
        1 + u64::from(self.labels.is_some())
    }

    /// Moves what `pipe` holds into the log without copying it through this process. `None`: use `append`.
    pub fn splice_from(&mut self, pipe: BorrowedFd) -> Option<nix::Result<usize>> {
        if self.record.ring.is_some() || self.labels.is_some() || self.total >= self.cap {
            return None;
        }
        let (mut at, room) = (self.total as i64, (self.cap - self.total).min(1 << 20) as usize);
        match splice(pipe, None, &self.log, Some(&mut at), room, SpliceFFlags::SPLICE_F_NONBLOCK) {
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
        if let Some(labels) = &self.labels {
            labels.write_all_at(&vec![stderr.into(); bytes.len()], at)?;
        }
        self.log.write_at(bytes, at)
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
        let cap = (cap / self.files()).max(SMALLEST_RING);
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
        std::iter::once(&self.log).chain(&self.labels)
    }
}

fn create(path: PathBuf) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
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
