//! `WorkspaceService`: the files that agents work on and are defined by.

mod files;
mod git;
mod search;
mod sources;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use sidework_proto::{
    Result, fail,
    runner::{workspace_service_server::WorkspaceService, *},
};
use sidework_serving::{Reply, Setup, blocking, reply};
use sidework_settings::Source;
use tonic::Request;

use crate::user::WorkUser;

pub struct Workspaces {
    own_folder: PathBuf,
    state: PathBuf,
    settings: Source,
    user: WorkUser,
    worktree_folder: PathBuf,
    /// Edits read a file and write it back, so two must not overlap.
    editing: parking_lot::Mutex<()>,
    /// git does not lock its list of worktrees.
    worktrees: tokio::sync::Mutex<()>,
}

impl Workspaces {
    pub fn new(own_folder: PathBuf, setup: &Setup, user: WorkUser) -> Workspaces {
        let (state, settings) = (setup.state.path().into(), setup.source.clone());
        let worktree_folder = match (setup.settings.runner.worktrees.as_str(), user.id) {
            ("", None) => setup.state.join("worktrees"),
            // That user cannot enter the state folder.
            ("", Some(_)) => own_folder.join(".sidework/worktrees"),
            (given, _) => own_folder.join(given),
        };
        let (editing, worktrees) = Default::default();
        Workspaces { own_folder, state, settings, user, worktree_folder, editing, worktrees }
    }

    /// Does file work as the workspace's user, who is given that user's home.
    async fn on_files<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Self, Option<&Path>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        blocking(move || self.user.on_files(|| work(&self, self.user.home.as_deref()))).await
    }

    fn locate(&self, folder: &str) -> Result<PathBuf> {
        match self.user.on_files(|| self.own_folder.join(folder).canonicalize().map(|path| (path.is_dir(), path))) {
            Ok((true, path)) => Ok(path),
            Ok(_) => fail!(WorkspaceMissing, "the workspace {folder:?} is not a folder"),
            Err(error) => fail!(WorkspaceMissing, "the workspace {folder:?} cannot be used on the runner: {error}"),
        }
    }
}

fn text_of(path: &Path) -> String {
    path.to_string_lossy().into()
}

#[tonic::async_trait]
impl WorkspaceService for Workspaces {
    async fn survey(self: Arc<Self>, request: Request<SurveyRequest>) -> Reply<SurveyResponse> {
        let request = request.into_inner();
        let folder = self.locate(&request.folder)?;
        let workspace = Some(git::identify(&self.user, &folder, request.git).await);
        let plugins = if request.definitions { self.settings.load()?.runner.plugins } else { Vec::new() };
        let read = move |_: &Self, home: Option<&Path>| {
            let mut survey = SurveyResponse { workspace, ..Default::default() };
            if request.definitions {
                survey.definitions = sources::definitions(&folder, home, &plugins);
            }
            if request.instructions {
                survey.instructions = sources::instructions(&folder);
            }
            if request.workflows {
                survey.workflows = sources::workflows(&folder, home);
            }
            Ok(survey)
        };
        reply(self.on_files(read).await)
    }

    async fn find_script(self: Arc<Self>, request: Request<FindScriptRequest>) -> Reply<FindScriptResponse> {
        let request = request.into_inner();
        let folder = self.locate(&request.folder)?;
        let script =
            self.on_files(move |_, home| sources::script(&folder, home, &request.script_path, &request.name)).await;
        reply(script.map(|script| FindScriptResponse { script: Some(script) }))
    }

    async fn use_files(self: Arc<Self>, request: Request<UseFilesRequest>) -> Reply<UseFilesResponse> {
        let request = request.into_inner();
        let scope = files::Scope { root: self.locate(&request.workspace)?, state: self.state.clone() };
        let work = move |workspaces: &Self, _: Option<&Path>| {
            let _turn = matches!(request.tool.as_str(), "Write" | "Edit").then(|| workspaces.editing.lock());
            Ok(match scope.call(&request.tool, &request.arguments_json) {
                Ok(text) => UseFilesResponse { text, is_error: false },
                Err(error) => UseFilesResponse {
                    text: sidework_output::prefix(&format!("{error:#}"), 8 << 10).into(),
                    is_error: true,
                },
            })
        };
        reply(self.on_files(work).await)
    }

    async fn add_worktree(self: Arc<Self>, request: Request<AddWorktreeRequest>) -> Reply<AddWorktreeResponse> {
        let request = request.into_inner();
        sidework_proto::id::check("name", &request.name)?;
        let _turn = self.worktrees.lock().await;
        let root = self.worktree_folder.join(&request.name);
        let worktree = git::add_worktree(&self.user, &self.locate(&request.folder)?, &request.name, &root).await;
        reply(worktree.map(|worktree| AddWorktreeResponse { worktree: Some(worktree) }))
    }

    async fn prune_worktree(self: Arc<Self>, request: Request<PruneWorktreeRequest>) -> Reply<PruneWorktreeResponse> {
        let PruneWorktreeRequest { worktree, unused } = request.into_inner();
        let worktree = worktree.unwrap_or_default();
        sidework_proto::id::check("name", &worktree.name)?;
        let _turn = self.worktrees.lock().await;
        let removed = match unused {
            true => git::discard_worktree(&self.user, &worktree, &self.worktree_folder.join(&worktree.name)).await,
            false => git::prune_worktree(&self.user, &worktree).await,
        };
        reply(Ok(PruneWorktreeResponse { removed }))
    }
}
