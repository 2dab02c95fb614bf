//! The scripted provider's three formats: the rules that a request must keep, and the events of a reply.

use std::{collections::HashSet, sync::Arc, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use axum::http::HeaderMap;
use serde_json::{Value, json};

use super::provider::{KEY, Say, Seen};

const OUTPUT_TOKENS: u64 = 10;

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn thinking() -> [Value; 2] {
    [
        json!({ "type": "thinking", "thinking": "hm, yes", "signature": "signed" }),
        json!({ "type": "redacted_thinking", "data": "sealed" }),
    ]
}

fn reasoning() -> Value {
    json!({ "type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed" })
}

/// The rules that all formats share: every call has a fresh id and is answered before anything else is said.
#[derive(Default)]
struct History {
    messages: Vec<(&'static str, String)>,
    ids: HashSet<String>,
    unanswered: HashSet<String>,
}

impl History {
    fn say(&mut self, role: &'static str, words: &str) -> Result<()> {
        if role == "assistant"
            && let Some(("assistant", earlier)) = self.messages.last_mut()
        {
            earlier.push_str(words);
            return Ok(());
        }
        ensure!(self.unanswered.is_empty(), "the calls {:?} have no results", self.unanswered);
        self.messages.push((role, words.into()));
        Ok(())
    }

    fn call(&mut self, id: &Value, name: &Value, arguments: &Value) -> Result<()> {
        ensure!(!text(id).is_empty() && self.ids.insert(text(id).into()), "the call id {id} is empty or repeated");
        ensure!(
            !text(name).is_empty() && text(name).chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)),
            "the tool name {name} is invalid"
        );
        ensure!(arguments.is_object(), "the arguments are not an object");
        self.say("assistant", "")?;
        self.unanswered.insert(text(id).into());
        Ok(())
    }

    fn result(&mut self, id: &Value, words: &Value) -> Result<()> {
        ensure!(self.unanswered.remove(text(id)), "the result {id} answers no call");
        self.messages.push(("tool", words.as_str().context("a result is not text")?.into()));
        Ok(())
    }
}

pub fn read(path: &str, headers: &HeaderMap, bytes: &[u8]) -> Result<Seen> {
    let (at, body): (_, Value) = (Instant::now(), serde_json::from_slice(bytes)?);
    let mut history = History::default();
    let (system, header, credential) = match path {
        "/v1/messages" => (read_anthropic(&body, headers, &mut history)?, "x-api-key", KEY.to_owned()),
        "/v1/chat/completions" => (read_chat(&body, &mut history)?, "authorization", format!("Bearer {KEY}")),
        "/v1/responses" => (read_responses(&body, &mut history)?, "authorization", format!("Bearer {KEY}")),
        _ => bail!("there is nothing at {path}"),
    };
    ensure!(headers.get(header).is_some_and(|given| *given == credential), "the key is wrong");
    ensure!(body["stream"] == true && !text(&body["model"]).is_empty(), "it needs a model and a stream");
    ensure!(history.unanswered.is_empty(), "the last calls have no results");
    ensure!(history.messages.first().is_some_and(|(role, _)| *role == "user"), "the user must speak first");
    ensure!(
        history.messages.last().is_some_and(|(role, _)| *role != "assistant"),
        "the model must not have spoken last"
    );
    ensure!(body.get("tools").is_none_or(|tools| !items(tools).is_empty()), "the list of tools is empty");
    let mut tools = Vec::new();
    for tool in items(&body["tools"]).iter().map(|tool| tool.get("function").unwrap_or(tool)) {
        let schema = tool.get("parameters").unwrap_or(&tool["input_schema"]);
        ensure!(schema["type"] == "object", "a tool's schema is not of an object");
        ensure!(schema["properties"].is_object(), "a tool's schema has no properties");
        tools.push(text(&tool["name"]).to_owned());
    }
    Ok(Seen { at, system, messages: history.messages, tools, body: Arc::new(body) })
}

