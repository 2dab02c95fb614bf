//! Turns what a program drew into what it left on the lines: escape codes go, and a redrawn line keeps its last text.

use std::collections::VecDeque;

use vte::{Params, Parser, Perform};

/// How far up a program may move to redraw, as multi-line progress displays do.
const REACH: usize = 200;
/// An escape sequence longer than this is binary data that only looked like one.
const LONGEST_ESCAPE: usize = 4096;

/// What an output's bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    /// A command's, which may go back and redraw what it has printed.
    Screen,
    /// Any other task's, such as an agent's answer. Nothing erases text, and a carriage return ends a line.
    Text,
}

#[derive(Debug, Default)]
pub struct Line {
    pub text: String,
    /// The offset of its first raw byte.
    pub start: u64,
}

pub struct Cleaner {
    parser: Parser,
    page: Page,
    /// Whether the parser has been given any of the current raw line.
    parsing: bool,
    /// The start of a character whose rest has not come yet. vte mishandles these, so it gets only whole ones.
    torn: Vec<u8>,
    /// The last byte was a carriage return that ended a line, so a line feed now would not end another.
    ended_by_return: bool,
}

struct Page {
    medium: Medium,
    /// Never empty. Every line but the last ends in a line feed.
    lines: VecDeque<Line>,
    row: usize,
    /// The cursor went back, so the next text replaces the line.
    returned: bool,
    printed: bool,
    /// The offset just past the bytes being parsed.
    offset: u64,
}

impl Cleaner {
    pub fn new(medium: Medium, offset: u64) -> Cleaner {
        let lines = VecDeque::from([Line { text: String::new(), start: offset }]);
        let page = Page { medium, lines, row: 0, returned: false, printed: false, offset };
        Cleaner { parser: Parser::new(), page, parsing: false, torn: Vec::new(), ended_by_return: false }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let medium = self.page.medium;
        let ends_line = |byte: &u8| *byte == b'\n' || (*byte == b'\r' && medium == Medium::Text);
        for piece in bytes.split_inclusive(ends_line) {
            let body = piece.split_last().filter(|(last, _)| ends_line(last)).map_or(piece, |(_, body)| body);
            self.page.offset += piece.len() as u64;
            if std::mem::replace(&mut self.ended_by_return, piece[body.len()..] == *b"\r") && piece == b"\n" {
                self.page.lines[self.page.row].start = self.page.offset;
                continue;
            }
            let plain = !self.parsing && body.iter().all(|byte| matches!(byte, b'\t' | 0x20..0x7f));
            match str::from_utf8(body) {
                Ok(text) if plain => self.page.write(text),
                _ => self.parse(body),
            }
            if body.len() < piece.len() {
                // No sequence outlasts its line, so a stray ESC cannot swallow the rest of the output.
                if std::mem::take(&mut self.parsing) {
                    self.finish();
                    self.parser = Parser::new();
                }
                self.page.line_feed();
            }
        }
    }

    fn parse(&mut self, bytes: &[u8]) {
        self.parsing = true;
        let bytes = [&std::mem::take(&mut self.torn), bytes].concat();
        let ends_torn = |invalid: &[u8]| str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
        self.torn = bytes
            .utf8_chunks()
            .last()
            .map(|last| last.invalid())
            .filter(|last| ends_torn(last))
            .unwrap_or_default()
            .into();
        let text = String::from_utf8_lossy(&bytes[..bytes.len() - self.torn.len()]);
        let mut rest = &*text;
        while !rest.is_empty() {
            let block;
            (block, rest) = rest.split_at(rest.floor_char_boundary(LONGEST_ESCAPE));
            self.page.printed = false;
            self.parser.advance(&mut self.page, block.as_bytes());
            if !self.page.printed && !rest.is_empty() {
                self.parser = Parser::new();
            }
        }
    }

    /// Marks a character that the output ended in the middle of.
    pub fn finish(&mut self) {
        if !std::mem::take(&mut self.torn).is_empty() {
            self.page.print(char::REPLACEMENT_CHARACTER);
        }
    }

    pub fn lines(&self) -> &VecDeque<Line> {
        &self.page.lines
    }

    pub fn offset(&self) -> u64 {
        self.page.offset
    }

    pub fn text(&self) -> String {
        self.page.lines.iter().map(|line| line.text.as_str()).collect::<Vec<_>>().join("\n")
    }

