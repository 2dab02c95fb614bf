//! Keeps the history within the model's window. Nothing is deleted: a summary stands in for the older steps.

use sidework_client::call;
use sidework_proto::{Result, v1::GetReminderRequest};
use sidework_settings::Api;

use super::{
    Turn,
    history::{self, BYTES_PER_TOKEN, clip},
};
use crate::transcript::{Entry, Tokens};

const SUMMARISE: &str = "You keep the notes of an agent whose conversation has grown too long. From the record that you are given, write what \
    it needs to carry on: what it has found and decided, the files that it changed, what failed and why, and what is left to do. \
    Keep exact paths, ids and commands. Write only the notes.";
const LONGEST_RESULT: usize = 80 << 10;

/// For a model whose alias gives no `context_window`. If it is smaller, the provider's refusal shows that.
pub fn usual_window(api: Api) -> i64 {
    if api == Api::Anthropic { 200_000 } else { 128_000 }
}

impl Turn<'_> {
    /// The bytes that every request carries besides the history.
    pub(super) fn overhead(&self) -> usize {
        self.pin.persona.len()
            + self.tools.iter().map(|tool| tool.description.len() + tool.schema.get().len()).sum::<usize>()
    }

    /// The tokens that a request may use, leaving room for the reply.
    fn allowance(&self) -> i64 {
        self.window - self.pin.route().max_tokens.unwrap_or(32_000).min(self.window / 4)
    }

    /// About how many bytes of history fit.
    fn room(&self) -> usize {
        ((self.allowance() * BYTES_PER_TOKEN) as usize).saturating_sub(self.overhead()).max(2048)
    }

    pub(super) fn longest_result(&self) -> usize {
        (self.room() / 4).clamp(1024, LONGEST_RESULT)
    }

    pub(super) fn is_crowded(&self) -> bool {
        history::estimate(&self.entries, self.overhead()) > self.allowance()
    }

    /// Says whether there was anything to drop.
    pub(super) async fn compact(&mut self) -> Result<bool> {
        let room = self.room();
        let (earlier, from) = history::base(&self.entries);
        let keep = self.first_kept(from, room / 3);
        if self.entries[from..keep].iter().all(|entry| history::size(entry) == 0) {
            return Ok(false);
        }
        let earlier = earlier.and_then(|summary| summary.split_once(NOTES)).map_or("", |(_, notes)| notes);
        let story = format!("{earlier}\n{}", history::narrate(&self.entries[from..keep], 2000));
        let instructions = self.instructions(keep, room / 5);
        let record = format!("{instructions}\n\nThe record:\n{}", clip(&story, room / 2));
        // If the model cannot write notes, the bare record still lets the work go on.
        let (notes, tokens) = match self.ask(Some((SUMMARISE, &record))).await? {
            Ok(reply) if !reply.text().trim().is_empty() => (reply.text(), reply.tokens),
            _ => (story, Tokens::default()),
        };
        let acting = &self.claim.acting;
        let running = call!(acting.sessions.get_reminder(GetReminderRequest::default())).await?.text;
        let summary = format!(
            "This conversation was shortened to fit your context.\n\n{instructions}\n\n{}\n\n{NOTES}{}",
            clip(&running, room / 5),
            clip(&notes, room / 5)
        );
        self.append(vec![Entry::Compaction { summary, keep_from: keep + 1, tokens }]).await.map(|()| true)
    }

    /// The index from which the newest whole steps fit in `budget` bytes. Messages that the model has not yet
    /// seen in this turn are kept whatever their size, since cutting them would change what it was asked.
    fn first_kept(&self, from: usize, budget: usize) -> usize {
        let seen = |entry: &Entry| matches!(entry, Entry::Assistant(_) | Entry::ToolResult { .. } | Entry::Turn { .. });
        let unseen = self.entries.iter().rposition(seen).map_or(0, |at| at + 1).max(from);
        let (mut keep, mut used) = (unseen, self.entries[unseen..].iter().map(history::size).sum::<usize>());
        for (at, entry) in self.entries.iter().enumerate().take(unseen).skip(from).rev() {
            used += history::size(entry);
            if used > budget {
                break;
            }
            if matches!(entry, Entry::Assistant(_) | Entry::User { .. }) {
                keep = at;
            }
        }
        keep
    }

    /// What the agent was told before `keep`, in its own words: always the first message, and the newest that fit.
    fn instructions(&self, keep: usize, budget: usize) -> String {
        let told = self.entries[..keep]
            .iter()
            .filter_map(|entry| if let Entry::User { text, .. } = entry { Some(text) } else { None });
        let mut told = told.filter(|text| !text.starts_with("<notification "));
        let first = told.next().map(|text| clip(text, budget / 2)).unwrap_or_default();
        let later = told.map(|text| clip(text, budget / 2)).collect::<Vec<_>>().join("\n\n");
        format!("What you were told:\n{first}\n\n{}", sidework_output::suffix(&later, budget / 2 + 100))
            .trim_end()
            .into()
    }
}

const NOTES: &str = "Your work so far:\n";