fn read_anthropic(body: &Value, headers: &HeaderMap, history: &mut History) -> Result<String> {
    ensure!(headers.contains_key("anthropic-version"), "the version header is missing");
    let max_tokens = body["max_tokens"].as_i64().context("max_tokens is required")?;
    ensure!(
        body["thinking"]["budget_tokens"].as_i64().is_none_or(|budget| (1024..max_tokens).contains(&budget)),
        "the thinking budget is out of range"
    );
    let mut marks = 1;
    for (message, role) in items(&body["messages"]).iter().zip(["user", "assistant"].into_iter().cycle()) {
        ensure!(
            message["role"] == role && !items(&message["content"]).is_empty(),
            "roles must alternate, and no message may be empty"
        );
        for block in items(&message["content"]) {
            marks += usize::from(block.get("cache_control").is_some());
            match text(&block["type"]) {
                "text" if !text(&block["text"]).trim().is_empty() => history.say(role, text(&block["text"]))?,
                "tool_use" => history.call(&block["id"], &block["name"], &block["input"])?,
                "tool_result" if !text(&block["content"]).is_empty() => {
                    history.result(&block["tool_use_id"], &block["content"])?
                }
                _ => ensure!(thinking().contains(block), "the block {block} is empty, altered or unknown"),
            }
        }
    }
    ensure!(marks <= 4, "more than four blocks have cache_control");
    Ok(text(&body["system"][0]["text"]).into())
}

fn read_chat(body: &Value, history: &mut History) -> Result<String> {
    for message in &items(&body["messages"])[1..] {
        match text(&message["role"]) {
            "user" => history.say("user", text(&message["content"]))?,
            "tool" => history.result(&message["tool_call_id"], &message["content"])?,
            _ => {
                ensure!(
                    message["content"].is_string() || !items(&message["tool_calls"]).is_empty(),
                    "an assistant message is empty"
                );
                history.say("assistant", text(&message["content"]))?;
                for call in items(&message["tool_calls"]) {
                    history.call(
                        &call["id"],
                        &call["function"]["name"],
                        &serde_json::from_str(text(&call["function"]["arguments"]))?,
                    )?;
                }
            }
        }
    }
    Ok(text(&body["messages"][0]["content"]).into())
}

fn read_responses(body: &Value, history: &mut History) -> Result<String> {
    for item in items(&body["input"]) {
        match text(&item["type"]) {
            "function_call" => {
                history.call(&item["call_id"], &item["name"], &serde_json::from_str(text(&item["arguments"]))?)?
            }
            "function_call_output" => history.result(&item["call_id"], &item["output"])?,
            "reasoning" => ensure!(*item == reasoning(), "a reasoning item was altered"),
            _ => history.say(if item["role"] == "user" { "user" } else { "assistant" }, text(&item["content"]))?,
        }
    }
    Ok(text(&body["instructions"]).into())
}

/// Text arrives in pieces.
fn halves(whole: &str) -> [&str; 2] {
    whole.split_at(whole.floor_char_boundary(whole.len() / 2)).into()
}

/// A reply's content, and then its ending. Half of the input counts as cached.
pub fn events(path: &str, say: &Say, seen: &Seen, input: u64) -> (String, String) {
    let width = if text(&seen.body["model"]).ends_with("long-ids") { 70 } else { 0 };
    let id = |index: usize| format!("id_{:0width$}_{index}", seen.step());
    let (opening, ending) = match path {
        "/v1/messages" => anthropic_events(say, id, input),
        "/v1/chat/completions" => chat_events(say, id, input),
        _ => responses_events(say, id, input),
    };
    let frame = |event: Value| match event["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {event}\n\n"),
        None => format!("data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), String::from)),
    };
    (opening.into_iter().map(frame).collect(), ending.into_iter().map(frame).collect())
}

