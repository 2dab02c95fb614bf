//! OpenAI's chat completions, which most other servers speak too.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Failure, Format, Message, Prompt, count_of, openai_tokens, text_of};
use crate::transcript::{Block, Call, Finish, Reply, Tokens};

pub fn body(prompt: &Prompt, base_url: &str) -> Value {
    let model = &prompt.route.model;
    let is_openai =
        base_url.contains("openai.") || ["gpt-", "o1", "o3", "o4"].iter().any(|family| model.starts_with(family));
    // Some other servers keep state of their own in an id.
    let longest_id = if is_openai { 40 } else { usize::MAX };
    let mut messages = vec![json!({ "role": "system", "content": prompt.system })];
    for message in &prompt.messages {
        match message {
            // Some chat templates refuse two user messages in a row.
            Message::User(text) => {
                match messages.last_mut().filter(|last| last["role"] == "user").map(|last| &mut last["content"]) {
                    Some(Value::String(earlier)) => earlier.extend(["\n\n", text]),
                    _ => messages.push(json!({ "role": "user", "content": text })),
                }
            }
            Message::Step(reply, results) => {
                messages.push(assistant(prompt, reply, longest_id));
                messages.extend(
                    reply
                        .calls()
                        .zip(results)
                        .map(|(call, (text, _))| json!({ "role": "tool", "tool_call_id": call.id_within(longest_id), "content": text })),
                );
            }
        }
    }
    let mut body = json!({ "model": prompt.route.model, "stream": true, "stream_options": { "include_usage": true } });
    body["messages"] = messages.into();
    if !prompt.tools.is_empty() {
        let function = |tool: &super::Tool| json!({ "name": tool.name, "description": tool.description, "parameters": tool.schema });
        body["tools"] =
            prompt.tools.iter().map(|tool| json!({ "type": "function", "function": function(tool) })).collect();
    }
    if let Some(effort) = prompt.effort_level() {
        body["reasoning_effort"] = effort.into();
    }
    if let Some(cap) = prompt.route.max_tokens {
        // OpenAI's reasoning models refuse the old name, and many other servers know only that one.
        body[if is_openai { "max_completion_tokens" } else { "max_tokens" }] = cap.into();
    }
    body
}

fn assistant(prompt: &Prompt, reply: &Reply, longest_id: usize) -> Value {
    let mut message = json!({ "role": "assistant", "content": Some(reply.text()).filter(|text| !text.is_empty()) });

    let call = |call: &Call| {
        let mut written = json!({ "id": call.id_within(longest_id), "type": "function", "function": { "name": call.name, "arguments": call.valid_arguments() } });
        if !call.extra_content.is_null() {
            written["extra_content"] = call.extra_content.clone();
        }
        written
    };
    if reply.calls().next().is_some() {
        message["tool_calls"] = reply.calls().map(call).collect();
        // Servers that stream their reasoning want it back with the calls that it led to.
        for block in prompt.blocks(reply) {
            if let Block::Reasoning(Value::Object(fields)) = block {
                fields.iter().for_each(|(name, value)| message[name] = value.clone());
            }
        }
    }
    message
}

#[derive(Default)]
pub struct Reader {
    text: String,
    reasoning: String,
    /// By index, then by how many calls have had that index: some servers give every call index 0.
    calls: BTreeMap<(i64, usize), Call>,
    refused: bool,
    finish: Option<Finish>,
    tokens: Tokens,
}

impl Reader {
    fn take_call(&mut self, piece: &Value) {
        let (index, id) = (count_of(&piece["index"]), text_of(&piece["id"]));
        let latest = self.calls.range((index, 0)..(index + 1, 0)).next_back();
        let key = latest.map_or((index, 0), |(key, call)| {
            (index, key.1 + usize::from(!id.is_empty() && !call.id.is_empty() && id != call.id))
        });
        let call = self.calls.entry(key).or_default();
        for (field, given) in [(&mut call.id, id), (&mut call.name, text_of(&piece["function"]["name"]))] {
            if !given.is_empty() {
                *field = given.into();
            }
        }
        if piece["extra_content"].is_object() {
            call.extra_content = piece["extra_content"].clone();
        }
        match &piece["function"]["arguments"] {
            Value::Null => {}
            Value::String(more) => call.arguments.push_str(more),
            whole => call.arguments = whole.to_string(),
        }
    }
}

impl Format for Reader {
    fn take(&mut self, event: Value, text: &mut String) -> Result<bool, Failure> {
        if !event["error"].is_null() {
            return Err(Failure::of_event(&event["error"]));
        }
        let (choice, usage) = (&event["choices"][0], &event["usage"]);
        if usage.is_object() {
            self.tokens = openai_tokens(usage, "prompt", "completion");
        }
        let delta = &choice["delta"];
        for piece in [text_of(&delta["content"]), text_of(&delta["refusal"])] {
            self.text.push_str(piece);
            text.push_str(piece);
        }
        self.refused |= !text_of(&delta["refusal"]).is_empty();
        self.reasoning.push_str(text_of(&delta["reasoning_content"]));
        delta["tool_calls"].as_array().into_iter().flatten().for_each(|piece| self.take_call(piece));
        self.finish = match text_of(&choice["finish_reason"]) {
            "" => self.finish,
            "length" => Some(Finish::MaxTokens),
            "content_filter" => Some(Finish::Refusal),
            "error" | "insufficient_system_resource" => {
                return Err(Failure::passing("the provider gave up in the middle of its reply".into()));
            }
            _ => Some(if self.refused { Finish::Refusal } else { Finish::Done }),
        };
        // The usage comes after the finish.
        Ok(false)
    }

    fn finish(self: Box<Self>) -> Option<Reply> {
        let reasoning =
            (!self.reasoning.is_empty()).then(|| Block::Reasoning(json!({ "reasoning_content": self.reasoning })));
        let blocks =
            reasoning.into_iter().chain([Block::Text(self.text)]).chain(self.calls.into_values().map(Block::Call));
        Some(Reply { blocks: blocks.collect(), finish: self.finish?, tokens: self.tokens, ..Reply::default() })
    }
}
