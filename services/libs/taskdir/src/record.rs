//! Records: a length, a checksum and the message, overwritten in place so that they need no new space.
//!
//! A new file costs several times a new name, so a writer keeps its records in a book of slots, and a command's
//! record is a hard link to the book that has its slot.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::Path,
};

use prost::Message;
use sidework_proto::keeper::Record;

use crate::{Files, files::create};

const SLOT: usize = 4096;
/// Few enough to search, and for a book not to outlast most of its commands.
const SLOTS_IN_A_BOOK: u64 = 16;

pub(crate) struct Slot {
    book: File,
    at: u64,
}

impl Slot {
    /// Stores a command's first record, with room for all later ones. `None` if somebody else was first.
    pub fn claim(files: &Files, book_path: &Path, record: &Record) -> io::Result<Option<Slot>> {
        let book = create(book_path)?;
        let used = book.metadata()?.len().div_ceil(SLOT as u64);
        if used >= SLOTS_IN_A_BOOK {
            return fs::remove_file(book_path).and_then(|()| Slot::claim(files, book_path, record));
        }
        let (slot, mut bytes) = (Slot { book, at: used * SLOT as u64 }, frame(record)?);
        bytes.resize(SLOT, 0);
        slot.book.write_all_at(&bytes, slot.at)?;
        match fs::hard_link(book_path, files.record()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => slot.book.set_len(slot.at).map(|()| None),
            linked => linked.map(|()| Some(slot)),
        }
    }

    /// Only for reading, which must go on when a failing disk has been made read-only.
    pub fn find(files: &Files) -> io::Result<(Slot, Record)> {
        let book = File::open(files.record())?;
        let slots = book.metadata()?.len().div_ceil(SLOT as u64).min(SLOTS_IN_A_BOOK);
        // The newest is the one most asked for.
        let places = (0..slots).rev().map(|slot| slot * SLOT as u64);
        let (at, record) = search(&book, places, |record| files.are_of(&record.task_id))?;
        Ok((Slot { book, at }, record))
    }

    pub fn read(&self) -> io::Result<Record> {
        Ok(search(&self.book, std::iter::once(self.at), |_| true)?.1)
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        self.book.write_all_at(&frame(record)?, self.at)
    }
}

fn search(
    book: &File,
    places: impl Iterator<Item = u64> + Clone,
    wanted: impl Fn(&Record) -> bool,
) -> io::Result<(u64, Record)> {
    let mut bytes = [0; SLOT];
    // A read can overlap a write; the checksum shows it, and the next read is whole.
    for _ in 0..100 {
        for at in places.clone() {
            let size = book.read_at(&mut bytes, at)?;
            if let Some(record) = decode(&bytes[..size]).filter(&wanted) {
                return Ok((at, record));
            }
        }
        std::thread::yield_now();
    }
    Err(io::Error::new(ErrorKind::InvalidData, "its record on the runner is damaged"))
}

fn frame(record: &Record) -> io::Result<Vec<u8>> {
    let body = record.encode_to_vec();
    let frame = [&(body.len() as u32).to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body[..]].concat();
    if frame.len() > SLOT { Err(io::Error::other("its record is too long")) } else { Ok(frame) }
}

fn decode(bytes: &[u8]) -> Option<Record> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let body = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let record = (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| Record::decode(body))?;
    record.ok().filter(|record| record.version > 0)
}

pub fn read_record(files: &Files) -> io::Result<Record> {
    Ok(Slot::find(files)?.1)
}

/// For the runner, once the keeper is done or dead.
pub fn rewrite_record(files: &Files, record: &Record) -> io::Result<()> {
    let at = Slot::find(files)?.0.at;
    Slot { book: File::options().write(true).open(files.record())?, at }.write(record)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn only_a_rewrite_opens_a_book_for_writing() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|task_id| {
            let record = Record { version: 1, task_id: task_id.into(), ..Record::default() };
            let files = Files::new(folder.path(), task_id);
            Slot::claim(&files, &folder.path().join("book"), &record).unwrap().unwrap();
            files
        });
        let (slot, record) = Slot::find(&second).unwrap();
        assert!(slot.write(&record).is_err());
        rewrite_record(&second, &Record { finished: true, ..record }).unwrap();
        assert!(slot.read().unwrap().finished && !read_record(&first).unwrap().finished);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_damaged_record_is_refused_and_never_misread_or_taken_for_its_neighbour(
            (log_notice, stored_bytes) in (".{0,40}", any::<u64>()),
            damage in prop::collection::vec((0..120u64, prop::collection::vec(any::<u8>(), 1..9)), 0..3),
            length in 0..300u64,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let claim = |task_id: &str| {
                let record = Record { version: 1, task_id: task_id.into(), log_notice: log_notice.clone(), stored_bytes, ..Record::default() };
                let files = Files::new(folder.path(), task_id);
                (Slot::claim(&files, &folder.path().join("book"), &record).unwrap().unwrap(), files, record)
            };
            let ((_, neighbour, unharmed), (slot, files, record)) = (claim("first"), claim("second"));
            prop_assert_eq!(&read_record(&files).unwrap(), &record);
            damage.iter().for_each(|(at, bytes)| slot.book.write_all_at(bytes, slot.at + at).unwrap());
            slot.book.set_len(slot.at + length).unwrap();
            prop_assert!(read_record(&files).map_or_else(|error| error.kind() == ErrorKind::InvalidData, |read| read == record));
            prop_assert_eq!(read_record(&neighbour).unwrap(), unharmed);
        }
    }
}
