//! Offsets, gaps, cleaning, views and patterns. It runs wherever a task's bytes are kept.

mod clean;
mod pattern;
mod view;

use std::borrow::Cow;

pub use clean::Medium;
pub use pattern::{Found, Scanner};
use sidework_proto::Result;
pub use view::{Part, VIEW_BYTES, page, shorten, view};

/// Which bytes of an output are stored: those before `head`, and those from `tail_start` to `total`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    pub head: u64,
    pub tail_start: u64,
    pub total: u64,
}

impl Extent {
    pub fn whole(total: u64) -> Extent {
        Extent { head: total, tail_start: total, total }
    }

    pub fn dropped(&self) -> u64 {
        self.tail_start - self.head
    }

    /// The first unbroken run of stored bytes at or after `offset`, of at most `max`. Empty at the end.
    pub fn run(&self, offset: u64, max: u64) -> std::ops::Range<u64> {
        let (start, end) = match offset {
            _ if self.dropped() == 0 => (offset, self.total),
            _ if offset < self.head => (offset, self.head),
            _ => (offset.max(self.tail_start), self.total),
        };
        start..end.min(start.saturating_add(max)).max(start)
    }
}

/// Stored bytes and the offset of the first. That is later than the offset asked for if a gap was skipped.
#[derive(Debug, Default)]
pub struct Chunk {
    pub start: u64,
    pub data: Vec<u8>,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        self.start + self.data.len() as u64
    }
}

/// Where one task's bytes are kept.
pub trait Source {
    const MEDIUM: Medium = Medium::Screen;

    fn extent(&mut self) -> Result<Extent>;
    /// The bytes of `Extent::run`.
    fn read(&mut self, offset: u64, max: u64) -> Result<Chunk>;
}

/// How much one read gives, from what the caller asked for.
pub fn read_size(asked: u64) -> u64 {
    if asked == 0 { 256 << 10 } else { asked.min(2 << 20) }
}

/// Text on one line, with control characters spelled out, so that it cannot forge a field or move a cursor.
pub fn one_line(text: &str) -> Cow<'_, str> {
    let breaks = |c: char| {
        c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(breaks) {
        return text.into();
    }
    text.chars().map(|c| if breaks(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// At most `max` bytes from the start of `text`, cut between characters.
pub fn prefix(text: &str, max: usize) -> &str {
    &text[..text.floor_char_boundary(max)]
}

/// At most `max` bytes from the end of `text`, cut between characters.
pub fn suffix(text: &str, max: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(max))..]
}
