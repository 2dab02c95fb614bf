//! From the tool names in a definition to the filter that the coordinator enforces. In doubt it grants less.

use sidework_proto::subagent::{ToolFilter, ToolGrant};

use super::Definition;

/// Names that other hosts use, folded as by `fold`.
const SYNONYMS: [(&str, &[&str]); 6] = [
    ("multiedit", &["Edit"]),
    ("task", &["Agent"]),
    ("subagentfork", &["Agent"]),
    ("bashoutput", &["TaskOutput", "TaskList"]),
    ("killbash", &["TaskStop"]),
    ("killshell", &["TaskStop"]),
];
/// Denying the first would mean little if the second were left.
const BACK_DOORS: [(&str, &str); 2] = [("Bash", "TaskInput"), ("Agent", "workflow")];

const NEGATIONS: [&str; 8] = ["except", "but", "not", "no", "never", "without", "excluding", "minus"];

fn fold(name: &str) -> String {
    name.replace(['_', '-'], "").to_lowercase()
}

/// Cuts a list into entries, and sorts them. Words are separate entries only where all of them look like tools'
/// names: any other run of words is prose, whose meaning could be the opposite of granting what it names.
pub fn split(text: &str) -> Vec<String> {
    // `Bash (git status)` must stay one entry, or it would grant all of Bash.
    let text = text.split('(').map(str::trim_end).collect::<Vec<_>>().join("(");
    let mut entries = std::collections::BTreeSet::new();
    for line in
        cut(&text, |character| character == '\n').into_iter().map(|line| cut(line, |character| character == '#')[0])
    {
        let bare = |word| str::trim_matches(word, ['[', ']', '"', '\'', '`']);
        let words = |item| {
            cut(item, char::is_whitespace)
                .into_iter()
                .map(bare)
                .filter(|word| !matches!(*word, "" | "-"))
                .collect::<Vec<_>>()
        };
        let items: Vec<_> = cut(line, |character| matches!(character, ',' | ';')).into_iter().map(words).collect();
        let is_name = |word: &&str| word.starts_with(char::is_uppercase) || word.contains("__");
        let negates = |word: &&str| NEGATIONS.contains(&word.to_lowercase().trim_end_matches(':'));
        if items.iter().flatten().any(negates) {
            entries.insert(line.trim().to_owned());
            continue;
        }
        for words in items {
            if words.iter().all(is_name) {
                entries.extend(words.into_iter().map(String::from))
            } else {
                entries.extend([words.join(" ")])
            }
        }
    }
    entries.into_iter().collect()
}

/// Splits outside brackets only.
fn cut(text: &str, at: impl Fn(char) -> bool) -> Vec<&str> {
    let mut depth = 0u32;
    let separates = |character: char| {
        depth = if character == '(' { depth + 1 } else { depth.saturating_sub((character == ')').into()) };
        depth == 0 && at(character)
    };
    text.split(separates).collect()
}

pub fn only_read(entries: &[String]) -> bool {
    !entries.is_empty() && entries.iter().all(|entry| ["read", "glob", "grep"].contains(&fold(entry).as_str()))
}

/// `mcp__server` is all of that server's tools.
fn mcp_pattern(name: &str) -> Option<String> {
    let rest = name.strip_prefix("mcp__")?;
    let plain = sidework_proto::plain_tool_name;
    Some(match name.strip_suffix('*') {
        Some(start) => plain(start) + "*",
        None if rest.contains("__") => plain(name),
        None => plain(name) + "__*",
    })
}

fn meanings<'a>(name: &str, known: &'a [String]) -> Vec<&'a String> {
    if let Some(pattern) = mcp_pattern(name) {
        let scope = ToolFilter { deny: vec![pattern], ..ToolFilter::default() };
        return known.iter().filter(|tool| scope.denies(tool)).collect();
    }
    let name = fold(name);
    let synonyms = SYNONYMS.iter().find(|(synonym, _)| *synonym == name).map_or(&[][..], |(_, tools)| tools);
    known.iter().filter(|tool| name == "*" || fold(tool) == name || synonyms.contains(&tool.as_str())).collect()
}

