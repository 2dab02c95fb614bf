//! Front matter as people write it: YAML where it is that, and else line by line.

use serde_json::{Map, Value};

/// The known keys. Others are passed over, but these end a description that runs on over several lines.
const KEYS: [&str; 22] = [
    "acp",
    "name",
    "description",
    "tools",
    "disallowedTools",
    "model",
    "effort",
    "maxTurns",
    "permissionMode",
    "background",
    "isolation",
    "ephemeral",
    "ephemeralTtlMs",
    "autoReleaseMs",
    "prompt",
    "skills",
    "mcpServers",
    "hooks",
    "memory",
    "initialPrompt",
    "color",
    "omitClaudeMd",
];
const PROSE: [&str; 3] = ["description", "prompt", "initialPrompt"];
/// Guessing between two of these could widen a restriction.
const RESTRICTIONS: [&str; 3] = ["tools", "disallowedTools", "permissionMode"];

#[derive(Default)]
pub struct Matter {
    /// By the keys' usual spellings.
    pub fields: Map<String, Value>,
    pub body: String,
    pub repeated: Option<&'static str>,
    pub unclosed: bool,
}

/// Letter case, spaces, hyphens and underscores make no difference, so `disallowed-tools` still restricts.
fn known(key: &str) -> Option<&'static str> {
    let bare = key.trim().trim_matches(['"', '\'']).replace(['-', '_', ' '], "");
    let bare = if bare.eq_ignore_ascii_case("allowedtools") { "tools" } else { &bare };
    KEYS.into_iter().find(|known| known.eq_ignore_ascii_case(bare))
}

impl Matter {
    pub fn of(fields: Map<String, Value>) -> Matter {
        let mut matter = Matter::default();
        let mut singular = Vec::new();
        for (key, value) in fields {
            match known(&key) {
                Some(key) => matter.set(key, value),
                None => {
                    singular.extend(known(&format!("{key}s")).filter(|key| RESTRICTIONS.contains(key)).zip(Some(value)))
                }
            }
        }
        // Passing `tool: Read` over would grant everything.
        for (key, value) in singular {
            if !matter.fields.contains_key(key) {
                matter.set(key, value);
            }
        }
        matter
    }

    fn set(&mut self, key: &'static str, value: Value) {
        if self.fields.contains_key(key) {
            self.repeated = self.repeated.or(RESTRICTIONS.contains(&key).then_some(key));
        } else if !value.is_null() {
            self.fields.insert(key.into(), value);
        } else if key == "tools" {
            // Taken as absent, a list whose every entry was commented out would grant everything.
            self.fields.insert(key.into(), Value::Array(Vec::new()));
        }
    }

    /// `None` for a file with no front matter.
    pub fn read(text: &str) -> Option<Matter> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut lines = text.trim_start().split_inclusive('\n');
        lines.next().filter(|first| first.trim_end() == "---")?;
        let mut unclosed = true;
        let head: String = lines
            .by_ref()
            .take_while(|line| {
                unclosed = line.trim_end() != "---";
                unclosed
            })
            .collect();
        let matter = yaml(&head).map_or_else(|| loose(&head), Matter::of);
        Some(Matter { body: lines.collect::<String>().trim().into(), unclosed, ..matter })
    }
}

/// Aliases may not make it much larger than its text.
fn yaml(text: &str) -> Option<Map<String, Value>> {
    let options =
        serde_saphyr::options! { budget: serde_saphyr::budget! { max_total_scalar_bytes: 2 * text.len() + 4096 } };
    serde_saphyr::from_str_with_options(text, options).ok()
}

fn loose(head: &str) -> Matter {
    // Each is a key, or `None` for an unknown one, with the text after its colon.
    let mut fields: Vec<(Option<&str>, String)> = Vec::new();
    for line in head.lines() {
        let in_prose = fields.last().and_then(|(key, _)| *key).is_some_and(|key| PROSE.contains(&key));
        let keyed = line
            .split_once(':')
            .filter(|(key, _)| !key.starts_with([' ', '\t', '-', '#']) && !key.trim().contains([' ', '(']));
        // YAML would have taken an indented line as a mistake; a restriction there must not vanish into prose.
        let restriction = line.split_once(':').filter(|(key, _)| {
            known(key).is_some_and(|key| RESTRICTIONS.contains(&key)) && !key.trim_start().starts_with('-')
        });
        match keyed.or(restriction).map(|(key, rest)| (known(key), rest)) {
            Some((key, rest)) if key.is_some() || !in_prose => fields.push((key, rest.into())),
            _ if line.starts_with('#') && !in_prose => {}
            _ => fields.last_mut().into_iter().for_each(|(_, text)| text.extend(["\n", line])),
        }
    }
    let mut matter = Matter::default();
    for (key, text) in fields {
        let Some(key) = key.and_then(known) else { continue };
        if matter.fields.contains_key(key) {
            matter.set(key, Value::Null);
            continue;
        }
        let parsed = yaml(&format!("key: {text}\n")).filter(|parsed| parsed.len() == 1);
        let value = parsed
            .and_then(|mut parsed| parsed.remove("key"))
            .filter(|value| value.is_string() || !PROSE.contains(&key));
        matter.set(key, value.unwrap_or_else(|| text.trim().into()));
    }
    matter
}
