//! One stored task, and how it reads through the API.

use std::collections::BTreeMap;

use sidework_proto::{
    Error,
    runner::{Launch, Worktree},
    subagent::ToolFilter,
    time::{self, Millis},
    v1::{BackgroundReason, Output, QuestionState, StopRequest, Task, TaskStatus},
};

use super::sessions::SessionKey;
use crate::{
    kinds::{self, Executor},
    lifecycle::{Life, Mode, Phase, Status, Why},
};

#[derive(Clone, Debug)]
pub struct TaskRow {
    pub session: SessionKey,
    pub seq: i64,
    /// The id of a command's runner.
    pub runner: String,
    pub life: Life,
    /// What does not follow from `life`.
    pub task: Task,
    pub facts: Facts,
    /// Not stored: the view that came with the exit, which saves its caller a trip to the runner.
    pub view: Option<Output>,
    /// Not stored: when the work really ended, which may be long before that is heard.
    pub ended_at: Option<Millis>,
}

/// What is stored about a task and never shown. Only add fields, with new tags.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Facts {
    /// Of the request that started it.
    #[prost(bytes = "vec", tag = "1")]
    pub digest: Vec<u8>,
    /// Erased once the command is known to have been spawned.
    #[prost(message, optional, tag = "2")]
    pub launch: Option<Launch>,
    #[prost(string, tag = "3")]
    pub boot_id: String,
    #[prost(message, required, tag = "4")]
    pub claim: Claim,
    /// What its worker may do in its name.
    #[prost(message, optional, tag = "5")]
    pub rights: Option<Rights>,
    #[prost(message, required, tag = "6")]
    pub output: StoredOutput,
    /// For a notification that may be needed later.
    #[prost(message, optional, tag = "7")]
    pub tail: Option<Output>,
    #[prost(bool, tag = "8")]
    pub has_children: bool,
    /// To be pruned before the turn ends.
    #[prost(message, optional, tag = "9")]
    pub worktree: Option<Worktree>,
    /// When to try pruning it again.
    #[prost(int64, tag = "10")]
    pub retry_at: Millis,
    /// Agents started anywhere under this turn.
    #[prost(int64, tag = "11")]
    pub descendants: i64,
    /// The turn has been told once that it has commands running.
    #[prost(bool, tag = "12")]
    pub reminded: bool,
    /// `DetachTask` refuses it.
    #[prost(bool, tag = "13")]
    pub stays_in_front: bool,
    /// Its caller was told of it before the runner had accepted it, so a refusal can no longer take it back.
    #[prost(bool, tag = "14")]
    pub acknowledged: bool,
    /// Grows with each write.
    #[prost(int64, tag = "15")]
    pub version: i64,
    /// The replicas that have a call open to deliver its ending.
    #[prost(string, repeated, tag = "16")]
    pub attendants: Vec<String>,
    /// Its foreground ending has been delivered, whatever becomes of other calls that wait for it.
    #[prost(bool, tag = "17")]
    pub handed_over: bool,
    #[prost(string, tag = "18")]
    pub parent_span: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Claim {
    #[prost(int64, tag = "1")]
    pub epoch: i64,
    /// Empty while nobody holds it.
    #[prost(string, tag = "2")]
    pub worker: String,
    #[prost(string, tag = "3")]
    pub worker_boot: String,
    #[prost(int64, tag = "4")]
    pub lease: Millis,
    #[prost(int64, tag = "5")]
    pub lapses_at: Millis,
    /// The worker has finished its own part and waits for `news` to grow.
    #[prost(bool, tag = "6")]
    pub idle: bool,
    #[prost(int64, tag = "7")]
    pub news: i64,
}

/// The output of a task that has no runner, whose bytes are in the `outputs` table.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredOutput {
    #[prost(uint64, tag = "1")]
    pub head: u64,
    #[prost(uint64, tag = "2")]
    pub tail_start: u64,
    #[prost(uint64, tag = "3")]
    pub total: u64,
}

/// What an agent or a workflow may do, and where. A child's are never wider than its parent's.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Rights {
    /// Its own and its ancestors'. A call must pass them all.
    #[prost(message, repeated, tag = "1")]
    pub filters: Vec<ToolFilter>,
    /// The strictest `PermissionMode` that any of their definitions asks for.
    #[prost(int32, tag = "2")]
    pub mode: i32,
    /// Refuse whatever would need approval.
    #[prost(bool, tag = "3")]
    pub never_ask: bool,
    #[prost(int32, tag = "4")]
    pub depth: i32,
    #[prost(string, tag = "5")]
    pub workspace: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub base_env: BTreeMap<String, String>,
    /// The agent whose model its children inherit.
    #[prost(string, tag = "7")]
    pub agent_id: String,
}

