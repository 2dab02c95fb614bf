//! The bridge for an MCP host.

use std::process::Stdio;

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
};

use crate::prelude::*;

struct Host {
    bridge: Child,
    lines: Lines<BufReader<ChildStdout>>,
    next_id: u64,
}

impl Host {
    fn spawn(server: &Server, arguments: &[&str]) -> Host {
        let mut command = tokio::process::Command::from(server.command());
        let mut bridge = command
            .arg("mcp")
            .args(arguments)
            .env("HOSTS", "own")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Host { lines: BufReader::new(bridge.stdout.take().unwrap()).lines(), bridge, next_id: 100 }
    }

    async fn connect(server: &Server, arguments: &[&str], capabilities: Value) -> Host {
        let mut host = Host::spawn(server, arguments);
        host.call("initialize", json!({ "protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": { "name": "test", "version": "1" } })).await;
        host.send(json!({ "method": "notifications/initialized" })).await;
        host
    }

    async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.bridge.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).await.unwrap();
    }

    async fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let message = serde_json::from_str(
                &tokio::time::timeout(PATIENCE, self.lines.next_line()).await.unwrap().unwrap().unwrap(),
            )
            .unwrap();
            if wanted(&message) {
                return message;
            }
        }
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.next_id += 1;
        let id = self.next_id;
        self.send(json!({ "id": id, "method": method, "params": params })).await;
        self.until(|message| message["id"] == id).await["result"].take()
    }

    async fn tool(&mut self, name: &str, arguments: Value) -> String {
        let result = self.call("tools/call", json!({ "name": name, "arguments": arguments })).await;
        result["content"]
            .as_array()
            .unwrap()
            .iter()
            .map(|part| part["text"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join("\n")
    }

    async fn hang_up(mut self) {
        drop(self.bridge.stdin.take());
        assert!(self.bridge.wait().await.unwrap().success());
    }
}

#[tokio::test]
async fn endings_ride_on_the_next_result_and_the_session_closes_with_the_bridge() {
    let server = Server::start().await;
    let mut host = Host::connect(&server, &["--session", "named"], json!({})).await;
    let tools = host.call("tools/list", json!({})).await.to_string();
    assert!(
        tools.contains("\"Bash\"")
            && !["\"Agent\"", "\"AskUserQuestion\"", "are notified"].iter().any(|part| tools.contains(part)),
        "{tools}"
    );
    let started = host
        .tool("Bash", json!({ "command": format!("{}; echo $HOSTS", gate("go")), "run_in_background": true }))
        .await;
    assert_has!(started, "automatic_notification: false", "WaitFor");
    server.write("go", "");
    server.ended(&field(&started, "task_id")).await;
    assert_has!(host.tool("Bash", json!({ "command": "echo next" })).await, "next\n<notification", "\nown\n");
    let left = field(&host.tool("Bash", json!({ "command": "sleep 120", "run_in_background": true })).await, "task_id");
    assert_eq!(host.call("tools/call", json!({ "name": "Bash", "arguments": {} })).await["isError"], true);
    host.hang_up().await;
    assert_eq!(server.get(&left).await.stopped_by, "session_close");
    let sessions = rpc!(server, sessions.list_sessions, ListSessionsRequest {}).await.unwrap().sessions;
    assert!(sessions.iter().all(|session| session.idle_timeout.is_none()), "{sessions:?}");

    let mut host = Host::connect(&server, &["--session", "named"], json!({})).await;
    assert_has!(host.tool("TaskList", json!({})).await, "has been restored", left);
    assert_eq!(host.tool("TaskList", json!({})).await, "active_background_tasks: 0");
}

#[tokio::test]
async fn a_cancelled_wait_does_not_swallow_the_ending() {
    let server = Server::start().await;
    let mut host = Host::connect(&server, &[], json!({})).await;
    let id = field(&host.tool("Bash", json!({ "command": gate("go"), "run_in_background": true })).await, "task_id");
    let wait = json!({ "name": "WaitFor", "arguments": { "timeout": 600 }, "_meta": { "progressToken": "p" } });
    host.send(json!({ "id": 1, "method": "tools/call", "params": wait })).await;
    host.until(|message| message["params"]["progressToken"] == "p").await;
    host.send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } })).await;
    host.tool("Bash", json!({ "command": "true" })).await;
    server.write("go", "");
    server.ended(&id).await;
    assert_has!(host.tool("Bash", json!({ "command": "true" })).await, "<notification", id);
}

