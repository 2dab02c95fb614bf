//! Fires what is due. Every timer is a wake time in the store, so none is lost in a restart.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use sidework_proto::{
    Result,
    runner::{DeleteRequest, PruneWorktreeRequest},
    subagent::ForgetRequest,
    time::Millis,
};

use crate::{
    Coordinator,
    caller::Caller,
    kinds::{self, Executor},
    ledger::{Ledger, task_row, task_row::TaskRow},
    lifecycle::Phase,
    peers::{LONG_WORK, PATIENCE, ask_runner, ask_subagents},
};

/// Before trying again what failed, or what another service has not confirmed.
const RETRY: Millis = 10_000;

pub async fn run(coordinator: Arc<Coordinator>) {
    // A command that ended while the server was down must not be timed out for that.
    let _ = tokio::time::timeout(Duration::from_secs(3), coordinator.runners.caught_up.notified()).await;
    loop {
        coordinator.hub.alarm.ring().await;
        match fire(&coordinator).await {
            Ok(next) => next.into_iter().for_each(|at| coordinator.hub.alarm.set(at)),
            Err(error) => {
                tracing::error!(%error, "cannot fire timers");
                coordinator.hub.alarm.set(sidework_proto::time::now() + 1000);
            }
        }
    }
}

/// Returns the next wake time.
async fn fire(coordinator: &Arc<Coordinator>) -> Result<Option<Millis>> {
    type Handler = fn(&mut Ledger, String) -> Result<Option<TaskRow>>;
    let handlers: [(&str, Handler); 3] = [
        ("tasks", tick_task),
        ("agents", |ledger, id| ledger.release_if_due(&id).map(|()| None)),
        ("sessions", |ledger, id| ledger.tick_session(id).map(|()| None)),
    ];
    for (table, handler) in handlers {
        let due = coordinator.transact(move |ledger| ledger.due(table)).await?;
        // One transaction each, so that one bad row fails alone. They still share a commit.
        let fired = due.iter().cloned().map(|id| coordinator.transact(move |ledger| handler(ledger, id)));
        for (id, outcome) in due.iter().cloned().zip(join_all(fired).await) {
            match outcome {
                Ok(None) => {}
                Ok(Some(row)) => drop(tokio::spawn(do_chore(coordinator.clone(), row))),
                Err(error) => {
                    tracing::error!(id, %error, "a timer failed");
                    coordinator.transact(move |ledger| ledger.snooze(table, &id, RETRY)).await?;
                }
            }
        }
    }
    for id in coordinator.transact(|ledger| ledger.due("runners")).await? {
        tick_runner(coordinator, id).await?;
    }
    coordinator.transact(|ledger| ledger.expire_replies().and_then(|()| ledger.next_wake())).await
}

pub async fn tick_runner(coordinator: &Arc<Coordinator>, id: String) -> Result<()> {
    let doomed = coordinator.transact(move |ledger| ledger.tick_runner(&id, RETRY)).await?;
    join_all(doomed.into_iter().map(|row| coordinator.transact(move |ledger| ledger.give_up(row.id()))))
        .await
        .into_iter()
        .collect()
}

/// Returns the row if something must now be done for it in another service.
fn tick_task(ledger: &mut Ledger, task_id: String) -> Result<Option<TaskRow>> {
    let Some(mut row) = ledger.find_task(&task_id)? else { return Ok(None) };
    let expired = row.expires_at(ledger.settings.tasks.retention.millis()).is_some_and(|at| at <= ledger.now);
    let draining = matches!(row.life.phase, Phase::Draining(_)) && row.facts.worktree.is_some();
    let chore = draining && ledger.children(&row)?.is_empty();
    if expired {
        return ledger.snooze("tasks", &task_id, RETRY).map(|()| Some(row));
    }
    if draining {
        row.facts.retry_at = ledger.now + RETRY;
    }
    ledger.tick(row).map(|row| chore.then_some(row))
}

async fn do_chore(coordinator: Arc<Coordinator>, row: TaskRow) {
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
        Ok((ledger.active_for(&session, "")?, ledger.runner_is_gone(&runner)?, runner))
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
    let request = PruneWorktreeRequest { worktree: Some(worktree) };
    let removed =
        !in_use && !gone && ask_runner!(coordinator, &runner, workspace.prune_worktree(request), LONG_WORK)?.removed;
    coordinator.transact(move |ledger| ledger.worktree_settled(&task_id, removed)).await
}

/// Removes an ended task: first what other services keep for it, so that nothing is left without a record.
pub async fn delete(coordinator: &Arc<Coordinator>, row: &TaskRow, caller: Option<&Caller>) -> Result<()> {
    let one_shot = row.task.agent().is_some_and(|turn| turn.one_shot);
    if row.executor() == Executor::Runner {
        let runner = row.runner.clone();
        if !coordinator.transact(move |ledger| ledger.runner_is_gone(&runner)).await? {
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
