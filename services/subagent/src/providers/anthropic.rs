//! Anthropic's Messages API.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Failure, Format, Message, Prompt, Remedy, count_of, text_of};
use crate::transcript::{Block, Call, Finish, Reply, Tokens};

const SMALLEST_BUDGET: i64 = 1024;
/// Models that think on a budget of tokens. Later ones take a named effort instead.
const BUDGET_MODELS: [&str; 5] = ["claude-3", "-4-0", "-4-1", "-4-5", "-4-2025"];

pub fn body(prompt: &Prompt) -> Value {
    let route = prompt.route;
    let has_budget = BUDGET_MODELS.iter().any(|part| route.model.contains(part));
    // The API requires a cap. Every current model accepts the lower, and the highest efforts think past it.
    let usual = if !has_budget && matches!(prompt.effort_level(), Some("xhigh" | "max")) { 64_000 } else { 32_000 };
    let max_tokens = route.max_tokens.unwrap_or(route.context_window.map_or(usual, |window| usual.min(window / 4)));
    let mut body = json!({
        "model": route.model,
        "max_tokens": max_tokens,
        "stream": true,
        "system": [{ "type": "text", "text": prompt.system, "cache_control": { "type": "ephemeral" } }],
    });
    body["messages"] = messages(prompt).into();
    if !prompt.tools.is_empty() {
        body["tools"] = prompt
            .tools
            .iter()
            .map(|tool| json!({ "name": tool.name, "description": tool.description, "input_schema": tool.schema }))
            .collect();
    }
    let (Some(effort), Some(level)) = (&route.reasoning_effort, prompt.effort_level().filter(|level| *level != "none"))
    else {
        return body;
    };
    if !has_budget {
        let level = match level {
            "minimal" => "low",
            "xhigh" if route.model.contains("-4-6") => "high",
            level => level,
        };
        (body["thinking"], body["output_config"]) = (json!({ "type": "adaptive" }), json!({ "effort": level }));
    } else if max_tokens > SMALLEST_BUDGET {
        let budget = effort.parse().unwrap_or(match level {
            "minimal" => SMALLEST_BUDGET,
            "low" => 2048,
            "medium" => 8192,
            "high" => 16_384,
            _ => 30_000,
        });
        // The budget is part of the cap, and must leave room for an answer.
        body["thinking"] =
            json!({ "type": "enabled", "budget_tokens": i64::min(budget, max_tokens * 3 / 4).max(SMALLEST_BUDGET) });
    }
    body
}

/// An id from another provider, such as `functions.Bash:0`, may hold characters that this one refuses.
fn plain_id(call: &Call) -> String {
    call.id.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_")
}

/// Roles must alternate, and a call's results must open the very next message.
fn messages(prompt: &Prompt) -> Vec<Value> {
    let mut turns: Vec<(&str, Vec<Value>)> = Vec::new();
    let mut add = |role, block| match turns.last_mut() {
        Some((last, blocks)) if *last == role => blocks.push(block),
        _ => turns.push((role, vec![block])),
    };
    for message in &prompt.messages {
        match message {
            Message::User(text) => add("user", json!({ "type": "text", "text": text })),
            Message::Step(reply, results) => {
                for block in prompt.blocks(reply) {
                    add(
                        "assistant",
                        match block {
                            Block::Text(text) => json!({ "type": "text", "text": text }),
                            Block::Reasoning(block) => block.clone(),
                            Block::Phase(_) => continue,
                            Block::Call(call) => {
                                json!({ "type": "tool_use", "id": plain_id(call), "name": call.name, "input": call.parsed().unwrap_or_default() })
                            }
                        },
                    );
                }
                for (call, (text, is_error)) in reply.calls().zip(results) {
                    add(
                        "user",
                        json!({ "type": "tool_result", "tool_use_id": plain_id(call), "content": text, "is_error": is_error }),
                    );
                }
            }
        }
    }
    // The last mark writes the cache for the next step, and the one before it reads what the last step wrote.
    for (_, blocks) in turns.iter_mut().rev().filter(|(role, _)| *role == "user").take(2) {
        blocks.last_mut().into_iter().for_each(|block| block["cache_control"] = json!({ "type": "ephemeral" }));
    }
    let turn = |(role, blocks): (&str, Vec<Value>)| {
        Value::from_iter([("role", Value::from(role)), ("content", blocks.into())])
    };
    turns.into_iter().map(turn).collect()
}

