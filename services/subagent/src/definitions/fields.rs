//! One definition's fields, each checked for its type and range.

use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use sidework_settings::{EFFORTS, is_effort};

use super::{front_matter::Matter, tools};

const MODES: [&str; 7] = ["default", "acceptEdits", "plan", "bypassPermissions", "dontAsk", "auto", "manual"];
const FOR_HOST: [&str; 5] = ["skills", "mcpServers", "hooks", "memory", "initialPrompt"];

/// What is serialised here makes the fingerprint, which pins store: a new field must be skipped while unset.
#[derive(Clone, Debug, Serialize)]
pub struct Definition {
    pub name: String,
    pub description: String,
    pub persona: String,
    /// As written, sorted. `None`: all of the parent's.
    pub tools: Option<Vec<String>>,
    pub disallowed_tools: Vec<String>,
    pub model: Option<String>,
    pub effort: Option<String>,
    pub max_turns: Option<i64>,
    pub permission_mode: Option<String>,
    pub background: bool,
    pub worktree: bool,
    pub omit_instructions: bool,
    pub for_host: Map<String, Value>,
    /// A command that speaks the Agent Client Protocol, in place of a model.
    pub acp: Option<String>,
    #[serde(skip)]
    ephemeral: Option<bool>,
    #[serde(skip)]
    pub ephemeral_ttl_ms: Option<i64>,
    #[serde(skip)]
    pub auto_release_ms: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub field: &'static str,
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

fn fault(field: &'static str, must: impl fmt::Display) -> Fault {
    Fault { field, message: format!("`{field}` {must}") }
}

impl Definition {
    pub fn fingerprint(&self) -> String {
        let mut canonical = serde_json::json!(self);
        canonical.sort_all_objects();
        format!("sha256:{}", hex::encode(Sha256::digest(canonical.to_string())))
    }

    pub fn is_ephemeral(&self) -> bool {
        self.ephemeral.unwrap_or_else(|| self.tools.as_deref().is_some_and(tools::only_read))
    }
}

/// The name, if the file gets that far, and the definition. `None` for a file that is documentation.
pub fn parse(text: &str, is_json: bool) -> Option<(Option<String>, Result<Definition, Fault>)> {
    let matter = match is_json.then(|| serde_json::from_str(text)) {
        None => Matter::read(text)?,
        Some(Ok(Value::Object(fields))) => Matter::of(fields),
        Some(Ok(_)) => return None,
        Some(Err(error)) => return Some((None, Err(Fault { field: "", message: format!("it is not JSON: {error}") }))),
    };
    let name = matter.fields.get("name")?.as_str().map(|name| name.trim().to_owned());
    Some((name, check(&matter, is_json)))
}

/// For a file that `parse` takes for documentation: whether it looks more like a definition.
pub fn lacks_only_a_name(text: &str) -> bool {
    Matter::read(text).is_some_and(|matter| matter.fields.contains_key("description"))
}

fn check(matter: &Matter, is_json: bool) -> Result<Definition, Fault> {
    if matter.unclosed {
        return Err(Fault { field: "", message: "the front matter has no closing `---` line".into() });
    }
    if let Some(field) = matter.repeated {
        return Err(fault(field, "is there twice; keep one"));
    }
    let name = matter.text("name")?.filter(|name| {
        name.chars().count() <= 256 && !name.contains(':') && !name.starts_with('-') && !name.contains(char::is_control)
    });
    let effort = |value: &Value| {
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_lowercase)).filter(|effort| is_effort(effort))
    };
    let prompt = matter.text("prompt")?;
    if is_json && prompt.is_none() {
        return Err(fault("prompt", "is required in a JSON definition"));
    }
    let unenforceable = ["tools", "disallowedTools", "permissionMode", "model", "maxTurns"]
        .into_iter()
        .find(|key| matter.fields.contains_key(*key));
    if let Some(key) = unenforceable.filter(|_| matter.fields.contains_key("acp")) {
        return Err(fault(key, "cannot go with `acp`: another program has its own settings for that"));
    }
    matter.one_of("memory", &["user", "project", "local"])?;
    Ok(Definition {
        name: name
            .ok_or_else(|| fault("name", "must be one line of up to 256 characters, with no `:` and no leading `-`"))?,
        description: matter.text("description")?.ok_or_else(|| fault("description", "is required"))?,
        persona: prompt.unwrap_or_else(|| matter.body.clone()),
        tools: matter.tools("tools")?,
        disallowed_tools: matter.tools("disallowedTools")?.unwrap_or_default(),
        model: matter.text("model")?,
        effort: matter.field("effort", format_args!("one of {}, or a positive number", EFFORTS.join(", ")), effort)?,
        max_turns: matter.number("maxTurns", 1)?,
        permission_mode: matter.one_of("permissionMode", &MODES)?,
        background: matter.flag("background")?.unwrap_or(false),
        worktree: matter.one_of("isolation", &["worktree"])?.is_some(),
        omit_instructions: matter.flag("omitClaudeMd").ok().flatten().unwrap_or(false),
        for_host: matter
            .fields
            .iter()
            .filter(|(key, _)| FOR_HOST.contains(&key.as_str()))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect(),
        acp: matter.text("acp")?,
        ephemeral: matter.flag("ephemeral")?,
        ephemeral_ttl_ms: matter.number("ephemeralTtlMs", 1)?,
        auto_release_ms: matter.number("autoReleaseMs", 0)?,
    })
}

