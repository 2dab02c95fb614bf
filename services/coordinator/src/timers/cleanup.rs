//! Removing what other services keep for a task: a finished turn's worktree, an ended task's log, pin or script, and
//! what was prepared for a start that failed.

use std::sync::Arc;

use sidework_proto::{
    Result,
    runner::{DeleteRequest, PruneWorktreeRequest, Worktree},
    subagent::ForgetRequest,
};

use super::RETRY;
use crate::{
    Coordinator,
    caller::Caller,
    kinds::{self, Executor},
    ledger::{Ledger, preparations::Abandoned, task_row, task_row::TaskRow},
    peers::{LONG_WORK, PATIENCE, ask_runner, ask_subagents},
};

pub async fn clean_up(coordinator: Arc<Coordinator>, row: TaskRow) {
    let done = if row.life.is_running() {
        prune_worktree(&coordinator, &row).await
    } else {
        delete(&coordinator, &row, None).await
    };
    if let Err(error) = done {
        tracing::warn!(task_id = row.id(), %error, "will try again to clean up");
    }
}

async fn prune_worktree(coordinator: &Arc<Coordinator>, turn: &TaskRow) -> Result<()> {
    let (task_id, worktree) = (turn.id().to_owned(), turn.facts.worktree.clone().unwrap_or_default());
    let (session, root) = (turn.session.clone(), worktree.root.clone());
    let read = coordinator.transact(move |ledger| {
        let runner = ledger.session_or_default(&session)?.session.runner_id;
        Ok((ledger.active_in(&session)?, ledger.runner_is_gone(&runner)?, runner))
    });
    let (active, gone, runner) = read.await?;
    // Work that was passed on, or that outlived an interrupt, may still be running there.
    let folder = |row: &TaskRow| {
        row.task.process().map(|process| process.cwd.clone()).or(row
            .facts
            .rights
            .as_ref()
            .map(|rights| rights.workspace.clone()))
    };
    let in_use =
        active.iter().filter(|row| row.id() != task_id).filter_map(folder).any(|folder| folder.starts_with(&root));
    let request = PruneWorktreeRequest { worktree: Some(worktree), unused: false };
    let removed =
        !in_use && !gone && ask_runner!(coordinator, &runner, workspace.prune_worktree(request), LONG_WORK)?.removed;
    coordinator.transact(move |ledger| ledger.worktree_settled(&task_id, removed)).await
}

/// Removes what was prepared under `id`, unless its task was stored. A timer repeats this until it succeeds.
pub async fn discard(coordinator: Arc<Coordinator>, id: String) -> Result<()> {
    let abandoned = coordinator.transact(move |ledger| ledger.abandon_preparation(id, RETRY)).await?;
    let Some(Abandoned { id, runner, origin }) = abandoned else { return Ok(()) };
    ask_subagents!(coordinator, forget(ForgetRequest { id: id.clone() }))?;
    if !runner.is_empty() && !is_gone(&coordinator, &runner).await? {
        let worktree = Some(Worktree { origin, name: id.clone(), ..Worktree::default() });
        let request = PruneWorktreeRequest { worktree, unused: true };
        ask_runner!(coordinator, &runner, workspace.prune_worktree(request), PATIENCE)?;
    }
    coordinator.transact(move |ledger| ledger.forget_preparation(&id)).await
}

async fn is_gone(coordinator: &Arc<Coordinator>, runner: &str) -> Result<bool> {
    let runner = runner.to_owned();
    coordinator.transact(move |ledger| ledger.runner_is_gone(&runner)).await
}

/// Removes an ended task: first what other services keep for it, so that nothing is left without a record.
pub async fn delete(coordinator: &Arc<Coordinator>, row: &TaskRow, caller: Option<&Caller>) -> Result<()> {
    let one_shot = row.task.agent().is_some_and(|turn| turn.one_shot);
    if row.executor() == Executor::Runner {
        if !is_gone(coordinator, &row.runner).await? {
            ask_runner!(
                coordinator,
                &row.runner,
                commands.delete(DeleteRequest { task_id: row.id().into() }),
                PATIENCE
            )?;
        }
    } else if one_shot || row.task.kind == kinds::WORKFLOW {
        ask_subagents!(coordinator, forget(ForgetRequest { id: row.actor().into() }))?;
    }
    let row = row.clone();
    let remove = move |ledger: &mut Ledger| {
        ledger.find_session(&row.session)?;
        if ledger.who.is_some() {
            ledger.audit(&row.session, "delete", row.id(), "")?;
        }
        if let Some(agent) = ledger.find_agent(row.actor())?.filter(|_| one_shot) {
            ledger.delete_agent(&agent)?;
        }
        ledger.acknowledge_through(&row.session, row.id(), i64::MAX)?;
        ledger.delete_task(&row, task_row::not_found(row.id()))
    };
    match caller {
        Some(caller) => caller.transact(move |ledger, _| remove(ledger)).await,
        None => coordinator.transact(remove).await,
    }
}
