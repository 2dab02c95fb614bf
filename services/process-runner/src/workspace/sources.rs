//! Finds the files that people keep for agents: definitions, instructions and workflow scripts.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use sidework_proto::{Result, fail, runner::SourceFile};

use super::text_of;

const LONGEST_DEFINITION: u64 = 1 << 20;
const LONGEST_SCRIPT: u64 = 16 << 20;
/// All the files of one kind travel in one message.
const LONGEST_SET: usize = 24 << 20;

/// From `folder` up to its repository's root. Outside a repository, only `folder`.
fn lineage(folder: &Path) -> Vec<&Path> {
    let depth = folder.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
    folder.ancestors().take(depth + 1).collect()
}

fn read(path: &Path, limit: u64) -> SourceFile {
    let text = fs::metadata(path).and_then(|file| match file.len() {
        _ if !file.is_file() => Err(io::Error::other("it is not a regular file")),
        size if size > limit => Err(io::Error::other(format!("it is larger than the limit of {} MiB", limit >> 20))),
        // This honours a byte order mark, UTF-16's included.
        _ => fs::read(path).map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    });
    let error = text.as_ref().err().map(ToString::to_string).unwrap_or_default();
    SourceFile { path: text_of(path), text: text.unwrap_or_default(), error, ..Default::default() }
}

/// The files under `root` with one of `extensions`, in sorted order.
fn walk(root: &Path, depth: usize, extensions: &'static [&str]) -> impl Iterator<Item = PathBuf> + use<> {
    let mut walk = ignore::WalkBuilder::new(root);
    walk.standard_filters(false).hidden(true).follow_links(true).max_depth(Some(depth)).sort_by_file_name(Ord::cmp);
    let wanted =
        |path: &PathBuf| path.extension().is_some_and(|has| extensions.iter().any(|one| has.eq_ignore_ascii_case(one)));
    walk.build().flatten().map(ignore::DirEntry::into_path).filter(move |path| wanted(path) && !path.is_dir())
}

fn within_limit(files: impl Iterator<Item = SourceFile>) -> Vec<SourceFile> {
    let mut total = 0;
    let bound = |mut file: SourceFile| {
        total += file.text.len();
        if total > LONGEST_SET {
            (file.text, file.error) = (String::new(), "the files before it already fill the limit of 24 MiB".into());
        }
        file
    };
    files.map(bound).collect()
}

pub fn definitions(folder: &Path, home: Option<&Path>, plugins: &[PathBuf]) -> Vec<SourceFile> {
    let user = home.map(|home| home.join(".claude/agents"));
    let project = lineage(folder)
        .into_iter()
        .map(|folder| folder.join(".claude/agents"))
        .filter(|root| Some(root) != user.as_ref());
    let roots = project
        .map(|root| (root, "project", String::new()))
        .chain(user.clone().map(|root| (root, "user", String::new())))
        .chain(plugins.iter().map(|plugin| (plugin.join("agents"), "plugin", plugin_name(plugin))));
    let missing = plugins.iter().filter(|plugin| !plugin.is_dir()).map(|plugin| SourceFile {
        path: text_of(plugin),
        error: "runner.plugins names a folder that the runner does not have".into(),
        ..Default::default()
    });
    within_limit(missing.chain(roots.flat_map(|(root, source, plugin)| {
        walk(&root, 16, &["md", "json"]).map(move |path| SourceFile {
            source: source.into(),
            root: text_of(&root),
            plugin: plugin.clone(),
            ..read(&path, LONGEST_DEFINITION)
        })
    })))
}

/// The name in its manifest, or else its folder's.
fn plugin_name(plugin: &Path) -> String {
    let manifest = serde_json::from_str::<serde_json::Value>(
        &read(&plugin.join(".claude-plugin/plugin.json"), LONGEST_DEFINITION).text,
    );
    let declared = manifest.ok().and_then(|manifest| Some(manifest["name"].as_str()?.to_owned()));
    declared.unwrap_or_else(|| text_of(plugin.file_name().unwrap_or_default().as_ref()))
}

pub fn instructions(folder: &Path) -> Vec<SourceFile> {
    let first =
        |folder: &Path| ["AGENTS.md", "CLAUDE.md"].map(|name| folder.join(name)).into_iter().find(|path| path.exists());
    lineage(folder).into_iter().rev().filter_map(first).map(|path| read(&path, LONGEST_DEFINITION)).collect()
}

fn workflow_folders(folder: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    let mut folders: Vec<_> = lineage(folder).into_iter().map(|folder| folder.join(".claude/workflows")).collect();
    folders.extend(std::env::var_os("DSH_HOME").map(|home| Path::new(&home).join("workflows")));
    folders.extend(home.map(|home| home.join(".claude/workflows")).filter(|user| !folders.contains(user)));
    folders
}

pub fn workflows(folder: &Path, home: Option<&Path>) -> Vec<SourceFile> {
    let paths = workflow_folders(folder, home).into_iter().flat_map(|root| walk(&root, 1, &["js"]));
    within_limit(paths.map(|path| read(&path, LONGEST_SCRIPT)))
}

pub fn script(folder: &Path, home: Option<&Path>, script_path: &str, name: &str) -> Result<SourceFile> {
    let path = if script_path.is_empty() {
        if name.contains(['/', '\\']) || name.contains("..") {
            fail!(InvalidArgument, "the workflow name {name:?} holds a path; give a plain name, or use script_path");
        }
        let folders = workflow_folders(folder, home);
        let mut saved = folders.iter().flat_map(|root| walk(root, 1, &["js"]));
        let Some(path) = saved.find(|path| path.file_stem().is_some_and(|stem| stem == name)) else {
            let tried: Vec<_> = folders.iter().map(|folder| text_of(folder)).collect();
            fail!(WorkflowNotFound, "there is no {name}.js in {}", tried.join(", "));
        };
        path
    } else {
        folder.join(script_path)
    };
    match read(&path, LONGEST_SCRIPT) {
        script if script.error.is_empty() => Ok(script),
        script => fail!(WorkflowNotFound, "cannot read {}: {}", script.path, script.error),
    }
}