/// The parts of `tool` that a specifier grants, or `None` if that cannot be enforced.
fn parts(tool: &str, specifier: &str) -> Option<Vec<String>> {
    let parts: Vec<String> = match (tool, specifier.strip_suffix(')')?.trim()) {
        ("Bash" | "Agent", "*") => return Some(vec![String::new()]),
        ("Bash", pattern) if !pattern.trim_end_matches('*').contains('*') => vec![pattern.into()],
        ("Agent", types) => types.split(',').map(|name| name.trim().into()).collect(),
        _ => return None,
    };
    parts.iter().all(|part| !part.is_empty()).then_some(parts)
}

impl Definition {
    /// The filter over the `known` tools, and a warning for each entry that was dropped.
    pub fn filter(&self, known: &[String]) -> (ToolFilter, Vec<String>) {
        let entries = self.tools.as_deref().filter(|entries| !entries.iter().any(|entry| entry == "*"));
        let mut filter = ToolFilter { restricted: entries.is_some(), ..ToolFilter::default() };
        let (mut dropped, mut idle) = (Vec::new(), Vec::new());
        for entry in entries.unwrap_or_default() {
            let (name, specifier) =
                entry.split_once('(').map_or((entry.as_str(), None), |(name, rest)| (name, Some(rest)));
            let before = filter.allow.len();
            for tool in meanings(name, known) {
                let parts = specifier.map_or(Some(vec![String::new()]), |specifier| parts(tool, specifier));
                filter.allow.extend(parts.into_iter().flatten().map(|only| ToolGrant { tool: tool.clone(), only }));
            }
            dropped.extend((filter.allow.len() == before).then_some(entry.as_str()));
        }
        for entry in &self.disallowed_tools {
            // A server that is down now may be back later, so its denial is kept as written.
            filter.deny.extend(mcp_pattern(entry).or((entry == "*").then(|| entry.clone())));
            // Here prose is read the other way: every tool that it mentions is denied.
            let words = entry.split(|character: char| !character.is_alphanumeric() && !"_-".contains(character));
            // What is in the brackets of `Bash(read x)` is a command, and names no tool.
            let named = entry.split_once('(').map(|(name, _)| meanings(name, known)).filter(|tools| {
                !tools.is_empty() && entry.ends_with(')') && cut(entry, char::is_whitespace).len() == 1
            });
            let tools =
                named.unwrap_or_else(|| words.chain([entry.as_str()]).flat_map(|word| meanings(word, known)).collect());
            idle.extend((tools.is_empty() && mcp_pattern(entry).is_none()).then_some(entry.as_str()));
            for tool in tools {
                let doors =
                    BACK_DOORS.iter().filter(|(front, _)| front == tool).flat_map(|(_, back)| meanings(back, known));
                filter.deny.extend([tool].into_iter().chain(doors).cloned());
            }
        }
        let warning = (!dropped.is_empty()).then(|| {
            format!(
                "These tools are unknown here or cannot be enforced, so it does not get them: {}.",
                dropped.join(", ")
            )
        });
        let idle = (!idle.is_empty()).then(|| {
            format!("These entries of disallowedTools name no tool here, so they deny nothing: {}.", idle.join(", "))
        });
        (filter, warning.into_iter().chain(idle).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_mcp_tool_can_be_named_as_its_server_spells_it() {
        let known = ["mcp__m__repo_delete".to_owned(), "mcp__m__read".to_owned()];
        for written in ["mcp__m__repo.delete", "mcp__m__repo.*", "mcp__m__repo_delete"] {
            assert_eq!(meanings(written, &known), [&known[0]], "{written}");
        }
    }
}
