//! A turn of an agent that is another program, which speaks the Agent Client Protocol (version 1).

mod peer;
mod permission;

use std::time::Duration;

use serde_json::{Value, json};
use sidework_output::prefix;
use sidework_proto::{Reason, Result, fail, v1::RenewClaimRequest};

use self::{peer::Peer, permission::ToolCalls};
use crate::{
    claim::{Claim, Outcome},
    pin::Pin,
    providers::count_of,
    transcript::{self, Block, Entry, Reply, Tokens},
};

/// How long a stopped agent has to answer its cancellation and leave, before its turn ends without that.
const CANCEL_PATIENCE: Duration = Duration::from_secs(2);
const PROMPT: &str = "session/prompt";

struct Dialogue<'a> {
    claim: &'a Claim,
    pin: &'a Pin,
    entries: Vec<Entry>,
    /// How many of `entries` the dialogue has come to. It is fewer than all of them while it catches up after a crash.
    reached: usize,
    /// What the agent has said since its last tool call.
    text: String,
    calls: ToolCalls,
    /// The id of the prompt that the agent is working on.
    open_prompt: Option<u64>,
    /// The id of the permission request that it is waiting on.
    open_permission: Option<Value>,
    cancelled: bool,
}

/// The agent's own id for the conversation, and whether a new process can load it.
pub fn link(entries: &[Entry]) -> Option<(&str, bool)> {
    entries.iter().find_map(|entry| {
        if let Entry::Linked { session_id, loadable } = entry { Some((session_id.as_str(), *loadable)) } else { None }
    })
}

/// Returns once the turn has settled.
pub async fn run(claim: &Claim, pin: &Pin, command: &str) -> Result<()> {
    let entries = transcript::load(&claim.service.records, &pin.agent_id).await?;
    let reached = entries.len() - transcript::of_turn(&entries, &claim.task.task_id).len();
    let mut dialogue = Dialogue {
        claim,
        pin,
        entries,
        reached,
        text: String::new(),
        calls: ToolCalls::default(),
        open_prompt: None,
        open_permission: None,
        cancelled: false,
    };
    let mut program = None;
    let held = claim.unless_stopped(dialogue.hold(command, &mut program)).await;
    if let Some(peer) = program.filter(|_| held.as_ref().is_err_and(|error| error.reason == Reason::ParentStopping)) {
        // The program is stopped with the turn, whatever comes of this.
        let _ = tokio::time::timeout(CANCEL_PATIENCE, dialogue.cancel(peer)).await;
    }
    held
}

impl Dialogue<'_> {
    /// `program` is the caller's, so that it can still be spoken to once this has been dropped for a stop.
    async fn hold(&mut self, command: &str, program: &mut Option<Peer>) -> Result<()> {
        let claim = self.claim;
        self.record(Entry::Turn { task_id: claim.task.task_id.clone() }).await?;
        let mut outcome = Outcome::error("it had no message to answer");
        // A message that comes just as the turn ends needs the program once more.
        for round in 0.. {
            let mut prompt = self.next_prompt().await?;
            if prompt.is_some() {
                let peer = program
                    .insert(Peer::start(&claim.acting, command, format!("{}-{round}", claim.task.task_id)).await?);
                let session_id = self.open(peer).await?;
                while let Some(text) = prompt {
                    // Each message gets an answer of its own, and the parent is owed them all.
                    let earlier = std::mem::take(&mut outcome.result);
                    outcome = self.prompt(peer, &session_id, text).await?;
                    if !earlier.is_empty() {
                        outcome.result = format!("{earlier}\n\n{}", outcome.result);
                    }
                    prompt = self.next_prompt().await?;
                }
                self.record(Entry::Note { text: "The agent's program was closed.".into() }).await?;
                peer.end().await?;
                *program = None;
            }
            let position = transcript::inbox_position(&self.entries[..self.reached]);
            if self.reached == self.entries.len() && claim.settle(outcome.clone(), Some(position)).await? {
                break;
            }
        }
        Ok(())
    }

    /// Calls off the open prompt, and keeps what the agent has said by the time that it confirms.
    async fn cancel(&mut self, mut peer: Peer) -> Result<()> {
        self.cancelled = true;
        if let (Some(prompt), Some((session_id, _))) = (self.open_prompt, link(&self.entries)) {
            peer.send(json!({ "method": "session/cancel", "params": { "sessionId": session_id } })).await?;
            if let Some(asked) = self.open_permission.take() {
                peer.send(json!({ "id": asked, "result": permission::cancelled() })).await?;
            }
            // Some agents confirm with an error, or by leaving.
            let _ = self.serve_until_answered(&mut peer, PROMPT, prompt).await;
            self.said(Tokens::default()).await?;
        }
        peer.end().await
    }

    async fn record(&mut self, entry: Entry) -> Result<()> {
        if self.reached == self.entries.len() {
            self.claim
                .service
                .records
                .append(&self.pin.agent_id, self.reached as i64, std::slice::from_ref(&entry))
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
        self.open_prompt = Some(peer.next_id());
        let result = self
            .call(peer, PROMPT, json!({ "sessionId": session_id, "prompt": [{ "type": "text", "text": text }] }))
            .await?;
        self.open_prompt = None;
        let count = |name: &str| count_of(&result["usage"][name]);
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
                format_args!("the agent stopped with the reason {} and no final answer", result["stopReason"]),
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

    async fn call(&mut self, peer: &mut Peer, method: &str, params: Value) -> Result<Value> {
        let id = peer.next_id();
        peer.send(json!({ "id": id, "method": method, "params": params })).await?;
        self.serve_until_answered(peer, method, id).await
    }

    async fn serve_until_answered(&mut self, peer: &mut Peer, method: &str, id: u64) -> Result<Value> {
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
                (Some("session/update"), _) if method == PROMPT => self.note(&message["params"]["update"]).await?,
                (Some("session/request_permission"), Some(asked)) => {
                    self.open_permission = Some(asked.clone());
                    let result = self.permit(&message["params"], format!("{}-ask", peer.request_id())).await?;
                    self.open_permission = None;
                    peer.send(json!({ "id": asked, "result": result })).await?;
                }
                (Some(_), Some(asked)) => {
                    peer.send(json!({ "id": asked, "error": { "code": -32601, "message": "Method not found" } }))
                        .await?
                }
                _ => {}
            }
        }
    }

    async fn permit(&mut self, params: &Value, request_id: String) -> Result<Value> {
        if self.cancelled {
            return Ok(permission::cancelled());
        }
        self.calls.update(&params["toolCall"]);
        let question =
            format!("{} asks for permission: {}", self.pin.agent_id, self.calls.describe(&params["toolCall"]));
        permission::seek(self.claim, request_id, &question, &params["options"]).await
    }

    async fn note(&mut self, update: &Value) -> Result<()> {
        self.calls.update(update);
        match update["sessionUpdate"].as_str() {
            Some("agent_message_chunk") => {
                self.text.push_str(update["content"]["text"].as_str().unwrap_or_default());
                self.claim.service.records.extend_draft(&self.pin.agent_id, &self.text);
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
}
