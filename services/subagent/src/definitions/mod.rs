//! Agent definitions: which file a name stands for, and what is wrong with the others.

mod fields;
mod front_matter;
mod tools;

use std::collections::HashMap;

pub use fields::Definition;
use fields::Fault;
use sidework_output::prefix;
use sidework_proto::{
    Reason, Result, fail,
    runner::SourceFile,
    v1::{self, ListDefinitionsResponse, Problem},
};

use sidework_serving::blocking;

pub const FORK: &str = "fork";
const GENERAL: &str = "general-purpose";
const BUNDLED: [&str; 3] =
    [include_str!("bundled/general-purpose.md"), include_str!("bundled/explore.md"), include_str!("bundled/plan.md")];

struct Found {
    name: String,
    /// Without its text.
    file: SourceFile,
    definition: Result<Definition, Fault>,
}

/// Every named file, in order of precedence.
pub struct Library {
    found: Vec<Found>,
    problems: Vec<Problem>,
}

pub fn inline(text: &str) -> Result<Definition> {
    match fields::parse(text, false) {
        Some((_, Ok(definition))) if definition.name != FORK => Ok(definition),
        Some((_, Err(fault))) => fail!(BadDefinition, "the inline definition is faulty: {fault}"),
        _ => fail!(
            BadDefinition,
            "the inline definition needs front matter between `---` lines, with a description and a name other than fork"
        ),
    }
}

fn problem(file: &SourceFile, field: &str, message: impl ToString, warning: bool) -> Problem {
    Problem { path: file.path.clone(), field: field.into(), message: message.to_string(), warning }
}

impl Library {
    pub async fn read(files: Vec<SourceFile>) -> Result<Library> {
        if files.is_empty() { Ok(Library::parse(files)) } else { blocking(move || Ok(Library::parse(files))).await }
    }

    fn parse(files: Vec<SourceFile>) -> Library {
        let bundled =
            BUNDLED.map(|text| SourceFile { text: text.into(), source: "bundled".into(), ..Default::default() });
        let mut library = Library { found: Vec::new(), problems: Vec::new() };
        let mut first_in_tree = HashMap::new();
        for mut file in files.into_iter().chain(bundled) {
            let path = std::path::Path::new(&file.path);
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
            let text = std::mem::take(&mut file.text);
            let parsed = match file.error.as_str() {
                "" => fields::parse(&text, is_json),
                error => Some((None, Err(Fault { field: "", message: format!("it cannot be read: {error}") }))),
            };
            let Some((name, mut definition)) = parsed else {
                if fields::lacks_only_a_name(&text) {
                    library.problems.push(problem(
                        &file,
                        "name",
                        "there is no name, so this file is passed over",
                        true,
                    ));
                }
                continue;
            };
            // A file too broken to give its name must still not fall back to one that it would shadow.
            let name = [&file.plugin, &name.unwrap_or(stem)]
                .into_iter()
                .filter(|part| !part.is_empty())
                .cloned()
                .collect::<Vec<_>>()
                .join(":");
            match &mut definition {
                Ok(definition) => definition.name = name.clone(),
                Err(fault) => library.problems.push(problem(&file, fault.field, &fault.message, false)),
            }
            if [FORK, GENERAL].contains(&name.as_str()) && !file.path.is_empty() {
                library.problems.push(problem(
                    &file,
                    "name",
                    format_args!("{name} is a reserved type, so this file is passed over"),
                    true,
                ));
            } else if let Some(first) = first_in_tree.get(&(file.root.clone(), name.clone())) {
                library.problems.push(problem(
                    &file,
                    "name",
                    format_args!("{first} already defines {name}, so this file is passed over"),
                    true,
                ));
            } else {
                first_in_tree.insert((file.root.clone(), name.clone()), file.path.clone());
                library.found.push(Found { name, file, definition });
            }
        }
        library
    }

    /// The definition of a type, and its file if it has one.
    pub fn choose(mut self, subagent_type: &str) -> Result<(Definition, Option<String>)> {
        let wanted = subagent_type.trim();
        let name = if wanted.is_empty() || wanted == FORK { GENERAL } else { wanted };
        let exact = self.found.iter().position(|found| found.name == name);
        let Some(at) = exact.or_else(|| self.found.iter().position(|found| found.name.eq_ignore_ascii_case(name)))
        else {
            let known: Vec<_> = self
                .visible()
                .filter(|found| found.definition.is_ok())
                .map(|found| found.name.as_str())
                .chain([FORK])
                .collect();
            fail!(UnknownAgentType, "there is no type {:?}; the types are: {}", prefix(name, 100), known.join(", "))
        };
        let Found { file, definition, .. } = self.found.swap_remove(at);
        let mut definition =
            definition.map_err(|fault| Reason::BadDefinition.error(format_args!("{}: {fault}", file.path)))?;
        if wanted == FORK {
            definition.name = FORK.into();
        }
        Ok((definition, Some(file.path).filter(|path| !path.is_empty())))
    }

    /// Moving the file, or shadowing it, changes nothing.
    pub fn still_has(&self, name: &str, fingerprint: &str) -> bool {
        self.found.iter().any(|found| {
            found.name == name
                && found.definition.as_ref().is_ok_and(|definition| definition.fingerprint() == fingerprint)
        })
    }

    fn visible(&self) -> impl Iterator<Item = &Found> {
        let mut seen = std::collections::HashSet::new();
        self.found.iter().filter(move |found| seen.insert(&found.name))
    }

    pub fn listing(&self, tools: &[String]) -> ListDefinitionsResponse {
        let mut listing = ListDefinitionsResponse { definitions: Vec::new(), problems: self.problems.clone() };
        for Found { file, definition, .. } in self.visible() {
            let Ok(definition) = definition else { continue };
            let (filter, warnings) = definition.filter(tools);
            listing.problems.extend(warnings.iter().map(|warning| problem(file, "tools", warning, true)));
            let granted = |tool: &String| match filter.restricted {
                _ if filter.denies(tool) => Vec::new(),
                false => vec![tool.clone()],
                true => {
                    let grants = filter.allow.iter().filter(|grant| grant.tool == *tool);
                    grants
                        .map(
                            |grant| {
                                if grant.only.is_empty() { tool.clone() } else { format!("{tool}({})", grant.only) }
                            },
                        )
                        .collect()
                }
            };
            listing.definitions.push(v1::Definition {
                name: definition.name.clone(),
                description: prefix(&definition.description, 4096).into(),
                source: file.source.clone(),
                path: file.path.clone(),
                model: definition.model.clone().unwrap_or("inherit".into()),
                tools: tools.iter().flat_map(granted).collect(),
                background: definition.background,
                one_shot: definition.is_ephemeral(),
                host_fields_json: if definition.for_host.is_empty() {
                    String::new()
                } else {
                    serde_json::Value::from(definition.for_host.clone()).to_string()
                },
            });
        }
        listing.definitions.sort_by(|one, other| one.name.cmp(&other.name));
        listing
    }
}
