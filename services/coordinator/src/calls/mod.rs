//! What each call does: check the request, make a transaction, and wait where the call promises to.

pub mod admin;
pub mod agents;
pub mod attendance;
pub mod control;
pub mod diagnose;
pub mod notifications;
pub mod output;
pub mod questions;
pub mod sessions;
pub mod shutdown;
pub mod site;
pub mod start;
pub mod started;
pub mod wait;
pub mod watch;
pub mod workers;
pub mod workflows;

use std::time::Duration;

use prost::Message;
use sidework_proto::{Reason, Result, v1::Task};

use crate::{Coordinator, kinds::Executor, ledger::task_row::TaskRow};

/// No unary call takes longer.
pub const LONGEST_CALL: Duration = Duration::from_secs(600);
/// What lists in one reply may add up to. Clients refuse a message over 4 MiB by default.
pub const REPLY_BYTES: usize = 3 << 20;

impl Coordinator {
    pub fn present(&self, row: &TaskRow) -> Task {
        let unreachable =
            row.executor() == Executor::Runner && row.life.is_active() && self.runners.link(&row.runner).is_none();
        Task { unreachable, ..row.to_task() }
    }
}

/// As many of `items` as fit in `bytes`, and always the first.
pub fn fitting<M: Message>(items: impl IntoIterator<Item = M>, bytes: usize) -> Vec<M> {
    let mut used = 0;
    let fits = |item: &M| {
        let first = used == 0;
        used += item.encoded_len() + 8;
        first || used <= bytes
    };
    items.into_iter().take_while(fits).collect()
}

/// All of `tasks`, but those that do not fit in `bytes` with only their id, kind and status.
pub fn abridged(tasks: impl IntoIterator<Item = Task>, bytes: usize) -> Vec<Task> {
    let mut used = 0;
    let abridge = |task: Task| {
        used += task.encoded_len() + 8;
        if used <= bytes {
            task
        } else {
            Task { task_id: task.task_id, kind: task.kind, status: task.status, ..Task::default() }
        }
    };
    tasks.into_iter().map(abridge).collect()
}

/// Cuts a listing that was asked for one item more than `limit`, and gives the token for the next page.
pub fn end_page<T>(items: &mut Vec<T>, limit: i64, token_after: impl FnOnce(&T) -> String) -> String {
    let more = items.len() as i64 > limit;
    items.truncate(limit as usize);
    items.last().filter(|_| more).map(token_after).unwrap_or_default()
}

/// For work that must finish even if its caller hangs up halfway.
pub async fn see_through<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(|error| Reason::Internal.error(error))?
}
