//! Looking at tasks and acting on them: get, list, watch, stop, detach, input, signal and delete.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::Stream;
use sidework_proto::{
    Reason, Result, fail,
    keeper::{Input, Size},
    runner::{ControlRequest, InspectRequest, control_request::Action},
    time,
    v1::*,
};

use super::{
    LONGEST_CALL, REPLY_BYTES, fitting,
    watch::{Watch, stop_patience},
};
use crate::{
    Coordinator,
    caller::Caller,
    checks,
    kinds::Executor,
    ledger::{
        replies::Key,
        task_row::{Shelf, TaskRow},
        tasks::Listing,
    },
    lifecycle::{Cause, Event},
    peers::{GLANCE, PATIENCE, ask_runner},
    timers,
};

/// The task, with what its live processes are using now.
async fn inspect(coordinator: &Arc<Coordinator>, row: &TaskRow) -> Task {
    let mut task = coordinator.present(row);
    if row.executor() != Executor::Runner || !row.life.is_active() || task.unreachable {
        return task;
    }
    match (
        ask_runner!(coordinator, &row.runner, commands.inspect(InspectRequest { task_id: row.id().into() }), GLANCE),
        task.process_mut(),
    ) {
        (Ok(live), Some(process)) => {
            (process.pid, process.live_pids, process.memory_bytes) =
                (live.pid, live.live_pids, live.memory_bytes as i64);
            process.cpu_time = Some(time::to_wire(Duration::from_micros(live.cpu_micros)));
            if !row.life.is_running() {
                process.leftover_processes = live.live_count;
            }
        }
        (failure, _) => task.unreachable = failure.is_err_and(|error| error.is_transient()),
    }
    task
}

pub async fn get_task(caller: &Caller, request: GetTaskRequest) -> Result<GetTaskResponse> {
    let row = caller.task(request.task_id).await?;
    Ok(GetTaskResponse { task: Some(inspect(&caller.coordinator, &row).await) })
}

pub async fn list_tasks(caller: &Caller, request: ListTasksRequest) -> Result<ListTasksResponse> {
    checks::label("kind", &request.kind).and(checks::label("exclude_kind", &request.exclude_kind))?;
    let limit = checks::page_size(request.limit, 20)?;
    let mut listing = Listing {
        all_sessions: request.all_sessions,
        kind: request.kind,
        exclude_kind: request.exclude_kind,
        before: checks::page_start(&request.page_token)?,
        limit: limit + 1,
        ..Listing::active(&caller.session, caller.owner())
    };
    if request.active_only == Some(false) {
        listing.shelves.push(Shelf::EndedInBackground);
        listing.shelves.extend(request.include_foreground.then_some(Shelf::EndedInForeground));
    }
    let rows = caller.coordinator.transact(move |ledger| ledger.list(&listing)).await?;
    let tasks = fitting(rows.iter().take(limit as usize).map(|row| caller.coordinator.present(row)), REPLY_BYTES);
    let next_page_token = if rows.len() > tasks.len() { rows[tasks.len() - 1].seq.to_string() } else { String::new() };
    Ok(ListTasksResponse { tasks, next_page_token })
}

pub fn watch_tasks(caller: Caller, request: WatchTasksRequest) -> impl Stream<Item = Result<WatchTasksResponse>> {
    async_stream::try_stream! {
        checks::label("kind", &request.kind)?;
        let WatchTasksRequest { all_sessions, kind, .. } = request;
        let listing = Listing { all_sessions, kind: kind.clone(), ..Listing::active(&caller.session, caller.owner()) };
        let mut changes = caller.coordinator.hub.changes.subscribe();
        let mut gaps = caller.coordinator.hub.gaps.subscribe();
        let active = caller.coordinator.transact(move |ledger| ledger.list(&listing)).await?;
        let listed: HashMap<_, _> = active.iter().map(|row| (row.id().to_owned(), row.facts.version)).collect();
        for row in active.into_iter().rev() {
            yield WatchTasksResponse { task: Some(caller.coordinator.present(&row)) };
        }
        loop {
            let change = tokio::select! { change = changes.recv() => change.ok(), _ = gaps.changed() => None };
            let row = change.ok_or_else(|| Reason::WatchLagged.error("this stream has missed some changes; call again"))?;
            if listed.get(row.id()).is_some_and(|version| *version >= row.facts.version) {
                continue;
            }
            if caller.sees(&row) && (all_sessions || row.session == caller.session) && (kind.is_empty() || row.task.kind == kind) {
                yield WatchTasksResponse { task: Some(caller.coordinator.present(&row)) };
            }
        }
    }
}

/// Applies `event` to a task that passes `check`, and watches it from there.
async fn apply(
    caller: &Caller,
    task_id: String,
    check: fn(&TaskRow) -> Result<()>,
    event: impl FnOnce(&TaskRow, &Caller) -> Event + Send + 'static,
) -> Result<Watch> {
    let updates = caller.coordinator.hub.tasks.subscribe(&task_id);
    let applied = caller.transact(move |ledger, caller| {
        let row = caller.task_in(ledger, &task_id)?;
        check(&row)?;
        let event = event(&row, caller);
        ledger.apply(row, event)
    });
    Ok(Watch::new(caller, updates, applied.await?))
}

