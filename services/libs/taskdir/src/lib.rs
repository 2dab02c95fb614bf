//! One command's files in the state folder: its record and its bounded log.
//!
//! The keeper writes and the runner reads, with no lock between them, so no reader can slow a command.
//! The log is the plain output until it reaches its cap; then all but its first quarter becomes a ring.

mod files;
mod reader;
mod record;
mod writer;

use std::{io, path::PathBuf};

pub use files::{Files, prepare_folder};
use nix::errno::Errno;
pub use reader::Reader;
pub use record::{read_record, rewrite_record};
use sidework_output::Extent;
use sidework_proto::{
    Error, Reason,
    keeper::{ProcessId, Ring},
};
pub use writer::Writer;

pub const COMMANDS: &str = "commands";
pub const KEEPERS: &str = "keepers";

/// The version of the record, and of the keeper that writes it.
pub const VERSION: u32 = 1;

/// A keeper's socket, relative to the state folder.
pub fn keeper_socket(keeper: &ProcessId) -> PathBuf {
    format!("{KEEPERS}/{}.sock", keeper_name(keeper)).into()
}

/// What a keeper's files in `KEEPERS` are called, less their endings.
pub fn keeper_name(keeper: &ProcessId) -> String {
    format!("{}-{}", keeper.pid, keeper.seen_at)
}

/// Why a start failed for want of something that the system would not give.
pub fn refusal(doing: &str, error: &io::Error) -> Error {
    let (reason, advice) = match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
        Errno::ENOSPC | Errno::EDQUOT => (Reason::DiskFull, "free some space on the runner"),
        Errno::EMFILE | Errno::ENFILE | Errno::EAGAIN | Errno::ENOMEM => {
            (Reason::RunnerExhausted, "wait for other commands to end, or raise the runner's limits")
        }
        _ => (Reason::LogUnwritable, "make the runner's state folder writable"),
    };
    reason.error(format_args!("cannot {doing}: {error}; {advice}"))
}

fn extent_of(ring: &Ring) -> Extent {
    Extent { head: ring.head, tail_start: ring.tail_start, total: ring.total }
}

/// Where the byte at `offset` lies in the file, and how many more follow it there without a break.
fn locate(ring: Option<&Ring>, offset: u64) -> (u64, u64) {
    match ring {
        None => (offset, u64::MAX),
        Some(ring) if offset < ring.head => (offset, ring.head - offset),
        Some(ring) => {
            let into = offset.saturating_sub(ring.base) % ring.length.max(1);
            (ring.head + into, ring.length - into)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use sidework_output::Source;
    use sidework_proto::{keeper::Record, v1::OutputStream};

    use super::*;

    /// Every offset has its own byte, so a reader can tell a wrong one.
    fn bytes(range: std::ops::Range<u64>) -> Vec<u8> {
        range.map(|offset| (offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
    }

    fn claim(folder: &tempfile::TempDir, writer: &str, record: Record, cap: u64) -> Option<Writer> {
        Writer::claim(Files::new(folder.path(), &record.task_id), Files::new(folder.path(), writer), record, cap)
            .unwrap()
    }

    fn claimed(folder: &tempfile::TempDir, cap: u64, labelled: bool) -> (Writer, Reader) {
        let writer = claim(folder, "writer", Record { task_id: "task".into(), labelled, ..Record::default() }, cap);
        (writer.unwrap(), Reader::open(Files::new(folder.path(), "task")).unwrap())
    }

    #[test]
    fn a_reader_never_sees_a_wrong_byte_while_the_log_wraps_and_shrinks() {
        let folder = tempfile::tempdir().unwrap();
        let (mut writer, mut reader) = claimed(&folder, 64 << 10, false);
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut random = fastrand::Rng::with_seed(1);
                for round in 0..3000 {
                    writer.append(&bytes(writer.total()..writer.total() + random.u64(1..3000)), false);
                    if round % 1000 == 999 {
                        writer.shrink((56 - round / 100) << 10);
                    }
                }
                done.store(true, Ordering::Release);
            });
            while !done.load(Ordering::Acquire) {
                let oldest = reader.extent().unwrap().head;
                let chunk = reader.read(oldest, 5000).unwrap();
                assert!(chunk.data == bytes(chunk.start..chunk.end()), "wrong bytes at {}", chunk.start);
            }
        });
        let extent = reader.extent().unwrap();
        assert_eq!(reader.read(0, u64::MAX).unwrap().data, bytes(0..extent.head));
        assert_eq!(reader.read(extent.head, u64::MAX).unwrap().data, bytes(extent.tail_start..writer.total()));
        assert!(std::fs::metadata(folder.path().join("task.log")).unwrap().len() <= 27 << 10);
    }

    #[test]
    fn a_log_of_exactly_its_cap_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (mut writer, mut reader) = claimed(&folder, 20_000, false);
        writer.append(&bytes(0..20_000), false);
        assert_eq!(reader.extent().unwrap(), Extent::whole(20_000));
        writer.append(b"x", false);
        assert_eq!(reader.extent().unwrap().dropped(), 1);
    }

    #[test]
    fn labels_stay_with_their_bytes_in_the_ring() {
        let folder = tempfile::tempdir().unwrap();
        let (mut writer, mut reader) = claimed(&folder, 20_000, true);
        (0..999).for_each(|round| writer.append(&[b'o', b'e'][round % 2..][..1].repeat(77), round % 2 == 1));
        let mut offset = 0;
        while offset < writer.total() {
            let (chunk, stream) = reader.read_labelled(offset, 1000).unwrap();
            let expected = if stream == OutputStream::Stderr { b'e' } else { b'o' };
            assert!(chunk.data.iter().all(|byte| *byte == expected));
            offset = chunk.end();
        }
    }

    #[test]
    fn each_task_goes_to_one_writer_and_keeps_its_record_whatever_becomes_of_the_others() {
        let folder = tempfile::tempdir().unwrap();
        let record = |task: u64| Record { task_id: format!("task-{task}"), ..Record::default() };
        for task in 0..50 {
            let mut writer = claim(&folder, "first", record(task), 20_000).unwrap();
            writer.append(&bytes(0..task), false);
            writer.publish();
            assert!(["first", "second"].iter().all(|late| claim(&folder, late, record(task), 20_000).is_none()));
        }
        let files = |task| Files::new(folder.path(), &record(task).task_id);
        (0..50).step_by(2).for_each(|task| files(task).remove().unwrap());
        for task in 0..50 {
            let stored = read_record(&files(task)).map(|record| record.stored_bytes).map_err(|error| error.kind());
            assert_eq!(stored, if task % 2 == 0 { Err(io::ErrorKind::NotFound) } else { Ok(task) });
        }
    }
}