#[tokio::test]
async fn a_long_call_sends_progress_can_be_cancelled_and_returns_in_time() {
    let (server, _provider) = scripted(|_| Say::stall()).await;
    let mut host = Host::connect(&server, &[], json!({})).await;
    let call = json!({ "name": "Bash", "arguments": { "command": "echo working; sleep 120" }, "_meta": { "progressToken": "p" } });
    host.send(json!({ "id": 1, "method": "tools/call", "params": call })).await;
    host.until(|message| message["params"]["progressToken"] == "p" && message["params"]["message"] == "working").await;
    host.send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } })).await;
    eventually(async || server.active().await, Vec::is_empty).await;

    let mut hasty = Host::connect(&server, &["--max-wait", "200ms"], json!({})).await;
    assert_has!(hasty.tool("Bash", json!({ "command": "sleep 120", "timeout": 500 })).await, "status: running");
    assert_has!(hasty.tool("Agent", json!({ "description": "d", "prompt": "go" })).await, "status: async_launched");
    assert_has!(
        hasty.tool("Agent", json!({ "description": "d", "prompt": "go", "subagent_type": "explore" })).await,
        "still running",
        "WaitFor"
    );
    assert_has!(hasty.tool("WaitFor", json!({ "timeout": 600 })).await, "wait_status: timed_out", "timeout_ms: 200");
}

#[tokio::test]
async fn questions_become_elicitations_and_saved_workflows_prompts() {
    let server = Server::start().await;
    server.write(".claude/workflows/audit.js", crate::workflows::script(""));
    let mut host = Host::connect(&server, &[], json!({ "elicitation": { "form": {} } })).await;
    assert_has!(host.call("tools/list", json!({})).await, "\"AskUserQuestion\"");
    let options = json!([{ "label": "Red" }, { "label": "Blue" }]);
    let questions = json!({ "questions": [{ "question": "One?", "options": options }, { "question": "Any?", "options": options, "multi_select": true }] });
    let accepted = json!({ "action": "accept", "content": { "q1": "Blue", "q2_1": true, "q2_other": "Green" } });
    for (id, response, expected) in
        [(1001, accepted, r#"{"One?":"Blue","Any?":"Red, Green"}"#), (1002, json!({ "action": "decline" }), "declined")]
    {
        host.send(json!({ "id": id, "method": "tools/call", "params": { "name": "AskUserQuestion", "arguments": questions } })).await;
        let asked = host.until(|message| message["method"] == "elicitation/create").await;
        assert_eq!(asked["params"]["requestedSchema"]["properties"]["q1"]["enum"], json!(["Red", "Blue"]));
        host.send(json!({ "id": asked["id"], "result": response })).await;
        assert_has!(
            host.until(|message| message["id"] == id).await["result"]["content"][0]["text"].as_str().unwrap(),
            expected
        );
    }
    host.send(
        json!({ "id": 1003, "method": "tools/call", "params": { "name": "AskUserQuestion", "arguments": questions } }),
    )
    .await;
    let asked = host.until(|message| message["method"] == "elicitation/create").await;
    host.send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1003 } })).await;
    let withdrawn = host.until(|message| message["method"] == "notifications/cancelled").await;
    assert_eq!(withdrawn["params"]["requestId"], asked["id"]);
    assert_eq!(host.call("prompts/list", json!({})).await["prompts"][0]["name"], "audit");
    assert_has!(
        host.call("prompts/get", json!({ "name": "audit", "arguments": { "args": "the parser" } })).await,
        "audit",
        "the parser"
    );
}

#[tokio::test]
async fn a_host_without_a_handshake_gets_questions_as_interim_results() {
    let server = Server::start().await;
    let mut host = Host::spawn(&server, &["--session", "default"]);
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientInfo": { "name": "test", "version": "1" },
        "io.modelcontextprotocol/clientCapabilities": { "elicitation": { "form": {} } },
    });
    assert_has!(host.call("tools/list", json!({ "_meta": meta })).await, "AskUserQuestion");
    let mut answer_during = async |name: &str, arguments: Value| {
        let mut call = json!({ "name": name, "arguments": arguments, "_meta": meta });
        let interim = host.call("tools/call", call.clone()).await;
        let (key, form) =
            interim["inputRequests"].as_object().unwrap_or_else(|| panic!("{interim}")).iter().next().unwrap();
        assert_eq!((&form["method"], &form["params"]["message"]), (&json!("elicitation/create"), &json!("Colour?")));
        call["requestState"] = interim["requestState"].clone();
        call["inputResponses"] = json!({ key: { "action": "accept", "content": { "q1": "Blue" } } });
        host.call("tools/call", call).await["content"][0]["text"].as_str().unwrap().to_owned()
    };
    let options = ["Red", "Blue"].map(|label| json!({ "label": label, "description": "" }));
    let questions = json!({ "questions": [{ "question": "Colour?", "header": "Colour", "options": options }] });
    assert_has!(answer_during("AskUserQuestion", questions).await, r#""Colour?":"Blue""#);
    server.spawn(crate::questions::colour()).await;
    assert_has!(answer_during("WaitFor", json!({ "timeout": 600 })).await, r#""Colour?":"Blue""#);
    assert_eq!(server.active().await, []);
}