pub async fn stop_task(caller: &Caller, request: StopTaskRequest) -> Result<StopTaskResponse> {
    checks::text("reason", &request.reason, checks::LINE)?;
    let grace = checks::span("grace", request.grace)?.unwrap_or(caller.coordinator.settings.tasks.kill_grace.millis());
    let stop = move |row: &TaskRow, caller: &Caller| {
        // Only the owner can waive its notification.
        let quiet = request.suppress_notification && caller.owns(row);
        Event::Stop { cause: Cause { by: caller.actor(), reason: request.reason.trim().into(), quiet }, grace }
    };
    let mut watch = apply(caller, request.task_id, |_| Ok(()), stop).await?;
    watch.within(stop_patience(grace), |row| !row.life.is_active()).await?;
    Ok(StopTaskResponse { task: Some(inspect(&caller.coordinator, &watch.row).await) })
}

pub async fn detach_task(caller: &Caller, request: DetachTaskRequest) -> Result<DetachTaskResponse> {
    let check = |row: &TaskRow| {
        if row.facts.stays_in_front && row.life.is_running() {
            fail!(
                WrongState,
                "{} is a one-shot agent or an approval, which only runs in the foreground; wait for it, or stop it",
                row.id()
            );
        }
        Ok(())
    };
    let watch = apply(caller, request.task_id, check, |_, _| Event::Detach).await?;
    Ok(DetachTaskResponse { task: Some(caller.coordinator.present(&watch.row)) })
}

pub async fn delete_task(caller: &Caller, request: DeleteTaskRequest) -> Result<DeleteTaskResponse> {
    let row = caller.task(request.task_id).await?;
    if row.life.is_active() {
        fail!(WrongState, "{} is still active; stop it first", row.id());
    }
    timers::delete(&caller.coordinator, &row, Some(caller)).await?;
    Ok(DeleteTaskResponse { task: Some(row.to_task()) })
}

/// A task that must be a command, once it has been spawned.
pub async fn command(caller: &Caller, task_id: &str) -> Result<Arc<TaskRow>> {
    let mut watch = Watch::open(caller, task_id).await?;
    if watch.row.executor() != Executor::Runner {
        fail!(WrongState, "{task_id} is not a command");
    }
    watch.within(PATIENCE, |row| row.facts.launch.is_none()).await?;
    Ok(watch.row)
}

/// Never repeated, since it may have reached the command.
async fn control(caller: &Caller, row: &TaskRow, action: Action) -> Result<Option<Task>> {
    let runner = caller.coordinator.runners.reach(&row.runner).await?;
    if let Action::Signal(signal) = action {
        let (session, task_id) = (row.session.clone(), row.id().to_owned());
        caller.transact(move |ledger, _| ledger.audit(&session, "signal", &task_id, &signal.to_string())).await?;
    }
    let request = ControlRequest { task_id: row.id().into(), action: Some(action) };
    match tokio::time::timeout(LONGEST_CALL - PATIENCE, runner.commands.clone().control(request)).await {
        Ok(done) => done.map(|_| Some(row.to_task())).map_err(Into::into),
        Err(_) => fail!(TimedOut, "the command has stopped reading; part of this may have reached it"),
    }
}

pub async fn write_input(caller: &Caller, request: WriteInputRequest) -> Result<WriteInputResponse> {
    checks::size("data", request.data.len(), checks::PROMPT)?;
    let row = command(caller, &request.task_id).await?;
    if !row.task.process().is_some_and(|process| process.accepts_input) {
        fail!(InputClosed, "{} has no input; start a command with open_stdin or terminal to write to it", row.id());
    }
    let key = Key::new(caller, &request.request_id, &request)?;
    // Only the keeper knows how far a try that was cut off had got.
    let id = key.as_ref().map(|key| key.number(&caller.session));
    let write = control(caller, &row, Action::Input(Input { data: request.data.into(), close: request.close, id }));
    let Some(key) = key else { return Ok(WriteInputResponse { task: write.await? }) };
    let earlier = key.clone();
    let done = caller.transact(move |ledger, caller| ledger.earlier_reply::<()>(&caller.session, Some(&earlier)));
    if done.await?.is_some() {
        return Ok(WriteInputResponse { task: Some(row.to_task()) });
    }
    let task = write.await?;
    sidework_serving::crash_point("coordinator-after-input");
    caller.transact(move |ledger, caller| ledger.remember_reply(&caller.session, Some(&key), &())).await?;
    Ok(WriteInputResponse { task })
}

pub async fn resize_terminal(caller: &Caller, request: ResizeTerminalRequest) -> Result<ResizeTerminalResponse> {
    let size = checks::terminal(TerminalSize { rows: request.rows, columns: request.columns })?;
    let row = command(caller, &request.task_id).await?;
    if !row.task.process().is_some_and(|process| process.terminal) {
        fail!(WrongState, "{} has no terminal", row.id());
    }
    let size = Size { rows: size.rows as u32, columns: size.columns as u32 };
    Ok(ResizeTerminalResponse { task: control(caller, &row, Action::Resize(size)).await? })
}

pub async fn signal_task(caller: &Caller, request: SignalTaskRequest) -> Result<SignalTaskResponse> {
    if !(1..=64).contains(&request.signal) {
        fail!(InvalidArgument, "signal must be from 1 to 64");
    }
    let row = command(caller, &request.task_id).await?;
    if !row.life.is_running() {
        fail!(WrongState, "{} has ended; StopTask ends whatever it left running", row.id());
    }
    Ok(SignalTaskResponse { task: control(caller, &row, Action::Signal(request.signal)).await? })
}