impl Matter {
    fn field<T>(
        &self,
        key: &'static str,
        expected: impl fmt::Display,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let wrong = |value: &Value| {
            fault(key, format_args!("must be {expected}, not {}", sidework_output::prefix(&value.to_string(), 100)))
        };
        self.fields.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    /// Blank counts as absent.
    fn text(&self, key: &'static str) -> Result<Option<String>, Fault> {
        Ok(self.field(key, "text", |value| Some(value.as_str()?.trim().to_owned()))?.filter(|text| !text.is_empty()))
    }

    fn flag(&self, key: &'static str) -> Result<Option<bool>, Fault> {
        self.field(key, "true or false", |value| {
            value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok())
        })
    }

    /// A century of milliseconds is as good as for ever, and cannot overflow a time.
    fn number(&self, key: &'static str, least: i64) -> Result<Option<i64>, Fault> {
        let read =
            |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok()).filter(|number| *number >= least);
        Ok(self.field(key, format_args!("a whole number of at least {least}"), read)?.map(|number| number.min(1 << 42)))
    }

    fn one_of(&self, key: &'static str, choices: &[&str]) -> Result<Option<String>, Fault> {
        let read = |value: &Value| {
            choices
                .iter()
                .find(|choice| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(choice)))
                .map(|choice| choice.to_string())
        };
        self.field(key, format_args!("one of {}", choices.join(", ")), read)
    }

    fn tools(&self, key: &'static str) -> Result<Option<Vec<String>>, Fault> {
        self.field(key, "a list of tool names", |value| match value {
            // An open bracket would swallow the entries after it.
            Value::String(text)
                if key == "disallowedTools" && text.matches('(').count() > text.matches(')').count() =>
            {
                None
            }
            Value::String(text) => Some(tools::split(text)),
            // YAML cuts `[Agent(a, b)]` at its comma, so the items are joined and cut again.
            Value::Array(items) => {
                Some(tools::split(&items.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?.join(", ")))
            }
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn definition(head: &str) -> Result<Definition, Fault> {
        parse(&format!("---\nname: a\n{head}\n---\nBody.\n"), false).unwrap().1
    }

    #[test]
    fn a_restriction_survives_every_loose_spelling() {
        let heads = [
            "description: Use when: asked\ntools: Read, Grep\nmodel: opus",
            "description: Reviews.\nuser: \"look: here\"\n<example>\nContext: a: b\ntools: [Read, Grep]\nteam: core\nmodel: opus",
            "description: a: b\nTools:\n  - Read\n  - Grep\n# a comment\nmodel: opus",
            "description: a: b\nallowed-tools: Read Grep\nmodel: 'opus'",
            "description: a: b\n  tools: Grep,Read,\nmodel: opus",
            "description: a\ntools:\n\t- Read\n\t- Grep\nmodel:opus",
        ];
        for head in heads {
            let definition = definition(head).unwrap();
            assert_eq!(
                (definition.tools.unwrap(), definition.model.unwrap()),
                (vec!["Grep".to_owned(), "Read".into()], "opus".into()),
                "{head}"
            );
        }
        assert_eq!(definition("description: a\ntools: Read\ntools: Bash").unwrap_err().field, "tools");
    }

    #[test]
    fn a_denial_holds_however_it_is_decorated_and_one_that_names_nothing_warns() {
        let filter = |denial| {
            definition(&format!("description: d\ndisallowedTools: {denial}"))
                .map(|read| read.filter(&["Bash".into(), "Read".into()]))
        };
        for denial in
            ["never use `Bash`", "Bash/Write", "Write|Bash", "'**Bash**'", "Bash*", "shell (Bash)", "Bash(read x)"]
        {
            assert_eq!(filter(denial).ok().unwrap().0.deny, ["Bash"], "{denial}");
        }
        assert!(filter("Bsh").ok().unwrap().1[0].contains("deny nothing: Bsh") && filter("Write(a, Bash").is_err());
    }

    #[test]
    fn aliases_do_not_multiply_a_file() {
        let head = format!("description: d\nhooks: [&a {}{}]", "x".repeat(100_000), ", *a".repeat(90));
        assert!(
            format!("{:?}", super::super::front_matter::Matter::read(&format!("---\n{head}\n---")).unwrap().fields)
                .len()
                < 2 * head.len()
        );
    }

    #[test]
    fn the_fingerprint_sees_content_and_not_form() {
        let print = |head| definition(head).unwrap().fingerprint();
        assert_eq!(
            print("description: d\ntools: Read, Bash"),
            print("tools: [Bash, Read]\nautoReleaseMs: 5\ndescription: \"d\"")
        );
        assert_ne!(print("description: d\ntools: Read, Bash"), print("description: d\ntools: Read"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {  rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_description_makes_a_later_tools_line_vanish(
            parts in prop::collection::vec(prop::sample::select(vec!["x", " ", "\n", ": ", "\"", "'", "|", ">", "[", "{", "&a ", "*a", "#", "- ", "user:", "\t", "é", "!"]), 0..12),
        ) {
            if let Ok(definition) = definition(&format!("description: {}\ntools: Read", parts.concat())) {
                prop_assert_eq!(definition.tools, Some(vec!["Read".to_owned()]));
            }
        }

        #[test]
        fn fuzz_any_front_matter_reads_the_same_however_it_was_saved(
            parts in prop::collection::vec(prop_oneof![
                4 => prop::sample::select(vec![
                    "\n", "\n  ", "\ntools: ", "\ndisallowedTools: ", "\nmaxTurns: ", "\nhooks: ", "\nacp: ", "\n---\n", "Bash", "Read", "mcp__", "(", ")", "[", "]",
                    "{", "}", ",", ": ", "- ", "*", "&a ", "*a", "<<", "!!", "|", ">", "'", "\"", "#", "? ", "\t", " ", "-1", "1e999",
                ]).prop_map(String::from),
                1 => "[^\r]{0,3}",
            ], 0..30),
        ) {
            let text = format!("---\nname: a\ndescription: d{}\n---\nBody.\n", parts.concat());
            let read = |text: &str| {
                let known = ["Bash".into(), "Read".into()];
                parse(text, false).unwrap().1.map(|read| (read.fingerprint(), read.filter(&known))).map_err(|fault| fault.field)
            };
            prop_assert_eq!(read(&text), read(&format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"))));
        }
    }
}