/// Which listings a task is in.
#[derive(Clone, Copy, PartialEq)]
pub enum Shelf {
    Active = 0,
    EndedInBackground = 1,
    EndedInForeground = 2,
    Unreadable = 3,
}

impl TaskRow {
    pub fn id(&self) -> &str {
        &self.task.task_id
    }

    pub fn executor(&self) -> Executor {
        kinds::executor(&self.task.kind)
    }

    /// The name under which its worker owns what it starts.
    pub fn actor(&self) -> &str {
        self.task.agent().map_or(self.id(), |turn| &turn.agent_id)
    }

    pub fn is_claimed(&self) -> bool {
        self.life.phase == Phase::Running && !self.facts.claim.worker.is_empty()
    }

    pub fn shelf(&self) -> Shelf {
        match (self.life.is_active(), self.life.is_background()) {
            (true, _) => Shelf::Active,
            (false, true) => Shelf::EndedInBackground,
            (false, false) => Shelf::EndedInForeground,
        }
    }

    pub fn stop_request(&self) -> StopRequest {
        match &self.life.stop {
            None => StopRequest::Unspecified,
            Some(stop) if stop.force_at.is_some() => StopRequest::Asked,
            Some(_) => StopRequest::Forced,
        }
    }

    pub fn expires_at(&self, retention: Millis) -> Option<Millis> {
        match self.life.phase {
            Phase::Ended { at, leftovers: false, .. } if !self.life.caller_is_away() => Some(at + retention),
            Phase::Running | Phase::Draining(_) | Phase::Ended { .. } => None,
        }
    }

    pub fn wake_at(&self, retention: Millis) -> Option<Millis> {
        let lapse = self.is_claimed().then_some(self.facts.claim.lapses_at);
        let prune = (matches!(self.life.phase, Phase::Draining(_)) && self.facts.worktree.is_some())
            .then_some(self.facts.retry_at);
        [self.life.wake_at(), lapse, prune, self.expires_at(retention)].into_iter().flatten().min()
    }

    pub fn status(&self) -> TaskStatus {
        match self.life.ending().map(|ending| ending.status) {
            None => TaskStatus::Running,
            Some(Status::Completed) => TaskStatus::Completed,
            Some(Status::Failed) => TaskStatus::Failed,
            Some(Status::TimedOut) => TaskStatus::TimedOut,
            Some(Status::Killed) => TaskStatus::Killed,
            Some(Status::Lost) => TaskStatus::Lost,
        }
    }

    pub fn to_task(&self) -> Task {
        let (life, status, mut task) = (&self.life, self.status(), self.task.clone());
        task.set_status(status);
        task.background = life.is_background();
        task.set_background_reason(match life.mode {
            Mode::Foreground { .. } => BackgroundReason::Unspecified,
            Mode::Background(Why::Requested) => BackgroundReason::Requested,
            Mode::Background(Why::AutoDetached) => BackgroundReason::AutoDetached,
            Mode::Background(Why::Detached) => BackgroundReason::Detached,
            Mode::Background(Why::CallerLost) => BackgroundReason::CallerLost,
        });
        task.stopping = life.stop.is_some();
        task.deadline = life.deadline.map(time::timestamp);
        if let Phase::Ended { at, .. } = life.phase {
            task.ended_at = Some(time::timestamp(at));
        }
        if let Some(cause) = life.ending().map(|ending| &ending.cause).or(life.stop.as_ref().map(|stop| &stop.cause)) {
            (task.stop_reason, task.stopped_by) = (cause.reason.clone(), cause.by.name().into());
        }
        match (task.question_mut(), status) {
            (Some(question), TaskStatus::TimedOut) => question.set_state(QuestionState::Expired),
            (Some(question), TaskStatus::Killed) => question.set_state(QuestionState::Stopped),
            _ => {}
        }
        task
    }
}

pub fn not_found(task_id: &str) -> Error {
    sidework_proto::Reason::TaskNotFound
        .error(format_args!("there is no task {task_id}; list the tasks to find its id"))
}
