//! The Glob and Grep tools. Both honour `.gitignore` and follow no links.

use std::{
    collections::BinaryHeap,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use globset::GlobBuilder;
use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use ignore::{WalkBuilder, overrides::OverrideBuilder, types::TypesBuilder};
use serde::Deserialize;
use sidework_output::{VIEW_BYTES, prefix};

use super::files::{LONGEST_LINE, Scope};

const MOST_RESULTS: usize = 250;
const PATIENCE: Duration = Duration::from_secs(60);
const GAVE_UP: &str = "[the search stopped after 60 s; narrow it]";

#[derive(Deserialize)]
pub struct Glob {
    pattern: String,
    path: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Grep {
    pattern: String,
    path: Option<String>,
    glob: Option<String>,
    r#type: Option<String>,
    output_mode: Mode,
    #[serde(rename = "-i")]
    ignore_case: bool,
    #[serde(rename = "-n")]
    numbers: Option<bool>,
    #[serde(rename = "-A")]
    after: Option<usize>,
    #[serde(rename = "-B")]
    before: Option<usize>,
    #[serde(rename = "-C")]
    around: Option<usize>,
    multiline: bool,
    head_limit: Option<usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    FilesWithMatches,
    Content,
    Count,
}

impl Scope {
    fn walker(&self, path: Option<&str>) -> Result<(PathBuf, WalkBuilder)> {
        let start = self.resolve(path.unwrap_or("."))?;
        ensure!(start.is_dir() || start.is_file(), "{} is not a file or folder", start.display());
        let mut walker = WalkBuilder::new(&start);
        let state = self.state.clone();
        walker
            .hidden(false)
            .require_git(false)
            .filter_entry(move |entry| entry.file_name() != ".git" && entry.path() != state);
        Ok((start, walker))
    }

    fn shown(&self, path: &Path) -> String {
        sidework_output::one_line(&path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy()).into()
    }

    pub fn glob(&self, call: Glob) -> Result<String> {
        let (start, walker) = self.walker(call.path.as_deref())?;
        let pattern = Path::new(&call.pattern);
        let pattern = pattern.strip_prefix(&start).or(pattern.strip_prefix(".")).unwrap_or(pattern);
        let matcher = GlobBuilder::new(&pattern.to_string_lossy()).literal_separator(true).build()?.compile_matcher();
        let (mut newest, mut count, began) = (BinaryHeap::new(), 0, Instant::now());
        for entry in walker.build().flatten().take_while(|_| began.elapsed() < PATIENCE) {
            if entry.depth() > 0 && matcher.is_match(entry.path().strip_prefix(&start)?) {
                let modified = entry.metadata().ok().and_then(|metadata| metadata.modified().ok());
                let slash = if entry.file_type().is_some_and(|kind| kind.is_dir()) { "/" } else { "" };
                newest.push((std::cmp::Reverse(modified), self.shown(entry.path()) + slash));
                count += 1;
                if count > MOST_RESULTS {
                    newest.pop();
                }
            }
        }
        let mut lines: Vec<String> = newest.into_sorted_vec().into_iter().map(|(_, path)| path).collect();
        lines.extend((count > MOST_RESULTS).then(|| format!("[{} more; narrow the pattern]", count - MOST_RESULTS)));
        lines.extend((began.elapsed() >= PATIENCE).then(|| GAVE_UP.into()));
        Ok(if lines.is_empty() { "No files match.".into() } else { lines.join("\n") })
    }

    pub fn grep(&self, call: Grep) -> Result<String> {
        let (start, mut walker) = self.walker(call.path.as_deref())?;
        if let Some(glob) = &call.glob {
            walker.overrides(OverrideBuilder::new(&start).add(glob)?.build()?);
        }
        if let Some(kind) = &call.r#type {
            walker.types(TypesBuilder::new().add_defaults().select(kind).build()?);
        }
        let mut matcher = RegexMatcherBuilder::new();
        matcher.case_insensitive(call.ignore_case).multi_line(true).crlf(true).dot_matches_new_line(call.multiline);
        // Knowing that no match spans lines lets the searcher skip ahead instead of trying each line.
        let matcher = matcher.line_terminator((!call.multiline).then_some(b'\n')).build(&call.pattern)?;
        let context =
            |lines: Option<usize>| lines.or(call.around).filter(|_| call.output_mode == Mode::Content).unwrap_or(0);
        let mut searcher = SearcherBuilder::new()
            .binary_detection(BinaryDetection::quit(0))
            .multi_line(call.multiline)
            .before_context(context(call.before))
            .after_context(context(call.after))
            .heap_limit(Some(256 << 20))
            .build();
        let room = call.head_limit.filter(|limit| *limit > 0).unwrap_or(MOST_RESULTS);
        let mut found = Found { call: &call, path: String::new(), matches: 0, text: String::new(), room, full: false };
        let began = Instant::now();
        let files = walker.sort_by_file_name(Ord::cmp).build().flatten();
        for file in files.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())) {
            (found.path, found.matches) = (self.shown(file.path()), 0);
            match (searcher.search_path(&matcher, file.path(), &mut found), call.output_mode, found.matches) {
                (Err(error), ..) => found.push(format!("[cannot search {}: {error}]", found.path)),
                (Ok(()), Mode::Content, _) | (Ok(()), _, 0) => {}
                (Ok(()), Mode::FilesWithMatches, _) => found.push(found.path.clone()),
                (Ok(()), Mode::Count, count) => found.push(format!("{}:{count}", found.path)),
            }
            if found.full || began.elapsed() >= PATIENCE {
                return Ok(found.text + if found.full { "[more matches follow; narrow the search]" } else { GAVE_UP });
            }
        }
        Ok(if found.text.is_empty() { "No matches.".into() } else { found.text })
    }
}

struct Found<'a> {
    call: &'a Grep,
    path: String,
    /// In the current file.
    matches: usize,
    text: String,
    /// Lines that may still be added.
    room: usize,
    full: bool,
}

impl Found<'_> {
    fn push(&mut self, line: String) {
        self.full |= self.room == 0 || self.text.len() > VIEW_BYTES;
        if !self.full {
            self.room -= 1;
            self.text.extend([&line, "\n"]);
        }
    }

    fn push_lines(&mut self, separator: char, first: Option<u64>, bytes: &[u8]) -> io::Result<bool> {
        for (number, line) in (first.unwrap_or(1)..).zip(String::from_utf8_lossy(bytes).lines()) {
            let number = if self.call.numbers == Some(false) { String::new() } else { format!("{number}{separator}") };
            self.push(format!("{}{separator}{number}{}", self.path, prefix(line, LONGEST_LINE)));
        }
        Ok(!self.full)
    }
}

impl Sink for Found<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch) -> io::Result<bool> {
        self.matches += 1;
        match self.call.output_mode {
            Mode::Content => self.push_lines(':', found.line_number(), found.bytes()),
            mode => Ok(mode == Mode::Count),
        }
    }

    fn context(&mut self, _: &Searcher, context: &SinkContext) -> io::Result<bool> {
        self.push_lines('-', context.line_number(), context.bytes())
    }
}
