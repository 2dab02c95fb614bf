//! Looks for a regular expression in cleaned output as it arrives.

use regex::{Regex, RegexBuilder};
use sidework_proto::{Result, fail};

use crate::{Chunk, Medium, clean::Cleaner, prefix};

/// How much earlier text a match may reach back over.
const REACH: usize = 16 << 10;
const LONGEST_PATTERN: usize = 4096;

pub struct Scanner {
    pattern: Regex,
    medium: Medium,
    cleaner: Cleaner,
    /// The kept text begins in mid-line, where `^` must not match.
    torn: bool,
}

pub struct Found {
    /// The line in which the match begins, up to 1 KiB of it.
    pub line: String,
    /// Just past the line in which it ends.
    pub next_offset: u64,
}

impl Scanner {
    /// For a command's output.
    pub fn new(pattern: &str, offset: u64) -> Result<Scanner> {
        Scanner::of(Medium::Screen, pattern, offset)
    }

    pub fn of(medium: Medium, pattern: &str, offset: u64) -> Result<Scanner> {
        if pattern.len() > LONGEST_PATTERN {
            fail!(TooLarge, "pattern is longer than {LONGEST_PATTERN} bytes");
        }
        match RegexBuilder::new(pattern).multi_line(true).size_limit(2 << 20).build() {
            Ok(pattern) => Ok(Scanner { pattern, medium, cleaner: Cleaner::new(medium, offset), torn: false }),
            Err(error) => fail!(InvalidArgument, "pattern is not a usable regular expression: {error}"),
        }
    }

    /// Takes the next bytes. An unfinished last line is searched too.
    pub fn feed(&mut self, chunk: &Chunk) -> Option<Found> {
        if chunk.start != self.cleaner.offset() {
            self.cleaner = Cleaner::new(self.medium, chunk.start);
        }
        self.cleaner.feed(&chunk.data);
        let text = self.cleaner.text();
        let Some(found) = self.pattern.find_at(&text, text.ceil_char_boundary(self.torn.into())) else {
            self.torn |= self.cleaner.keep_last(REACH);
            return None;
        };
        let line_start = text[..found.start()].rfind('\n').map_or(0, |at| at + 1);
        let shown_from = text.floor_char_boundary(found.start().saturating_sub(512)).max(line_start);
        let line = prefix(text[shown_from..].split('\n').next().unwrap_or_default(), 1024);
        let last_row = text[..found.end()].trim_end_matches('\n').matches('\n').count();
        let next_offset = self.cleaner.lines().get(last_row + 1).map_or(self.cleaner.offset(), |line| line.start);
        Some(Found { line: line.into(), next_offset })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(pattern: &str, writes: &[&str]) -> Option<(String, u64)> {
        let mut scanner = Scanner::new(pattern, 0).unwrap();
        let mut start = 0;
        writes.iter().find_map(|write| {
            let chunk = Chunk { start, data: write.as_bytes().to_vec() };
            start = chunk.end();
            scanner.feed(&chunk).map(|found| (found.line, found.next_offset))
        })
    }

    #[test]
    fn matches_across_writes_and_colours_and_says_where_to_go_on() {
        assert_eq!(scan("^READY", &["x\nREA", "\x1b[1mDY now\nmore\n"]), Some(("READY now".into(), 16)));
        assert_eq!(scan(r"Go on\? $", &["Go on? "]), Some(("Go on? ".into(), 7)));
    }

    #[test]
    fn the_middle_of_a_long_line_is_not_a_line_start() {
        assert_eq!(scan("^b", &[&format!("a{}", "b".repeat(100_000)), "b"]), None);
    }
}
