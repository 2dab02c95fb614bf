//! An agent's stored conversation. Everything that a turn must do next follows from it, so going on after a
//! crash is the ordinary loop. Entries are stored as JSON: only add variants and fields with defaults.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sidework_output::prefix;
use sidework_proto::{
    Result,
    v1::{EntryKind, TranscriptEntry, Usage},
};

use crate::records::Records;

const SHOWN_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Entry {
    /// Stored with the pin, so that a pin without it is known to have lost its conversation.
    Opened,
    /// Caps count from the last of these.
    Turn {
        task_id: String,
    },
    /// `inbox_position` is 0 for a message that did not come through the inbox.
    User {
        text: String,
        inbox_position: i64,
    },
    Assistant(Reply),
    /// For the call at `index` of the last reply.
    ToolResult {
        index: usize,
        tool: String,
        text: String,
        is_error: bool,
    },
    /// Stands for all that came before the position `keep_from`.
    Compaction {
        summary: String,
        keep_from: usize,
        tokens: Tokens,
    },
    /// An ACP agent's own id for the conversation, and whether a new process of it can load that.
    Linked {
        session_id: String,
        loadable: bool,
    },
    /// For people only.
    Note {
        text: String,
    },
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Reply {
    pub blocks: Vec<Block>,
    pub finish: Finish,
    /// The provider's explanation, if it refused and gave one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    pub tokens: Tokens,
    /// The `Prompt::context` that it answered.
    pub context: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Block {
    Text(String),
    /// In the provider's own form, and never altered.
    Reasoning(Value),
    /// OpenAI's label for the text that follows.
    Phase(String),
    Call(Call),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which need not be JSON.
    pub arguments: String,
    /// Gemini's signature, which must come back with the call.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub extra_content: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    #[default]
    Done,
    MaxTokens,
    Refusal,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Tokens {
    /// Cached ones included.
    pub input: i64,
    pub output: i64,
    pub cache_read: i64,
    pub cache_write: i64,
}

impl Reply {
    pub fn text(&self) -> String {
        self.blocks
            .iter()
            .filter_map(|block| if let Block::Text(text) = block { Some(text.as_str()) } else { None })
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.calls().next().is_none() && self.text().trim().is_empty()
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.blocks.iter().filter_map(|block| if let Block::Call(call) = block { Some(call) } else { None })
    }
}

impl Call {
    pub fn parsed(&self) -> serde_json::Result<serde_json::Map<String, Value>> {
        serde_json::from_str(if self.arguments.trim().is_empty() { "{}" } else { &self.arguments })
    }
}

impl Entry {
    pub fn reply(&self) -> Option<&Reply> {
        if let Entry::Assistant(reply) = self { Some(reply) } else { None }
    }

    pub fn shown(&self, position: i64) -> Vec<TranscriptEntry> {
        let entry = |kind: EntryKind, text: &str| TranscriptEntry {
            position,
            kind: kind.into(),
            text: prefix(text, SHOWN_BYTES).into(),
            ..Default::default()
        };
        match self {
            Entry::Opened | Entry::Linked { .. } => Vec::new(),
            Entry::Turn { task_id } => vec![entry(EntryKind::Turn, task_id)],
            Entry::User { text, .. } => vec![entry(EntryKind::User, text)],
            Entry::Assistant(reply) => {
                let text =
                    Some(reply.text()).filter(|text| !text.is_empty()).map(|text| entry(EntryKind::Assistant, &text));
                let calls = reply.calls().map(|call| TranscriptEntry {
                    tool: call.name.clone(),
                    ..entry(EntryKind::ToolCall, &call.arguments)
                });
                text.into_iter().chain(calls).collect()
            }
            Entry::ToolResult { tool, text, is_error, .. } => {
                vec![TranscriptEntry { tool: tool.clone(), is_error: *is_error, ..entry(EntryKind::ToolResult, text) }]
            }
            Entry::Compaction { summary, .. } => {
                vec![entry(EntryKind::Note, &format!("The history was compacted to this:\n{summary}"))]
            }
            Entry::Note { text } => vec![entry(EntryKind::Note, text)],
        }
    }
}

pub async fn load(records: &Records, agent_id: &str) -> Result<Vec<Entry>> {
    let entries = records.entries(agent_id, 0, i64::MAX).await?;
    if entries.last().is_some_and(|(position, _)| *position != entries.len() as i64) {
        sidework_proto::fail!(RecordUnreadable, "part of the transcript of {agent_id} is missing");
    }
    entries.into_iter().map(|(_, entry)| entry).collect()
}

/// The entries of the turn that is this task.
pub fn of_turn<'e>(entries: &'e [Entry], task_id: &str) -> &'e [Entry] {
    let begins = |entry: &Entry| matches!(entry, Entry::Turn { task_id: begun } if begun == task_id);
    &entries[entries.iter().position(begins).unwrap_or(entries.len())..]
}

pub fn usage(entries: &[Entry]) -> Usage {
    let mut total = Usage::default();
    for entry in entries {
        if let Entry::Assistant(Reply { tokens, .. }) | Entry::Compaction { tokens, .. } = entry {
            let Tokens { input, output, cache_read, cache_write } = *tokens;
            let steps = entry.reply().is_some().into();
            total.add(
                &Usage {
                    input_tokens: input,
                    output_tokens: output,
                    cache_read_tokens: cache_read,
                    cache_write_tokens: cache_write,
                    steps,
                },
                1,
            );
        }
    }
    total
}

/// The last reply and its place, unless the conversation has gone on past it and its results.
pub fn open_step(entries: &[Entry]) -> Option<(usize, &Reply)> {
    let at = entries.iter().rposition(|entry| !matches!(entry, Entry::ToolResult { .. } | Entry::Note { .. }))?;
    Some((at, entries[at].reply()?))
}

/// The calls of the open step that have no result yet, each with its index.
pub fn unanswered(entries: &[Entry]) -> Vec<(usize, Call)> {
    let Some((at, reply)) = open_step(entries) else { return Vec::new() };
    let answered = |call: usize| {
        entries[at..].iter().any(|entry| matches!(entry, Entry::ToolResult { index, .. } if *index == call))
    };
    reply.calls().cloned().enumerate().filter(|(index, _)| !answered(*index)).collect()
}

/// How far the inbox has been read into these entries.
pub fn inbox_position(entries: &[Entry]) -> i64 {
    let position = |entry: &Entry| {
        if let Entry::User { inbox_position: position @ 1.., .. } = entry { Some(*position) } else { None }
    };
    entries.iter().rev().find_map(position).unwrap_or(0)
}
