//! The view for a model. Output is cleaned before it is cut, and only a bounded window of it is ever read.

use sidework_proto::{Result, v1::Output};

use crate::{Chunk, Medium, Source, clean::Cleaner, prefix, suffix};

pub const VIEW_BYTES: usize = 32 << 10;
/// The most raw output that is cleaned in search of enough text for one end.
const WINDOW: u64 = 4 << 20;
/// Room for the line that stands for what was left out.
const MARKER_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    End,
    BothEnds,
}

/// At most `max` bytes of clean text. `output_path` and `notice` are left for whoever keeps the bytes.
pub fn view(source: &mut impl Source, part: Part, max: usize) -> Result<Output> {
    let max = if max == 0 { VIEW_BYTES } else { max.min(VIEW_BYTES) };
    let extent = source.extent()?;
    let stored_from = if extent.dropped() == 0 { 0 } else { extent.tail_start };
    let mut tail = read_tail(source, stored_from, extent.total, max)?;
    tail.keep_last(max);
    let mut omitted = tail.lines()[0].start;
    let mut text = tail.text();
    // With no end left to show, as after a full disk, the beginning is better than nothing.
    if omitted > 0
        && extent.dropped() < extent.total
        && (part == Part::BothEnds || text.is_empty())
        && max > 2 * MARKER_BYTES
    {
        let (head, head_end) = read_head(source, omitted, max / 4)?;
        tail.keep_last(max - head.len() - MARKER_BYTES);
        omitted = tail.lines()[0].start.saturating_sub(head_end);
        text = format!("{head}\n[... {omitted} bytes omitted ...]\n{}", tail.text());
    }
    Ok(Output {
        truncated: tail.lines()[0].start > 0,
        text,
        total_bytes: extent.total as i64,
        // A replacement character is longer than the bytes that it stands for.
        omitted_bytes: omitted.min(extent.total) as i64,
        dropped_bytes: extent.dropped() as i64,
        ..Output::default()
    })
}

/// Cleans ever more of the end until there is enough text.
fn read_tail<S: Source>(source: &mut S, floor: u64, total: u64, max: usize) -> Result<Cleaner> {
    // The slack lets a character or an escape sequence that the window cut in two fall outside the view.
    let mut window = max as u64 + 256;
    loop {
        let from = total.saturating_sub(window).max(floor);
        let chunk = source.read(from, total - from)?;
        let torn = chunk.data.iter().take(3).take_while(|byte| chunk.start > 0 && **byte & 0xc0 == 0x80).count();
        let mut cleaner = Cleaner::new(S::MEDIUM, chunk.start + torn as u64);
        cleaner.feed(&chunk.data[torn..]);
        cleaner.finish();
        let length: usize = cleaner.lines().iter().map(|line| line.text.len() + 1).sum();
        if from == floor || window >= WINDOW || length > max + 128 {
            return Ok(cleaner);
        }
        window = (window * 8).min(WINDOW);
    }
}

/// Up to `max` bytes of text from the raw bytes before `limit`, and the offset that it reaches.
fn read_head<S: Source>(source: &mut S, limit: u64, max: usize) -> Result<(String, u64)> {
    let mut cleaner = Cleaner::new(S::MEDIUM, 0);
    let mut size = max as u64 + 256;
    let mut text = String::new();
    while text.len() <= max && cleaner.offset() < limit.min(WINDOW) {
        let chunk = source.read(cleaner.offset(), size.min(limit.min(WINDOW) - cleaner.offset()))?;
        if chunk.data.is_empty() || chunk.start != cleaner.offset() {
            break;
        }
        cleaner.feed(&chunk.data);
        (text, size) = (cleaner.text(), size * 8);
    }
    if text.len() <= max {
        return Ok((text, cleaner.offset()));
    }
    let kept = prefix(&text, max);
    let last_line = kept.rsplit('\n').next().unwrap_or_default();
    Ok((kept.into(), cleaner.lines()[kept.matches('\n').count()].start + last_line.len() as u64))
}

/// A chunk of an output of `total` bytes as clean text, and the offset to go on from. It ends with a whole line
/// where it has one, and else with a whole character.
pub fn page(medium: Medium, chunk: &Chunk, total: u64) -> (String, u64) {
    let data = &chunk.data;
    let line_end = data.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1).filter(|end| *end > data.len() / 2);
    let torn = data.utf8_chunks().last().map_or(0, |last| last.invalid().len());
    let end =
        if chunk.end() >= total || torn == data.len() { data.len() } else { line_end.unwrap_or(data.len() - torn) };
    let mut cleaner = Cleaner::new(medium, chunk.start);
    cleaner.feed(&data[..end]);
    cleaner.finish();
    (cleaner.text(), cleaner.offset())
}

/// The last `max` bytes of a view's text, from the start of a line where that costs little.
pub fn shorten(text: &str, max: usize) -> &str {
    let end = suffix(text, max);
    match end.split_once('\n') {
        Some((torn, rest)) if end.len() < text.len() && torn.len() < max / 4 => rest,
        _ => end,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Extent;

    struct Memory {
        bytes: Vec<u8>,
        extent: Extent,
        read: u64,
    }

    impl Memory {
        fn of(text: String) -> Memory {
            Memory { extent: Extent::whole(text.len() as u64), bytes: text.into_bytes(), read: 0 }
        }
    }

    impl Source for Memory {
        fn extent(&mut self) -> Result<Extent> {
            Ok(self.extent)
        }

        fn read(&mut self, offset: u64, max: u64) -> Result<Chunk> {
            let run = self.extent.run(offset, max);
            self.read += run.end - run.start;
            Ok(Chunk { start: run.start, data: self.bytes[run.start as usize..run.end as usize].to_vec() })
        }
    }

    #[test]
    fn every_plain_byte_is_either_shown_or_counted() {
        let text: String = (0..9000).map(|number| format!("línea {number} 🦀\n")).collect();
        for max in 1000..1020 {
            let end = view(&mut Memory::of(text.clone()), Part::End, max).unwrap();
            assert!(end.truncated && end.text.len() <= max && end.text.len() > max - 4);
            assert_eq!(end.text, text[end.omitted_bytes as usize..]);

            let both = view(&mut Memory::of(text.clone()), Part::BothEnds, max).unwrap();
            let (head, tail) =
                both.text.split_once(&format!("\n[... {} bytes omitted ...]\n", both.omitted_bytes)).unwrap();
            assert!(both.text.len() <= max && text.starts_with(head) && text.ends_with(tail));
            assert_eq!(head.len() + tail.len() + both.omitted_bytes as usize, text.len());
        }
    }

    #[test]
    fn output_that_just_fits_is_whole() {
        let whole = view(&mut Memory::of("x\n".repeat(500)), Part::BothEnds, 1000).unwrap();
        assert_eq!((whole.truncated, whole.text.len()), (false, 1000));
    }

    #[test]
    fn a_large_log_costs_no_more_than_a_small_one() {
        let mut source = Memory::of("a".repeat(50_000_000) + "LAST");
        assert!(view(&mut source, Part::BothEnds, 0).unwrap().text.ends_with("aLAST"));
        assert!(source.read < 2 * VIEW_BYTES as u64);
    }

    #[test]
    fn a_gap_is_never_read_across() {
        let mut source = Memory::of("head-DROPPED-tail".into());
        source.extent = Extent { head: 4, tail_start: 13, total: 17 };
        let both = view(&mut source, Part::BothEnds, 0).unwrap();
        assert_eq!((both.text.as_str(), both.dropped_bytes), ("head\n[... 9 bytes omitted ...]\ntail", 9));
    }
}
