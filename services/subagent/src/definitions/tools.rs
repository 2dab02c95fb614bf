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

fn fold(name: &str) -> String {
    name.replace(['_', '-'], "").to_lowercase()
}

/// Cuts at commas and spaces outside brackets, and sorts.
pub fn split(text: &str) -> Vec<String> {
    let mut depth = 0u32;
    let separates = |character: char| {
        depth = if character == '(' { depth + 1 } else { depth.saturating_sub((character == ')').into()) };
        depth == 0 && (character == ',' || character.is_whitespace())
    };
    // `Bash (git status)` must stay one entry, or it would grant all of Bash.
    let glued = text.split('(').map(str::trim_end).collect::<Vec<_>>().join("(");
    let entries = glued
        .split(separates)
        .map(|entry| entry.trim_matches(['[', ']', '"', '\'']))
        .filter(|entry| !entry.is_empty() && *entry != "-");
    let entries: std::collections::BTreeSet<_> = entries.map(String::from).collect();
    entries.into_iter().collect()
}

pub fn only_read(entries: &[String]) -> bool {
    !entries.is_empty() && entries.iter().all(|entry| ["read", "glob", "grep"].contains(&fold(entry).as_str()))
}

fn meanings<'a>(name: &str, known: &'a [String]) -> Vec<&'a String> {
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
        let mut dropped = Vec::new();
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
            for tool in meanings(entry.split('(').next().unwrap_or_default(), known) {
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
        (filter, warning.into_iter().collect())
    }
}
