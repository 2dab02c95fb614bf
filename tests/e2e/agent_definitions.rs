//! Definition files: which one wins, how loosely it may be written, and what it restricts.

use crate::prelude::*;

/// Answers with its persona's first line, its model and its tools.
async fn introducer(more: &str) -> (Server, Provider) {
    scripted_with("openai", more, |seen| {
        Say::text(format!(
            "{}|{}|{}",
            seen.system.lines().next().unwrap(),
            seen.body["model"].as_str().unwrap(),
            seen.tools.join(",")
        ))
    })
    .await
}

async fn introduce(server: &Server, subagent_type: &str) -> Vec<String> {
    server.run(agent(subagent_type, "go")).await.1.text.split('|').map(String::from).collect()
}

fn file(name: &str, body: &str) -> String {
    format!("---\nname: {name}\ndescription: d\n---\n{body}\n")
}

#[tokio::test]
async fn the_nearest_definition_wins_and_the_name_field_is_its_identity() {
    let (server, _provider) = introducer("").await;
    server.git("git init -q; mkdir near");
    rpc!(server, sessions.open_session, OpenSessionRequest { workspace: "near".into() }).await.unwrap();
    let places = ["near/.claude/agents/x/y/file.md", ".claude/agents/a.md", "../home/.claude/agents/a.md"];
    places.iter().for_each(|place| server.write(place, file("explore", place)));
    assert_has!(
        server.try_run(agent("file", "go")).await.unwrap_err(),
        "UNKNOWN_AGENT_TYPE",
        "explore, general-purpose, plan, fork"
    );
    for place in places {
        assert_eq!(introduce(&server, "explore").await[0], place);
        std::fs::remove_file(server.work(place)).unwrap();
    }
    assert_eq!(introduce(&server, "Explore").await[2], "Read,Glob,Grep");
}

#[tokio::test]
async fn every_spelling_of_a_tool_list_gives_the_filter_that_it_means() {
    let (server, _provider) = introducer("").await;
    let all = introduce(&server, "").await.remove(2);
    let without = |tools: &[&str]| all.split(',').filter(|tool| !tools.contains(tool)).collect::<Vec<_>>().join(",");
    let cases = [
        ("tools: *", all.clone()),
        ("tools: []", "".into()),
        ("tools:", "".into()),
        ("tools: ''", "".into()),
        ("tools: null", "".into()),
        ("tools:\n  # - Bash", "".into()),
        ("color: a: b\ntools:\nmodel: inherit", "".into()),
        ("tools: WebFetch, mcp__x", "".into()),
        ("tools: Bash, read", "Bash,Read".into()),
        ("tools: [Bash, Read]", "Bash,Read".into()),
        ("tools:\n  - Bash\n  - MultiEdit", "Bash,Edit".into()),
        ("tools: Bash, Read\ndisallowedTools: Bash(rm:*)", "Read".into()),
        ("tools: [Task(a, b), Read(src/**), Bash(git * main)]", "Agent".into()),
        ("tools: All tools except Bash, Write, Edit", "".into()),
        ("tools: Read, Grep\nNever use Bash or Write here", "Read,Grep".into()),
        ("tools:\n\t- Read\n\t# - Bash", "Read".into()),
        ("tool: Read", "Read".into()),
        ("tool: Bash\ntools: Read", "Read".into()),
        ("disallowedTool: Write", without(&["Write"])),
        ("disallowed tools: Edit; Write", without(&["Edit", "Write"])),
        ("color: a: b\n  disallowed-tools: Write", without(&["Write"])),
    ];
    for (front_matter, expected) in cases {
        server.define("it", front_matter);
        assert_eq!(introduce(&server, "it").await[2], expected, "{front_matter}");
    }
}

