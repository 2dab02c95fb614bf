//! The runner's side. It reads first and then checks that the keeper did not overwrite what it read.

use std::{
    fs::File,
    io::{self, ErrorKind},
    path::PathBuf,
};

use sidework_output::{Chunk, Extent, Part, Source};
use sidework_proto::{
    Error, Reason, Result,
    keeper::{Record, Ring},
    v1::{Output, OutputStream},
};

use crate::{Files, extent_of, record::Slot, rewrite_record, writer::read_span};

pub struct Reader {
    files: Files,
    slot: Slot,
    /// As of the last read.
    pub record: Record,
    /// Missing until the first output, and once the log has expired.
    log: Option<File>,
    labels: Option<File>,
}

impl Reader {
    pub fn open(files: Files) -> Result<Reader> {
        let (slot, record) = Slot::find(&files).map_err(failed)?;
        Ok(Reader { files, log: None, labels: None, record, slot })
    }

    fn look_for_log(&mut self) -> Result<()> {
        let optional = |path: PathBuf| match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(failed),
        };
        if self.log.is_none()
            && let Some(log) = optional(self.files.log())?
        {
            self.labels = if self.record.labelled { optional(self.files.labels())? } else { None };
            self.log = Some(log);
        }
        Ok(())
    }

    pub fn view(&mut self, part: Part, max: usize) -> Result<Output> {
        let mut output = sidework_output::view(self, part, max)?;
        if output.dropped_bytes > 0 {
            output.notice = self.notice();
        } else if output.total_bytes > 0 && self.record.ring.is_none() {
            output.output_path = self.files.log().to_string_lossy().into();
        }
        Ok(output)
    }

    /// Why the log has a gap.
    pub fn notice(&self) -> String {
        match self.record.log_notice.as_str() {
            "" => "the middle of the output was dropped to keep it within output.max_per_task".into(),
            notice => notice.into(),
        }
    }

    /// As `read`, but a labelled log's chunk ends where the stream changes.
    pub fn read_labelled(&mut self, offset: u64, max: u64) -> Result<(Chunk, OutputStream)> {
        let max = if self.record.labelled { max.min(16 << 10) } else { max };
        let (mut chunk, labels) = self.read_both(offset, max)?;
        let Some(first) = labels.first() else { return Ok((chunk, OutputStream::Unspecified)) };
        chunk.data.truncate(labels.iter().take_while(|label| *label == first).count());
        Ok((chunk, if *first == 1 { OutputStream::Stderr } else { OutputStream::Stdout }))
    }

    fn read_both(&mut self, offset: u64, max: u64) -> Result<(Chunk, Vec<u8>)> {
        loop {
            let (run, ring) = (self.extent()?.run(offset, max), self.record.ring);
            if run.is_empty() {
                return Ok((Chunk { start: run.start, data: Vec::new() }, Vec::new()));
            }
            self.look_for_log()?;
            let read = |file: &Option<File>| match file {
                Some(file) => read_span(file, ring.as_ref(), run.start, run.end),
                None => Ok(Vec::new()),
            };
            let (data, labels) = (read(&self.log), read(&self.labels));
            let kept = self.extent()?.run(run.start, run.end - run.start);
            let place = |ring: Option<Ring>| crate::locate(ring.as_ref(), kept.start).0;
            let shape = |ring: Option<Ring>| ring.map(|ring| (ring.head, ring.length, ring.base));
            let unmoved =
                shape(ring) == shape(self.record.ring) || (ring.is_none() && place(self.record.ring) == kept.start);
            // A ring that keeps turning takes the oldest bytes; the rest of the read still holds.
            if unmoved && kept.start < run.end {
                let cut = |bytes: io::Result<Vec<u8>>| {
                    let mut bytes = bytes.map_err(failed)?;
                    bytes.truncate((kept.end - run.start) as usize);
                    bytes.drain(..bytes.len().min((kept.start - run.start) as usize));
                    Ok::<_, Error>(bytes)
                };
                return Ok((Chunk { start: kept.start, data: cut(data)? }, cut(labels)?));
            }
        }
    }

    /// Deletes a finished command's log and keeps the count of what it held. Returns the bytes freed.
    pub fn expire(mut self) -> Result<u64> {
        let total = self.extent()?.total;
        let freed = std::mem::take(&mut self.record.stored_bytes);
        self.record.ring = Some(Ring { head: 0, length: 1, base: total, tail_start: total, total });
        self.record.log_notice = "the log has expired, to keep the runner within output.max_total".into();
        rewrite_record(&self.files, &self.record).and_then(|()| self.files.remove_log()).map_err(failed)?;
        Ok(freed)
    }
}

impl Source for Reader {
    fn extent(&mut self) -> Result<Extent> {
        self.look_for_log()?;
        // The size comes first: if the record still has no ring afterwards, the file was whole at that size.
        let size = self.log.as_ref().map_or(Ok(0), |log| log.metadata().map(|metadata| metadata.len()));
        self.record = self.slot.read().map_err(failed)?;
        Ok(self.record.ring.as_ref().map_or(Extent::whole(size.map_err(failed)?), extent_of))
    }

    fn read(&mut self, offset: u64, max: u64) -> Result<Chunk> {
        Ok(self.read_both(offset, max)?.0)
    }
}

fn failed(error: io::Error) -> Error {
    match crate::refusal("read the log", &error) {
        _ if error.kind() == ErrorKind::NotFound => Reason::TaskNotFound.error("the runner has no log for this task"),
        refusal if refusal.reason == Reason::RunnerExhausted => refusal,
        _ => Reason::RecordUnreadable.error(format_args!("cannot read the log: {error}")),
    }
}
