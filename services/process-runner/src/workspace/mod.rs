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
use sidework_serving::{Reply, Setup, reply};
use sidework_settings::Source;
use tonic::Request;

use crate::service::blocking;

pub struct Workspaces {
    own_folder: PathBuf,
    state: PathBuf,
    settings: Source,
    /// Edits read a file and write it back, so two must not overlap.
    editing: parking_lot::Mutex<()>,
    /// git does not lock its list of worktrees.
    worktrees: tokio::sync::Mutex<()>,
}

impl Workspaces {
    pub fn new(own_folder: PathBuf, setup: &Setup) -> Workspaces {
        let (state, settings) = (setup.state.path().into(), setup.source.clone());
        Workspaces { own_folder, state, settings, editing: Default::default(), worktrees: Default::default() }
    }

    fn locate(&self, folder: &str) -> Result<PathBuf> {
        match self.own_folder.join(folder).canonicalize() {
            Ok(path) if path.is_dir() => Ok(path),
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
        let workspace = Some(git::identify(&folder, request.git).await);
        let read = move || {
            let mut survey = SurveyResponse { workspace, ..Default::default() };
            if request.definitions {
                survey.definitions = sources::definitions(&folder, &self.settings.load()?.runner.plugins);
            }
            if request.instructions {
                survey.instructions = sources::instructions(&folder);
            }
            if request.workflows {
                survey.workflows = sources::workflows(&folder);
            }
            Ok(survey)
        };
        reply(blocking(read).await)
    }

    async fn find_script(self: Arc<Self>, request: Request<FindScriptRequest>) -> Reply<FindScriptResponse> {
        let request = request.into_inner();
        let folder = self.locate(&request.folder)?;
        let script = blocking(move || sources::script(&folder, &request.script_path, &request.name)).await;
        reply(script.map(|script| FindScriptResponse { script: Some(script) }))
    }

    async fn use_files(self: Arc<Self>, request: Request<UseFilesRequest>) -> Reply<UseFilesResponse> {
        let request = request.into_inner();
        let scope = files::Scope { root: self.locate(&request.workspace)?, state: self.state.clone() };
        let work = move || {
            let _turn = matches!(request.tool.as_str(), "Write" | "Edit").then(|| self.editing.lock());
            Ok(match scope.call(&request.tool, &request.arguments_json) {
                Ok(text) => UseFilesResponse { text, is_error: false },
                Err(error) => UseFilesResponse { text: format!("{error:#}"), is_error: true },
            })
        };
        reply(blocking(work).await)
    }

    async fn add_worktree(self: Arc<Self>, request: Request<AddWorktreeRequest>) -> Reply<AddWorktreeResponse> {
        let request = request.into_inner();
        sidework_proto::id::check("name", &request.name)?;
        let _turn = self.worktrees.lock().await;
        let root = self.state.join("worktrees").join(&request.name);
        let worktree = git::add_worktree(&self.locate(&request.folder)?, &request.name, &root).await;
        reply(worktree.map(|worktree| AddWorktreeResponse { worktree: Some(worktree) }))
    }

    async fn prune_worktree(self: Arc<Self>, request: Request<PruneWorktreeRequest>) -> Reply<PruneWorktreeResponse> {
        let _turn = self.worktrees.lock().await;
        let removed = git::prune_worktree(&request.into_inner().worktree.unwrap_or_default()).await;
        reply(Ok(PruneWorktreeResponse { removed }))
    }
}
