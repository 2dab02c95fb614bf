//! A turn of an agent that is another program, which speaks the Agent Client Protocol (version 1).

mod peer;

use serde_json::{Value, json};
use sidework_output::prefix;
use sidework_proto::{
    Result, fail,
    v1::{start_task_request::Spec, *},
};

use self::peer::Peer;
use crate::{
    claim::{Claim, Outcome},
    pin::Pin,
    transcript::{self, Block, Entry, Reply, Tokens},
};

struct Dialogue<'a> {
    claim: &'a Claim,
    pin: &'a Pin,
    entries: Vec<Entry>,
    /// How many of `entries` the dialogue has come to. It is fewer than all of them while it catches up after a crash.
    reached: usize,
    /// What the agent has said since its last tool call.
    text: String,
    /// The title and input of the latest tool calls by id, since a permission request may give the id alone.
    calls: std::collections::HashMap<String, (Value, Value)>,
}

/// The agent's own id for the conversation, and whether a new process can load it.
pub fn link(entries: &[Entry]) -> Option<(&str, bool)> {
    entries.iter().find_map(|entry| {
        if let Entry::Linked { session_id, loadable } = entry { Some((session_id.as_str(), *loadable)) } else { None }
    })
}

/// Returns once the turn has settled.
pub async fn run(claim: &Claim, pin: &Pin, command: &str) -> Result<()> {
    let entries = transcript::load(&claim.service.records, &pin.child_id).await?;
    let reached = entries.len() - transcript::of_turn(&entries, &claim.task.task_id).len();
    let mut dialogue = Dialogue { claim, pin, entries, reached, text: String::new(), calls: Default::default() };
    dialogue.record(Entry::Turn { task_id: claim.task.task_id.clone() }).await?;
    let mut outcome = Outcome::failed("error", "it had no message to answer");
    // A message that comes just as the turn ends needs the program once more.
    for round in 0.. {
        let mut prompt = dialogue.next_prompt().await?;
        if prompt.is_some() {
            let mut peer = Peer::start(&claim.acting, command, format!("{}-{round}", claim.task.task_id)).await?;
            let session_id = dialogue.open(&mut peer).await?;
            while let Some(text) = prompt {
                // Each message gets an answer of its own, and the parent is owed them all.
                let earlier = std::mem::take(&mut outcome.result);
                outcome = dialogue.prompt(&mut peer, &session_id, text).await?;
                if !earlier.is_empty() {
                    outcome.result = format!("{earlier}\n\n{}", outcome.result);
                }
                prompt = dialogue.next_prompt().await?;
            }
            dialogue.record(Entry::Note { text: "The agent's program was closed.".into() }).await?;
            peer.end().await?;
        }
        let position = transcript::inbox_position(&dialogue.entries[..dialogue.reached]);
        if dialogue.reached == dialogue.entries.len() && claim.settle(outcome.clone(), Some(position)).await? {
            break;
        }
    }
    Ok(())
}