#[tokio::test]
async fn loose_files_load_in_any_usual_encoding_and_a_bad_one_fails_alone() {
    let (server, _provider) = introducer("").await;
    let loose = |name: &str| {
        format!(
            "---\nname: {name}\ndescription: Use when: asked\nuser: \"review this\"\nassistant: fine: I will\ntools: Read\nteam: x\n---\nPersona é.\n"
        )
    };
    let utf16: Vec<u8> = format!("\u{feff}{}", loose("wide")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    server.write(".claude/agents/1.MD", format!("\u{feff}\r\n{}", loose("windows").replace('\n', "\r\n")));
    server.write(".claude/agents/2.md", loose("classic").replace('\n', "\r"));
    server.write(".claude/agents/3.md", utf16);
    server.write(
        ".claude/agents/4.json",
        r#"{"name": "json", "description": "d", "prompt": "Persona é.", "tools": ["Read"]}"#,
    );
    server.write(".claude/agents/5.md", file("wide", "The second of that name."));
    server.write(".claude/agents/6.md", "---\ndescription: Named by its file.\n---\n");
    server.write(".claude/agents/README.md", "# About these agents\n");
    server.write("../home/.claude/agents/bad.md", file("bad", "Shadowed."));
    server.define("bad", "autoReleaseMs: -1");
    server.define("fork", "");
    for name in ["windows", "classic", "wide", "json"] {
        assert_eq!(introduce(&server, name).await, ["Persona é.", "big", "Read"], "{name}");
    }
    assert_has!(server.try_run(agent("bad", "go")).await.unwrap_err(), "BAD_DEFINITION", "bad.md", "autoReleaseMs");
    assert_has!(server.try_run(agent("fork", "go")).await.unwrap_err(), "history");
    let problems = rpc!(server, agents.list_definitions, ListDefinitionsRequest {}).await.unwrap().problems;
    let problems: Vec<_> = problems
        .iter()
        .map(|problem| (problem.path.rsplit('/').next().unwrap(), problem.field.as_str(), problem.warning))
        .collect();
    assert_eq!(
        problems,
        [("5.md", "name", true), ("6.md", "name", true), ("bad.md", "autoReleaseMs", false), ("fork.md", "name", true)]
    );
}

#[tokio::test]
async fn a_model_is_an_alias_a_literal_or_the_parents() {
    let (server, _provider) = introducer("opus = 'mock/huge'").await;
    for (front_matter, model) in [
        ("", "big"),
        ("model: inherit", "big"),
        ("model: sonnet", "big"),
        ("model: OPUS$high", "huge"),
        ("model: org/other", "org/other"),
    ] {
        server.define("it", front_matter);
        assert_eq!(introduce(&server, "it").await[1], model, "{front_matter}");
    }
    let inline = AgentSpec { prompt: "go".into(), definition: file("inline", "Given inline."), ..Default::default() };
    assert!(server.run(request(Spec::Agent(inline))).await.1.text.starts_with("Given inline.|big|"));
}

#[tokio::test]
async fn a_plugins_agents_are_reached_by_its_name_and_a_missing_plugin_is_reported() {
    let (server, _provider) = introducer("[runner]\nplugins = ['kit', 'gone']").await;
    server.write("kit/agents/critic.md", include_str!("../../examples/plugin/agents/critic.md"));
    server.write("kit/agents/executor.md", include_str!("../../examples/plugin/agents/executor.md"));
    assert_eq!(
        (
            server.run(agent("kit:critic", "go")).await.0.background,
            server.run(agent("kit:executor", "go")).await.0.background
        ),
        (true, false)
    );
    assert_eq!(server.try_run(agent("critic", "go")).await.unwrap_err().reason, Reason::UnknownAgentType);
    assert_has!(server.cli(&["agents", "types"]).await.2, "gone");
}

#[tokio::test]
async fn a_restriction_holds_for_the_agent_and_for_all_that_it_starts() {
    let (server, _provider) = scripted(|seen| match (seen.step(), seen.prompt()) {
        (0, prompt) => {
            let tries = ["git status", "touch x", "git status; touch x"]
                .into_iter()
                .fold(Say::default(), |say, command| say.and("Bash", json!({ "command": command })));
            let tries = tries.and("Write", json!({ "file_path": "x", "content": "" }));
            let start =
                |subagent_type| json!({ "description": "d", "prompt": "child", "subagent_type": subagent_type });
            if prompt == "child" {
                tries
            } else {
                tries.and("Agent", start("plan")).and("Agent", start("general-purpose"))
            }
        }
        _ => Say::text(
            seen.texts("tool")
                .iter()
                .map(|text| if text.starts_with("NOT_PERMITTED") { "no" } else { text.lines().last().unwrap() })
                .collect::<Vec<_>>()
                .join("|"),
        ),
    })
    .await;
    server.git("git init -q; git commit -q --allow-empty -m start; echo .claude > .git/info/exclude");
    server.define("narrow", "tools: Bash(git status), Agent(general-purpose, other)");
    let own = "nothing to commit, working tree clean|no|no|no";
    assert_eq!(
        (server.run(agent("narrow", "go")).await.1.text, server.work("x").exists()),
        (format!("{own}|no|{own}"), false)
    );
}
