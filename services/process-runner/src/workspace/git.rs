//! A folder's git identity, and agents' worktrees.

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::bail;
use sidework_proto::{
    Reason, Result,
    runner::{Workspace, Worktree},
};

use super::text_of;
use crate::user::WorkUser;

const PROBE: Duration = Duration::from_secs(2);
const CHECKOUT: Duration = Duration::from_secs(300);

/// Hooks and filters are the workspace's code, so they get no more than a command would.
async fn git(
    user: &WorkUser,
    folder: impl AsRef<Path>,
    arguments: &[&str],
    patience: Duration,
) -> anyhow::Result<String> {
    let mut command = user.command("git");
    command.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env("GIT_TERMINAL_PROMPT", "0");
    command.args(arguments).current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(patience, command.output()).await??;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
}

pub async fn identify(user: &WorkUser, folder: &Path, probe: bool) -> Workspace {
    let unknown = || "unknown".to_owned();
    let mut workspace =
        Workspace { cwd: text_of(folder), git_dir: unknown(), git_common_dir: unknown(), branch: unknown() };
    if probe
        && user.on_files(|| folder.ancestors().any(|folder| folder.join(".git").exists()))
        && let Ok(paths) = git(user, folder, &["rev-parse", "--git-dir", "--git-common-dir"], PROBE).await
        && let Some((own, common)) = paths.split_once('\n')
        && let (Ok(own), Ok(common)) =
            user.on_files(|| (folder.join(own).canonicalize(), folder.join(common).canonicalize()))
    {
        let head = user.on_files(|| std::fs::read_to_string(own.join("HEAD"))).unwrap_or_default();
        workspace.branch = head.trim().strip_prefix("ref: refs/heads/").unwrap_or("HEAD").into();
        (workspace.git_dir, workspace.git_common_dir) = (text_of(&own), text_of(&common));
    }
    workspace
}

fn branch_of(name: &str) -> String {
    format!("sidework/{name}")
}

pub async fn add_worktree(user: &WorkUser, origin: &Path, name: &str, root: &Path) -> Result<Worktree> {
    let add = async {
        let found = git(user, origin, &["rev-parse", "HEAD", "--show-prefix"], PROBE).await?;
        let (base_commit, prefix) = found.split_once('\n').unwrap_or((&found, ""));
        let branch = branch_of(name);
        if !user.on_files(|| root.exists()) {
            git(user, origin, &["worktree", "add", "--quiet", "-b", &branch, &text_of(root), base_commit], CHECKOUT)
                .await?;
        }
        // git does not check out a folder that holds nothing tracked.
        user.on_files(|| std::fs::create_dir_all(root.join(prefix)))?;
        let cwd = text_of(&user.on_files(|| root.join(prefix).canonicalize())?);
        let (origin, root) = (text_of(origin), text_of(root));
        anyhow::Ok(Worktree { origin, name: name.into(), root, cwd, branch, base_commit: base_commit.into() })
    };
    add.await.map_err(|error| {
        let origin = origin.display();
        Reason::WorktreeFailed.error(format_args!(
            "cannot make a worktree of {origin}, which needs a git repository with a commit: {error}"
        ))
    })
}

pub async fn discard_worktree(user: &WorkUser, worktree: &Worktree, root: &Path) -> bool {
    // A checkout that was cut off leaves it locked, and that takes the second `--force`.
    let _ = git(user, &worktree.origin, &["worktree", "remove", "--force", "--force", &text_of(root)], CHECKOUT).await;
    let _ = git(user, &worktree.origin, &["branch", "-D", &branch_of(&worktree.name)], PROBE).await;
    !user.on_files(|| root.exists())
}

/// Any doubt keeps the worktree.
pub async fn prune_worktree(user: &WorkUser, worktree: &Worktree) -> bool {
    if !user.on_files(|| Path::new(&worktree.root).exists()) {
        return true;
    }
    let prune = async {
        let changes =
            git(user, &worktree.root, &["status", "--porcelain", "--untracked-files=all", "--ignored"], CHECKOUT)
                .await?;
        let heads = git(user, &worktree.root, &["rev-parse", "HEAD", &worktree.branch], PROBE).await?;
        if !changes.is_empty() || heads.lines().any(|commit| commit != worktree.base_commit) {
            return Ok(false);
        }
        git(user, &worktree.origin, &["worktree", "remove", &worktree.root], CHECKOUT).await?;
        let _ = git(user, &worktree.origin, &["branch", "-D", &worktree.branch], PROBE).await;
        anyhow::Ok(true)
    };
    prune.await.unwrap_or(false)
}