    /// Forgets all but the last `max` bytes of text. Says whether the first line lost its beginning.
    pub fn keep_last(&mut self, max: usize) -> bool {
        let page = &mut self.page;
        let mut length = page.lines.iter().map(|line| line.text.len() + 1).sum::<usize>() - 1;
        while page.lines.len() > 1 && length - page.lines[0].text.len() > max {
            length -= page.lines.pop_front().map_or(0, |line| line.text.len() + 1);
            page.row = page.row.saturating_sub(1);
        }
        let first = &mut page.lines[0];
        let cut = first.text.ceil_char_boundary(length.saturating_sub(max));
        first.text.drain(..cut);
        first.start += cut as u64;
        cut > 0
    }
}

impl Page {
    fn write(&mut self, text: &str) {
        let line = &mut self.lines[self.row].text;
        if !text.is_empty() && std::mem::take(&mut self.returned) {
            line.clear();
        }
        line.push_str(text);
        self.printed = true;
    }

    fn line_feed(&mut self) {
        if self.row + 1 == self.lines.len() {
            self.lines.push_back(Line { text: String::new(), start: self.offset });
        }
        self.row += 1;
        self.returned = true;
    }
}

impl Perform for Page {
    fn print(&mut self, character: char) {
        if character != '\x7f' {
            self.write(character.encode_utf8(&mut [0; 4]));
        }
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\t' => self.print('\t'),
            b'\r' => self.returned = true,
            0x08 if !self.returned && self.medium == Medium::Screen => drop(self.lines[self.row].text.pop()),
            0x80.. => self.print(char::REPLACEMENT_CHARACTER),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &Params, _: &[u8], _: bool, action: char) {
        let number = params.iter().next().and_then(|param| param.first()).map_or(0, |number| usize::from(*number));
        let last = self.lines.len() - 1;
        self.printed = true;
        match action {
            _ if self.medium == Medium::Text => {}
            'A' | 'F' => {
                self.row = self.row.saturating_sub(number.max(1)).max(last.saturating_sub(REACH));
                self.returned = true;
            }
            'B' | 'E' => {
                self.row = (self.row + number.max(1)).min(last);
                self.returned = true;
            }
            'G' if number <= 1 => self.returned = true,
            'D' if number > 0 && number >= self.lines[self.row].text.len() => self.returned = true,
            'K' if self.returned || number != 0 => self.lines[self.row].text.clear(),
            'J' if number == 0 => {
                self.lines.truncate(self.row + 1);
                if self.returned {
                    self.lines[self.row].text.clear();
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn any_medium() -> impl Strategy<Value = Medium> {
        prop_oneof![Just(Medium::Screen), Just(Medium::Text)]
    }

    fn clean(medium: Medium, pieces: &[&[u8]]) -> String {
        let mut cleaner = Cleaner::new(medium, 0);
        pieces.iter().for_each(|piece| cleaner.feed(piece));
        cleaner.finish();
        cleaner.text()
    }

    #[test]
    fn leaves_what_a_person_would_have_read() {
        assert_eq!(clean(Medium::Screen, &[b"\xc3", b"\xa9a\xc3\xa9"]), "éaé");
        let cases: [(&[u8], &str); 9] = [
            (b"\x1b[1;31mred\x1b[0m\tok\r\n", "red\tok\n"),
            (b"10%\r50%\r100%\ndone", "100%\ndone"),
            (b"spin |\x08/\x08-", "spin -"),
            (b"a 1\nb 1\n\x1b[2A\x1b[2Ka 2\n\x1b[2Kb 2\n", "a 2\nb 2\n"),
            (b"\x1b]0;title\x07text", "text"),
            (b"\x1b]never closed\nnext", "\nnext"),
            (b"caf\xc3\xa9 \xff\x85\0!", "café \u{fffd}\u{fffd}!"),
            (b"cut \xe2\x82\nend \xe2", "cut \u{fffd}\nend \u{fffd}"),
            (b"gone\r\x1b[K\n", "\n"),
        ];
        for (raw, expected) in cases {
            assert_eq!(clean(Medium::Screen, &[raw]), expected, "{}", raw.escape_ascii());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn where_writes_break_makes_no_difference(
            parts in prop::collection::vec(prop::sample::select(vec!["a", "é", "🦀", "\n", "\r", "\x08", "\x1b[K", "\x1b[A", "\x1b[32m"]), 0..60),
            cut in any::<prop::sample::Index>(),
            medium in any_medium(),
        ) {
            let raw = parts.concat().into_bytes();
            let (first, second) = raw.split_at(cut.index(raw.len() + 1));
            prop_assert_eq!(clean(medium, &[first, second]), clean(medium, &[&raw]));
        }

        #[test]
        fn no_bytes_leave_a_control_character(raw in prop::collection::vec(any::<u8>(), 0..2000), medium in any_medium()) {
            prop_assert!(!clean(medium, &[&raw]).contains(|c: char| c.is_control() && c != '\n' && c != '\t'));
        }
    }
}