impl Dialogue<'_> {
    async fn record(&mut self, entry: Entry) -> Result<()> {
        if self.reached == self.entries.len() {
            self.claim
                .service
                .records
                .append(&self.pin.child_id, self.reached as i64, std::slice::from_ref(&entry))
                .await?;
            self.entries.push(entry);
        }
        self.reached += 1;
        Ok(())
    }

    /// One message at a time: the next in the transcript while catching up, and else the next in the inbox.
    async fn next_prompt(&mut self) -> Result<Option<String>> {
        let entry = match self.entries.get(self.reached) {
            Some(entry) => entry.clone(),
            None => {
                let (usage, inbox_position) = (
                    Some(transcript::usage(transcript::of_turn(&self.entries, &self.claim.task.task_id))),
                    Some(transcript::inbox_position(&self.entries)),
                );
                let inbox =
                    self.claim.renew(RenewClaimRequest { usage, inbox_position, ..Default::default() }).await?.inbox;
                let Some(item) = inbox.into_iter().next() else { return Ok(None) };
                Entry::User { text: item.text, inbox_position: item.position }
            }
        };
        let Entry::User { text, .. } = entry.clone() else { return Ok(None) };
        let first = link(&self.entries[..self.reached]).is_none();
        self.record(entry).await?;
        Ok(Some(if first { format!("{}\n\n{text}", self.pin.persona).trim_start().into() } else { text }))
    }

    async fn open(&mut self, peer: &mut Peer) -> Result<String> {
        let hello = self.call(peer, "initialize", json!({ "protocolVersion": 1, "clientCapabilities": {} })).await?;
        if hello["protocolVersion"] != 1 {
            fail!(WrongState, "the agent speaks version {} of ACP, and sidework version 1", hello["protocolVersion"]);
        }
        let mut params = json!({ "cwd": self.pin.workspace.cwd, "mcpServers": [] });
        match link(&self.entries[..self.reached]).map(|(id, loadable)| (id.to_owned(), loadable)) {
            Some((session_id, true)) => {
                params["sessionId"] = session_id.clone().into();
                self.call(peer, "session/load", params).await.map(|_| session_id)
            }
            Some((_, false)) => fail!(
                AcpSessionUnavailable,
                "its program cannot load a session, so the last message came too late; start a new agent"
            ),
            None => {
                let session_id =
                    self.call(peer, "session/new", params).await?["sessionId"].as_str().unwrap_or_default().to_owned();
                let loadable = hello["agentCapabilities"]["loadSession"] == true;
                self.record(Entry::Linked { session_id: session_id.clone(), loadable }).await.map(|()| session_id)
            }
        }
    }

    async fn prompt(&mut self, peer: &mut Peer, session_id: &str, text: String) -> Result<Outcome> {
        let result = self
            .call(
                peer,
                "session/prompt",
                json!({ "sessionId": session_id, "prompt": [{ "type": "text", "text": text }] }),
            )
            .await?;
        let count = |name: &str| result["usage"][name].as_i64().unwrap_or(0).clamp(0, 1 << 40);
        let text = self
            .said(Tokens { input: count("inputTokens"), output: count("outputTokens"), ..Tokens::default() })
            .await?;
        let failure = match result["stopReason"].as_str() {
            Some("end_turn") if !text.trim().is_empty() => return Ok(Outcome::succeeded(text)),
            Some("max_tokens") => "max-tokens",
            Some("max_turn_requests") => "max-steps",
            Some("refusal") => "refusal",
            _ => "error",
        };
        Ok(Outcome {
            result: text,
            ..Outcome::failed(
                failure,
                format_args!(
                    "{failure}: the agent stopped with the reason {} and no final answer",
                    result["stopReason"]
                ),
            )
        })
    }

    /// Stores what the agent has said so far, and returns it.
    async fn said(&mut self, tokens: Tokens) -> Result<String> {
        let text = std::mem::take(&mut self.text);
        self.record(Entry::Assistant(Reply { blocks: vec![Block::Text(text.clone())], tokens, ..Reply::default() }))
            .await
            .map(|()| text)
    }

    /// Makes a request, and serves the agent until it has answered.
    async fn call(&mut self, peer: &mut Peer, method: &str, params: Value) -> Result<Value> {
        let id = peer.ask(method, params).await?;
        loop {
            let mut message = peer.receive().await?;
            match (message["method"].as_str(), message.get("id")) {
                (None, Some(answered)) if *answered == id && message["error"].is_null() => {
                    return Ok(message["result"].take());
                }
                (None, Some(answered)) if *answered == id => {
                    fail!(WrongState, "the agent refused {method}: {}", prefix(&message["error"].to_string(), 900))
                }
                // Loading a session replays its history, which the transcript already has.
                (Some("session/update"), _) if method == "session/prompt" => {
                    self.note(&message["params"]["update"]).await?
                }
                (Some("session/request_permission"), Some(asked)) => {
                    self.remember(&message["params"]["toolCall"]);
                    let outcome = self.permit(&message["params"], peer.request_id()).await?;
                    peer.send(json!({ "id": asked, "result": { "outcome": outcome } })).await?;
                }
                (Some(_), Some(asked)) => {
                    peer.send(json!({ "id": asked, "error": { "code": -32601, "message": "Method not found" } }))
                        .await?
                }
                _ => {}
            }
        }
    }

    fn remember(&mut self, call: &Value) {
        let Some(id) = call["toolCallId"].as_str() else { return };
        if matches!(call["status"].as_str(), Some("completed" | "failed")) {
            self.calls.remove(id);
            return;
        }
        let (title, input) = self.calls.entry(id.into()).or_default();
        for (known, given) in [(title, &call["title"]), (input, &call["rawInput"])] {
            if !given.is_null() {
                *known = given.clone();
            }
        }
    }

    async fn note(&mut self, update: &Value) -> Result<()> {
        self.remember(update);
        match update["sessionUpdate"].as_str() {
            Some("agent_message_chunk") => {
                self.text.push_str(update["content"]["text"].as_str().unwrap_or_default());
                self.claim.service.records.extend_draft(&self.pin.child_id, &self.text);
                Ok(())
            }
            Some("tool_call") => {
                self.said(Tokens::default()).await?;
                self.record(Entry::Note {
                    text: format!("Tool: {}", prefix(update["title"].as_str().unwrap_or_default(), 500)),
                })
                .await
            }
            _ => Ok(()),
        }
    }

    /// Anything but one of the agent's own options counts as a refusal.
    async fn permit(&self, params: &Value, request_id: String) -> Result<Value> {
        let offered: Vec<&Value> = params["options"].as_array().into_iter().flatten().take(3).collect();
        let mut labels: Vec<String> = Vec::new();
        for name in offered.iter().map(|option| option["name"].as_str().unwrap_or("Option")).chain(["Cancel"]) {
            let name = prefix(name, 200).to_owned();
            labels.push(if labels.contains(&name) || name.trim().is_empty() {
                format!("{name} ({})", labels.len() + 1)
            } else {
                name
            });
        }
        let call = &params["toolCall"];
        let known = call["toolCallId"].as_str().and_then(|id| self.calls.get(id));
        let (title, input) = known.map_or((&call["title"], &call["rawInput"]), |(title, input)| (title, input));
        let title = title.as_str().unwrap_or("use a tool");
        let question = format!(
            "{} asks for permission: {title}\n{}",
            self.pin.child_id,
            if input.is_null() { String::new() } else { input.to_string() }
        );
        let refusal = params["options"].as_array().into_iter().flatten().find(|option| option["kind"] == "reject_once");
        let decide = |chosen: Option<&Value>| {
            chosen.or(refusal).map_or(
                json!({ "outcome": "cancelled" }),
                |option| json!({ "outcome": "selected", "optionId": option["optionId"] }),
            )
        };
        // A person must be shown all that they are approving.
        if question.len() > 48 << 10 {
            return Ok(decide(None));
        }
        let options =
            labels.iter().map(|label| QuestionOption { label: label.clone(), description: String::new() }).collect();
        let items = vec![QuestionItem {
            question: question.trim().into(),
            header: "Permission".into(),
            options,
            multi_select: false,
        }];
        let asked = self
            .claim
            .acting
            .start(StartTaskRequest {
                request_id: format!("{request_id}-ask"),
                spec: Some(Spec::Question(QuestionSpec { items })),
                ..Default::default()
            })
            .await?;
        let ended = self
            .claim
            .acting
            .wait(WaitForRequest { task_ids: vec![asked.task.unwrap_or_default().task_id], ..Default::default() })
            .await?
            .ended;
        let label = ended.first().and_then(|ended| ended.task.as_ref()?.question()?.answers.first()?.labels.first());
        let chosen =
            offered.iter().zip(&labels).find(|(_, offered)| Some(*offered) == label).map(|(option, _)| *option);
        Ok(decide(chosen))
    }
}
