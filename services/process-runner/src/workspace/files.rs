//! The Read, Write and Edit tools, and the rule that keeps every file tool inside its workspace.

use std::{
    fmt::Write as _,
    fs::{self, File},
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use sidework_output::{VIEW_BYTES, prefix};

pub const LONGEST_LINE: usize = 2000;
const LARGEST_EDITED: u64 = 64 << 20;

pub struct Scope {
    /// A real path.
    pub root: PathBuf,
    /// It holds the token, and may well lie inside a workspace such as the home folder.
    pub state: PathBuf,
}

#[derive(Deserialize)]
struct ReadFile {
    file_path: String,
    offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
struct WriteFile {
    file_path: String,
    content: String,
}

#[derive(Deserialize)]
struct EditFile {
    file_path: String,
    old_string: String,
    new_string: String,
    #[serde(default)]
    replace_all: bool,
}

impl Scope {
    pub fn call(&self, tool: &str, arguments: &str) -> Result<String> {
        match tool {
            "Read" => self.read(serde_json::from_str(arguments)?),
            "Write" => self.write(serde_json::from_str(arguments)?),
            "Edit" => self.edit(serde_json::from_str(arguments)?),
            "Glob" => self.glob(serde_json::from_str(arguments)?),
            "Grep" => self.grep(serde_json::from_str(arguments)?),
            _ => bail!("this runner has no tool {tool}"),
        }
    }

    /// The real path that `path` leads to, through any links, if that is inside the workspace. It need not exist.
    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        let joined = self.root.join(path);
        let existing = joined.ancestors().find(|part| part.symlink_metadata().is_ok()).unwrap_or(&self.root);
        let missing = joined.strip_prefix(existing)?;
        ensure!(missing.components().all(|part| matches!(part, Component::Normal(_))), "{path} does not exist");
        let mut real = existing.canonicalize().with_context(|| format!("{path} is a link that leads nowhere"))?;
        real.extend(missing);
        ensure!(real.starts_with(&self.root), "{path} is outside the workspace {}", self.root.display());
        ensure!(!self.is_private(&real), "{path} is in sidework's state folder; read a task's output with TaskOutput");
        Ok(real)
    }

    pub fn is_private(&self, real: &Path) -> bool {
        real.starts_with(&self.state) && !real.starts_with(self.state.join("worktrees"))
    }

    /// Opening a FIFO or a device could block for ever.
    fn open(&self, path: &str) -> Result<(PathBuf, File)> {
        let real = self.resolve(path)?;
        let metadata = fs::metadata(&real).with_context(|| format!("cannot open {path}"))?;
        ensure!(metadata.is_file(), "{path} is not a regular file; list a folder with Glob");
        let file = File::open(&real).with_context(|| format!("cannot open {path}"))?;
        Ok((real, file))
    }

    fn read(&self, call: ReadFile) -> Result<String> {
        let mut file = BufReader::new(self.open(&call.file_path)?.1);
        ensure!(!file.fill_buf()?.contains(&0), "{} is not UTF-8 text", call.file_path);
        let first = call.offset.unwrap_or(1).max(1);
        let mut number = 1;
        while number < first && file.skip_until(b'\n')? > 0 {
            number += 1;
        }
        let (mut text, mut line) = (String::new(), Vec::new());
        while file.by_ref().take(4 * LONGEST_LINE as u64).read_until(b'\n', &mut line)? > 0 {
            if number - first == call.limit.unwrap_or(2000) || text.len() > 2 * VIEW_BYTES {
                return Ok(text + &format!("[more follows; go on with offset {number}]"));
            }
            if !line.ends_with(b"\n") {
                file.skip_until(b'\n')?;
            }
            let decoded = String::from_utf8_lossy(&line);
            let whole = decoded.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
            let cut = if whole.len() > LONGEST_LINE { " [line cut]" } else { "" };
            writeln!(text, "{number:>6}\t{}{cut}", prefix(whole, LONGEST_LINE))?;
            line.clear();
            number += 1;
        }
        Ok(if text.is_empty() { format!("[the file has {} lines]", number - 1) } else { text })
    }

    fn write(&self, call: WriteFile) -> Result<String> {
        let path = self.resolve(&call.file_path)?;
        replace(&path, call.content.as_bytes()).with_context(|| format!("cannot write {}", call.file_path))?;
        Ok(format!("Wrote {} bytes to {}.", call.content.len(), call.file_path))
    }

    fn edit(&self, call: EditFile) -> Result<String> {
        let name = &call.file_path;
        ensure!(!call.old_string.is_empty(), "old_string is empty; create a file with Write");
        ensure!(call.old_string != call.new_string, "old_string and new_string are the same");
        let (path, file) = self.open(name)?;
        ensure!(file.metadata()?.len() <= LARGEST_EDITED, "{name} is larger than the limit of 64 MiB");
        let text = std::io::read_to_string(file).with_context(|| format!("cannot read {name} as UTF-8 text"))?;
        // Read shows no carriage returns, so a model writes none; the file keeps its own line ends.
        let crlf = |part: &str| part.replace("\r\n", "\n").replace('\n', "\r\n");
        let (old, new) = match text.contains("\r\n") && text.contains(&crlf(&call.old_string)) {
            true => (crlf(&call.old_string), crlf(&call.new_string)),
            false => (call.old_string, call.new_string),
        };
        let count = text.matches(&old).count();
        ensure!(count > 0, "old_string is not in {name}; read the file and copy the text exactly");
        ensure!(
            count == 1 || call.replace_all,
            "old_string is in {name} {count} times; include more of the text around it, or set replace_all"
        );
        ensure!((count * new.len()) as u64 <= LARGEST_EDITED, "the result would be larger than the limit of 64 MiB");
        replace(&path, text.replace(&old, &new).as_bytes()).with_context(|| format!("cannot write {name}"))?;
        Ok(format!("Replaced {count} {} in {name}.", if count == 1 { "occurrence" } else { "occurrences" }))
    }
}

/// Writes beside the file and renames, so that a crash or a full disk leaves the old content.
fn replace(path: &Path, content: &[u8]) -> Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    let folder = path.parent().context("it is the root folder")?;
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
    match fs::metadata(path) {
        Ok(old) => {
            ensure!(old.is_file(), "it is not a regular file");
            // A rename would get past a file that is read-only.
            File::options().write(true).open(path)?;
            let _ = fchown(draft.as_file(), Some(old.uid()), Some(old.gid()));
            draft.as_file().set_permissions(old.permissions())?;
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => bail!(error),
    }
    draft.write_all(content)?;
    draft.persist(path)?;
    Ok(())
}
