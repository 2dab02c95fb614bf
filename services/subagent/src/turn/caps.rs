//! The limits that end a turn which would otherwise go on for ever. A message starts it again with its work intact.

use sidework_proto::v1::Usage;

use super::Turn;
use crate::{
    claim::Outcome,
    transcript::{self, Entry, Reply},
};

impl Turn<'_> {
    pub(super) fn cap_reached(&self, tree: &Usage) -> Option<Outcome> {
        let (own, settings) = (transcript::usage(self.stint()), &self.settings);
        let limit =
            |pinned: Option<i64>, name, default: i64, setting| pinned.map_or((default, setting), |limit| (limit, name));
        let caps = [
            (
                "max-steps",
                "steps",
                own.steps.into(),
                limit(self.pin.max_turns, "maxTurns or max_steps", settings.max_steps.0, "subagents.max_steps"),
            ),
            (
                "token-budget",
                "tokens",
                own.budgeted_tokens(),
                limit(self.pin.token_budget, "token_budget", settings.max_tokens.0, "subagents.max_tokens"),
            ),
            (
                "max-steps",
                "steps for its whole tree",
                tree.steps.into(),
                (settings.max_tree_steps.0, "subagents.max_tree_steps"),
            ),
            (
                "token-budget",
                "tokens for its whole tree",
                tree.budgeted_tokens(),
                (settings.max_tree_tokens.0, "subagents.max_tree_tokens"),
            ),
            (
                "repetition",
                "identical tool calls in a row",
                self.repeats(),
                (settings.max_repeats.0, "subagents.max_repeats"),
            ),
        ];
        let (code, what, _, (limit, setting)) = caps.into_iter().find(|(_, _, used, (limit, _))| used >= limit)?;
        Some(Outcome::failed(code, format_args!("it reached the limit of {limit} {what} ({setting})")))
    }

    /// Waiting again and again is not going in circles.
    fn repeats(&self) -> i64 {
        let calls =
            |reply: &Reply| reply.calls().map(|call| (call.name.clone(), call.arguments.clone())).collect::<Vec<_>>();
        let mut steps = self.stint().iter().rev().filter_map(Entry::reply).map(calls).peekable();
        let last = steps.peek().cloned().filter(|last| last.iter().any(|(name, _)| name != "WaitFor"));
        steps.take_while(|step| Some(step) == last.as_ref()).count() as i64
    }
}
