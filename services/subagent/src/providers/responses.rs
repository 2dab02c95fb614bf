//! OpenAI's Responses API, used without server-side state: reasoning travels encrypted in the history.

use serde_json::{Value, json};

use super::{Failure, Format, Message, Prompt, openai_tokens, text_of};
use crate::transcript::{Block, Call, Finish, Reply};

const LONGEST_ID: usize = 64;

pub fn body(prompt: &Prompt) -> Value {
    let mut input = Vec::new();
    for message in &prompt.messages {
        match message {
            Message::User(text) => input.push(json!({ "role": "user", "content": text })),
            Message::Step(reply, results) => {
                let mut phase = None;
                for block in prompt.blocks(reply) {
                    input.push(match (block, phase) {
                        (Block::Text(text), None) => json!({ "role": "assistant", "content": text }),
                        (Block::Text(text), Some(phase)) => json!({ "role": "assistant", "content": text, "phase": phase }),
                        (Block::Reasoning(item), _) => item.clone(),
                        (Block::Call(call), _) => json!({ "type": "function_call", "call_id": call.id_within(LONGEST_ID), "name": call.name, "arguments": call.valid_arguments() }),
                        (Block::Phase(next), _) => {
                            phase = Some(next);
                            continue;
                        }
                    });
                }
                input.extend(reply.calls().zip(results).map(
                    |(call, (text, _))| json!({ "type": "function_call_output", "call_id": call.id_within(LONGEST_ID), "output": text }),
                ));
            }
        }
    }
    let mut body = json!({
        "model": prompt.route.model,
        "instructions": prompt.system,
        "stream": true,
        "store": false,
        "include": ["reasoning.encrypted_content"],
    });
    body["input"] = input.into();
    if !prompt.tools.is_empty() {
        // Strict mode is this API's default, and would make every optional parameter required.
        let tool = |tool: &super::Tool| json!({ "type": "function", "name": tool.name, "description": tool.description, "parameters": tool.schema, "strict": false });
        body["tools"] = prompt.tools.iter().map(tool).collect();
    }
    if let Some(effort) = prompt.effort_level() {
        body["reasoning"] = json!({ "effort": effort });
    }
    if let Some(cap) = prompt.route.max_tokens {
        body["max_output_tokens"] = cap.into();
    }
    body
}

#[derive(Default)]
pub struct Reader {
    items: Vec<Value>,
    /// From the last event.
    response: Option<Value>,
}

impl Format for Reader {
    fn take(&mut self, mut event: Value, text: &mut String) -> Result<bool, Failure> {
        match text_of(&event["type"]) {
            "response.output_text.delta" => text.push_str(text_of(&event["delta"])),
            "response.output_item.done" => self.items.push(event["item"].take()),
            "response.completed" | "response.incomplete" => self.response = Some(event["response"].take()),
            "response.failed" => return Err(Failure::of_event(&event["response"]["error"])),
            "error" => return Err(Failure::of_event(event.get("error").unwrap_or(&event))),
            _ => {}
        }
        Ok(self.response.is_some())
    }

    fn finish(self: Box<Self>) -> Option<Reply> {
        let response = self.response?;
        let mut reply = Reply::default();
        for item in response["output"].as_array().filter(|output| !output.is_empty()).unwrap_or(&self.items) {
            match text_of(&item["type"]) {
                // Without its content, an item could only be found in state that the server was told not to keep.
                "reasoning" if item["encrypted_content"].is_string() => {
                    reply.blocks.push(Block::Reasoning(item.clone()))
                }
                "function_call" => {
                    let [id, name, arguments] =
                        ["call_id", "name", "arguments"].map(|field| text_of(&item[field]).into());
                    reply.blocks.push(Block::Call(Call { id, name, arguments, ..Call::default() }));
                }
                "message" => {
                    reply.blocks.extend(item["phase"].as_str().map(|phase| Block::Phase(phase.into())));
                    for part in item["content"].as_array().into_iter().flatten() {
                        reply.finish = if part["type"] == "refusal" { Finish::Refusal } else { reply.finish };
                        reply.blocks.push(Block::Text([text_of(&part["text"]), text_of(&part["refusal"])].concat()));
                    }
                }
                _ => {}
            }
        }
        if response["status"] == "incomplete" {
            reply.finish = if response["incomplete_details"]["reason"] == "content_filter" {
                Finish::Refusal
            } else {
                Finish::MaxTokens
            };
        }
        reply.tokens = openai_tokens(&response["usage"], "input", "output");
        Some(reply)
    }
}
