//! The record's file: a length, a checksum and the message, overwritten in place so that it needs no new space.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use prost::Message;
use sidework_proto::keeper::Record;

use crate::RECORD;

pub(crate) const RESERVED: usize = 4096;

pub(crate) fn write(file: &File, record: &Record) -> io::Result<()> {
    let body = record.encode_to_vec();
    let framed = [&(body.len() as u32).to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body[..]].concat();
    file.write_all_at(&framed, 0)
}

pub(crate) fn read(file: &File) -> io::Result<Record> {
    let mut bytes = [0; 2 * RESERVED];
    // A read can overlap a write; the checksum shows it, and the next read is whole.
    for _ in 0..100 {
        let size = file.read_at(&mut bytes, 0)?;
        if let Some(record) = decode(&bytes[..size]) {
            return Ok(record);
        }
        std::thread::yield_now();
    }
    Err(io::Error::new(io::ErrorKind::InvalidData, "its record on the runner is damaged"))
}

fn decode(bytes: &[u8]) -> Option<Record> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let body = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let record = (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| Record::decode(body))?;
    record.ok().filter(|record| record.version > 0)
}

pub fn read_record(folder: &Path) -> io::Result<Record> {
    read(&File::open(folder.join(RECORD))?)
}

/// For the runner, once the keeper is done or dead.
pub fn rewrite_record(folder: &Path, record: &Record) -> io::Result<()> {
    write(&File::options().write(true).create(true).truncate(false).open(folder.join(RECORD))?, record)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_damaged_record_is_refused_and_never_misread(
            (task_id, stored_bytes) in (".{0,40}", any::<u64>()),
            damage in prop::collection::vec((0..120u64, prop::collection::vec(any::<u8>(), 1..9)), 0..3),
            length in 0..300u64,
        ) {
            let (file, record) = (tempfile::tempfile().unwrap(), Record { version: 1, task_id, stored_bytes, ..Record::default() });
            write(&file, &record).unwrap();
            prop_assert_eq!(&read(&file).unwrap(), &record);
            damage.iter().for_each(|(at, bytes)| file.write_all_at(bytes, *at).unwrap());
            file.set_len(length).unwrap();
            prop_assert!(read(&file).map_or_else(|error| error.kind() == io::ErrorKind::InvalidData, |read| read == record));
        }
    }
}
