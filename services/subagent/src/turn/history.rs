//! Views of a transcript: the messages for a provider, their size, and a digest for a person.

use sidework_output::{prefix, suffix};

use crate::{
    providers::Message,
    transcript::{Block, Entry},
};

/// Until the provider has counted them. Code and logs come to three or four.
pub const BYTES_PER_TOKEN: i64 = 3;

/// The last compaction's summary, and the index from which entries still count.
pub fn base(entries: &[Entry]) -> (Option<&str>, usize) {
    let compaction = |entry| {
        if let &Entry::Compaction { ref summary, keep_from, .. } = entry {
            Some((Some(summary.as_str()), keep_from - 1))
        } else {
            None
        }
    };
    entries.iter().rev().find_map(compaction).unwrap_or((None, 0))
}

pub fn messages(entries: &[Entry]) -> Vec<Message<'_>> {
    let (summary, from) = base(entries);
    let mut messages: Vec<Message> = summary.map(Message::User).into_iter().collect();
    for entry in &entries[from..] {
        match (entry, messages.last_mut()) {
            (Entry::User { text, .. }, _) if !text.trim().is_empty() => messages.push(Message::User(text)),
            (Entry::Assistant(reply), last) if !reply.is_empty() => {
                // A conversation must open with the user, though a host's history need not.
                let opening = last.is_none().then_some(Message::User("(The conversation begins.)"));
                messages
                    .extend(opening.into_iter().chain([Message::Step(reply, vec![("", true); reply.calls().count()])]));
            }
            (Entry::ToolResult { index, text, is_error, .. }, Some(Message::Step(_, results))) => {
                results.get_mut(*index).into_iter().for_each(|result| *result = (text, *is_error));
            }
            _ => {}
        }
    }
    messages
}

pub fn size(entry: &Entry) -> usize {
    let block = |block: &Block| match block {
        Block::Text(text) => text.len(),
        Block::Call(call) => call.arguments.len() + 64,
        Block::Reasoning(_) | Block::Phase(_) => 0,
    };
    match entry {
        Entry::User { text, .. } | Entry::ToolResult { text, .. } => text.len() + 32,
        Entry::Assistant(reply) => reply.blocks.iter().map(block).sum(),
        Entry::Opened | Entry::Linked { .. } | Entry::Turn { .. } | Entry::Compaction { .. } | Entry::Note { .. } => 0,
    }
}

/// The tokens of the next request: the provider's last count and a guess at what has come since.
/// `overhead` is the bytes of the system prompt and the tools.
pub fn estimate(entries: &[Entry], overhead: usize) -> i64 {
    let guess =
        |entries: &[Entry], more: usize| (entries.iter().map(size).sum::<usize>() + more) as i64 / BYTES_PER_TOKEN;
    let (summary, from) = base(entries);
    // The provider's count cannot be far below this, but some servers report none, or only what was not cached.
    let floor = guess(&entries[from..], overhead + summary.map_or(0, str::len));
    match entries
        .iter()
        .rposition(|entry| matches!(entry, Entry::Assistant(_) | Entry::Compaction { .. }))
        .map(|at| (at, &entries[at]))
    {
        Some((at, Entry::Assistant(reply))) if reply.tokens.input > floor / 4 => {
            reply.tokens.input + reply.tokens.output + guess(&entries[at + 1..], 0)
        }
        _ => floor,
    }
}

/// At most about `max` bytes: the beginning and the end.
pub fn clip(text: &str, max: usize) -> String {
    if text.len() <= max {
        return text.into();
    }
    let (head, tail) = (prefix(text, max / 3), suffix(text, max - max / 3));
    format!(
        "{head}\n[... {} bytes omitted to fit the context window ...]\n{tail}",
        text.len() - head.len() - tail.len()
    )
}

/// The steps as plain text, with each call and result cut to `detail` bytes.
pub fn narrate(entries: &[Entry], detail: usize) -> String {
    let mut lines = Vec::new();
    for entry in entries {
        match entry {
            Entry::Assistant(reply) => {
                lines.extend(Some(reply.text()).filter(|text| !text.trim().is_empty()));
                lines.extend(
                    reply.calls().map(|call| format!("Called {} {}", call.name, prefix(&call.arguments, detail))),
                );
            }
            Entry::ToolResult { tool, text, is_error, .. } => {
                lines.push(format!(
                    "{tool} {}: {}",
                    if *is_error { "failed" } else { "gave" },
                    prefix(text.trim(), detail)
                ));
            }
            _ => {}
        }
    }
    lines.join("\n")
}

/// What a turn that did not complete had done.
pub fn digest(entries: &[Entry]) -> String {
    match narrate(entries, 300) {
        story if story.is_empty() => story,
        story => format!("Partial work, not a final answer:\n{}", clip(&story, 1 << 20)),
    }
}