#[derive(Default)]
pub struct Reader {
    /// By index, each with the pieces of its tool input.
    blocks: BTreeMap<i64, (Value, String)>,
    usage: BTreeMap<String, i64>,
    stop_reason: String,
    refusal: Option<String>,
    stopped: bool,
}

impl Format for Reader {
    fn take(&mut self, mut event: Value, text: &mut String) -> Result<bool, Failure> {
        let index = count_of(&event["index"]);
        // Counts are running totals, and `message_delta` may restate any of them.
        let counts = [&event["message"]["usage"], &event["usage"]].into_iter().filter_map(Value::as_object).flatten();
        self.usage
            .extend(counts.filter(|(_, count)| count.is_number()).map(|(name, count)| (name.clone(), count_of(count))));
        match text_of(&event["type"]) {
            "content_block_start" if event["content_block"].is_object() => {
                drop(self.blocks.insert(index, (event["content_block"].take(), String::new())))
            }
            "content_block_delta" => {
                let Some((block, input)) = self.blocks.get_mut(&index) else {
                    return Err(Failure::passing("the provider continued a block that it had not begun".into()));
                };
                let delta = &event["delta"];
                input.push_str(text_of(&delta["partial_json"]));
                text.push_str(text_of(&delta["text"]));
                for field in ["text", "thinking", "signature"].into_iter().filter(|field| delta[field].is_string()) {
                    match &mut block[field] {
                        Value::String(so_far) => so_far.push_str(text_of(&delta[field])),
                        unset => *unset = delta[field].clone(),
                    }
                }
            }
            "message_delta" if event["delta"]["stop_reason"] == "model_context_window_exceeded" => {
                return Err(Failure {
                    cause: "the reply ran into the end of the context window".into(),
                    remedy: Remedy::Shorten,
                });
            }
            "message_delta" => {
                self.stop_reason = event["delta"]["stop_reason"].as_str().unwrap_or(&self.stop_reason).into();
                if let Some(why) = event["delta"]["stop_details"]["explanation"].as_str() {
                    self.refusal = Some(sidework_output::prefix(why, 500).into());
                }
            }
            "message_stop" => self.stopped = true,
            "error" => return Err(Failure::of_event(&event["error"])),
            _ => {}
        }
        Ok(self.stopped)
    }

    fn finish(self: Box<Self>) -> Option<Reply> {
        let finish = match self.stop_reason.as_str() {
            _ if !self.stopped => return None,
            "max_tokens" => Finish::MaxTokens,
            "refusal" => Finish::Refusal,
            _ => Finish::Done,
        };
        let count = |name: &str| self.usage.get(name).copied().unwrap_or(0);
        let (cache_read, cache_write) = (count("cache_read_input_tokens"), count("cache_creation_input_tokens"));
        let tokens = Tokens {
            input: count("input_tokens") + cache_read + cache_write,
            output: count("output_tokens"),
            cache_read,
            cache_write,
        };
        let block = |(block, input): (Value, String)| match text_of(&block["type"]) {
            "text" => Some(Block::Text(text_of(&block["text"]).into())),
            "thinking" | "redacted_thinking" => Some(Block::Reasoning(block)),
            "tool_use" => {
                let arguments =
                    if input.is_empty() && block["input"].is_object() { block["input"].to_string() } else { input };
                Some(Block::Call(Call {
                    id: text_of(&block["id"]).into(),
                    name: text_of(&block["name"]).into(),
                    arguments,
                    ..Call::default()
                }))
            }
            _ => None,
        };
        Some(Reply {
            blocks: self.blocks.into_values().filter_map(block).collect(),
            finish,
            refusal: self.refusal,
            tokens,
            context: String::new(),
        })
    }
}