fn anthropic_events(say: &Say, id: impl Fn(usize) -> String, input: u64) -> (Vec<Value>, Vec<Value>) {
    let mut blocks = Vec::new();
    if say.thinks {
        let pieces = halves("hm, yes").map(|piece| json!({ "type": "thinking_delta", "thinking": piece }));
        let signed = [&pieces[..], &[json!({ "type": "signature_delta", "signature": "signed" })]].concat();
        blocks.extend([(json!({ "type": "thinking", "thinking": "" }), signed), (thinking()[1].clone(), Vec::new())]);
    }
    blocks.push((
        json!({ "type": "text", "text": "" }),
        halves(&say.text).map(|piece| json!({ "type": "text_delta", "text": piece })).into(),
    ));
    for (index, (name, arguments)) in say.calls.iter().enumerate() {
        let pieces = halves(arguments).map(|piece| json!({ "type": "input_json_delta", "partial_json": piece }));
        blocks.push((json!({ "type": "tool_use", "id": id(index), "name": name, "input": {} }), pieces.into()));
    }
    let usage = json!({ "input_tokens": input - input / 2, "cache_read_input_tokens": input / 2, "output_tokens": 1 });
    let mut events = vec![json!({ "type": "message_start", "message": { "usage": usage } }), json!({ "type": "ping" })];
    for (index, (block, deltas)) in blocks.into_iter().enumerate() {
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(
            deltas.into_iter().map(|delta| json!({ "type": "content_block_delta", "index": index, "delta": delta })),
        );
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let reason = say.ending(["max_tokens", "refusal", "tool_use", "end_turn"]);
    let last = json!({ "type": "message_delta", "delta": { "stop_reason": reason, "stop_details": say.refuses.then(|| json!({ "explanation": "Too rude." })) }, "usage": { "output_tokens": OUTPUT_TOKENS } });
    (events, vec![last, json!({ "type": "message_stop" })])
}

fn chat_events(say: &Say, id: impl Fn(usize) -> String, input: u64) -> (Vec<Value>, Vec<Value>) {
    let mut deltas: Vec<Value> = say.thinks.then(|| json!({ "reasoning_content": "sealed" })).into_iter().collect();
    deltas.extend(halves(&say.text).map(|piece| json!({ "content": piece })));
    for (index, (name, arguments)) in say.calls.iter().enumerate() {
        deltas.push(json!({ "tool_calls": [{ "index": index, "id": id(index), "type": "function", "function": { "name": name, "arguments": "" } }] }));
        deltas.extend(
            halves(arguments)
                .map(|piece| json!({ "tool_calls": [{ "index": index, "function": { "arguments": piece } }] })),
        );
    }
    let last = json!({ "choices": [{ "delta": {}, "finish_reason": say.ending(["length", "content_filter", "tool_calls", "stop"]) }] });
    let usage = json!({ "prompt_tokens": input, "completion_tokens": OUTPUT_TOKENS, "prompt_tokens_details": { "cached_tokens": input / 2 } });
    let events = deltas
        .into_iter()
        .map(|delta| json!({ "choices": [{ "delta": delta, "finish_reason": null }], "usage": null }));
    (events.collect(), vec![last, json!({ "choices": [], "usage": usage }), "[DONE]".into()])
}

fn responses_events(say: &Say, id: impl Fn(usize) -> String, input: u64) -> (Vec<Value>, Vec<Value>) {
    let mut output: Vec<Value> = say.thinks.then(reasoning).into_iter().collect();
    output.push(
        json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": say.text }] }),
    );
    let call = |(index, (name, arguments)): (usize, &(String, String))| json!({ "type": "function_call", "call_id": id(index), "name": name, "arguments": arguments });
    output.extend(say.calls.iter().enumerate().map(call));
    let deltas = halves(&say.text).map(|piece| json!({ "type": "response.output_text.delta", "delta": piece }));
    let events = deltas
        .into_iter()
        .chain(output.iter().map(|item| json!({ "type": "response.output_item.done", "item": item })))
        .collect();
    let reason = say.ending(["max_output_tokens", "content_filter", "", ""]);
    let status = if reason.is_empty() { "completed" } else { "incomplete" };
    let usage = json!({ "input_tokens": input, "output_tokens": OUTPUT_TOKENS, "input_tokens_details": { "cached_tokens": input / 2 } });
    let response =
        json!({ "status": status, "incomplete_details": { "reason": reason }, "output": output, "usage": usage });
    (events, vec![json!({ "type": format!("response.{status}"), "response": response })])
}

impl Say {
    fn ending(&self, [cap, refusal, calls, done]: [&'static str; 4]) -> &'static str {
        [(self.out_of_tokens, cap), (self.refuses, refusal), (!self.calls.is_empty(), calls)]
            .into_iter()
            .find(|(holds, _)| *holds)
            .map_or(done, |(_, word)| word)
    }
}
