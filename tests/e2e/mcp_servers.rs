//! MCP servers for subagents.

use crate::prelude::*;

#[tokio::test]
async fn a_subagent_uses_the_mcp_servers_that_its_definition_allows() {
    // Another sidework's bridge is a real MCP server.
    let other = Server::start().await;
    let servers = format!(
        "[mcp_servers.box]\ncommand = [{:?}, 'mcp', '--state-dir', {:?}]\nenv = {{ GIVEN = 'yes' }}\n[mcp_servers.broken]\ncommand = ['no_such_program_x']",
        binary(),
        other.state
    );
    let (server, provider) = scripted_with("anthropic", &servers, |seen| {
        if seen.step() == 0 {
            Say::call("mcp__box__Bash", json!({ "command": "echo $GIVEN $MOCK_LOGIN" }))
        } else {
            Say::text(seen.last())
        }
    })
    .await;
    let cases = [
        ("", true),
        ("tools: mcp__box", true),
        ("tools: mcp__box__*", true),
        ("tools: mcp__box__Bash", true),
        ("tools: mcp__box__Read", false),
        ("disallowedTools: mcp__box", false),
        ("disallowedTools: mcp__box__Bash", false),
    ];
    for (front_matter, allowed) in cases {
        server.define("it", front_matter);
        let text = server.run(agent("it", "go")).await.1.text;
        assert!(if allowed { text == "yes" } else { text.starts_with("NOT_PERMITTED") }, "{front_matter}: {text}");
        assert_eq!(provider.last().tools.contains(&"mcp__box__Bash".into()), allowed);
    }
    server.define("it", "permissionMode: plan");
    assert_has!(server.run(agent("it", "go")).await.1.text, "plan mode");
    assert_has!(server.cli(&["doctor"]).await.1, "ok    MCP server box", "FAULT MCP server broken");
}

#[tokio::test]
async fn a_provider_is_offered_only_tools_that_it_accepts() {
    let (server, provider) =
        scripted_with("anthropic", "[mcp_servers.odd]\ncommand = ['python3', 'odd.py', 'wordy']", |_| {
            Say::text("done")
        })
        .await;
    server.write("odd.py", include_str!("mcp_server.py"));
    server.define("it", "tools: mcp__odd__find_it");
    assert_eq!(server.run(agent("it", "go")).await.1.text, "done");
    let tools = provider.last().body["tools"].as_array().cloned().unwrap();
    assert_eq!((tools.len(), &tools[0]["input_schema"]), (1, &json!({ "type": "object", "properties": {} })));
    let description = tools[0]["description"].as_str().unwrap();
    assert_has!(description, "First. It must also satisfy anyOf", r#"parameters: {"$.c":{}}"#);
}

#[tokio::test]
async fn what_a_result_holds_besides_text_is_told_once() {
    let (server, _provider) = scripted_with("openai", "[mcp_servers.odd]\ncommand = ['python3', 'odd.py']", |seen| {
        if seen.step() == 0 {
            Say::call("mcp__odd__find_it", serde_json::from_str(seen.prompt()).unwrap())
        } else {
            Say::text(seen.last())
        }
    })
    .await;
    server.write("odd.py", include_str!("mcp_server.py"));
    server.define("it", "tools: mcp__odd__find_it");
    let text = |text: &str| json!({ "type": "text", "text": text });
    let link = json!({ "type": "resource_link", "uri": "file:///report.csv", "name": "report" });
    let cases = [
        (json!({ "content": [link] }), r#"[a link to "report": file:///report.csv]"#),
        (json!({ "content": [], "structuredContent": { "count": 3 } }), r#"{"count":3}"#),
        (json!({ "content": [text("Counted.")], "structuredContent": { "count": 3 } }), "Counted.\n{\"count\":3}"),
        (json!({ "content": [text("{ \"count\": 3 }")], "structuredContent": { "count": 3 } }), r#"{ "count": 3 }"#),
        (json!({ "content": [text("bare")], "structuredContent": { "result": "bare" } }), "bare"),
        (json!({ "content": [] }), "[no output]"),
    ];
    for (result, told) in cases {
        assert_eq!(server.run(agent("it", &result.to_string())).await.1.text, told);
    }
}

#[tokio::test]
async fn a_server_of_either_protocol_is_used_and_its_new_tools_are_found() {
    for protocol in ["handshake", "stateless"] {
        let settings = format!("[mcp_servers.odd]\ncommand = ['python3', 'odd.py', '{protocol}']");
        let (server, provider) = scripted_with("openai", &settings, |seen| match seen.step() {
            0 => Say::call("mcp__odd__find_it", json!({ "content": [{ "type": "text", "text": "found" }] })),
            _ => Say::text(seen.last()),
        })
        .await;
        server.write("odd.py", include_str!("mcp_server.py"));
        for has_added in [false, true] {
            assert_eq!(server.run(agent("", "go")).await.1.text, "found", "{protocol}");
            assert_eq!(provider.last().tools.contains(&"mcp__odd__added".into()), has_added, "{protocol}");
        }
        // The process that refused the handshake is asked to leave before it is killed.
        eventually(async || server.work("terminated").exists(), |asked| *asked == (protocol == "stateless")).await;
    }
}
