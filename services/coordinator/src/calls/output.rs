//! Reading a task's output, wherever it is kept: a command's on its runner, and other kinds' in the store.

use std::sync::Arc;

use futures::Stream;
use sidework_output::{Part, Source, read_size};
use sidework_proto::{
    Error, Reason, Result,
    runner::{ReadRequest, ReadResponse, RenderRequest, ViewRequest},
    v1::*,
};
use sidework_serving::Backoff;

use super::{control, watch::Watch};
use crate::{
    Coordinator,
    caller::Caller,
    checks,
    kinds::Executor,
    ledger::{outputs::GAP_NOTICE, task_row::TaskRow},
    peers::{GLANCE, PATIENCE, ask_runner},
};

/// A task's status is worth having without its output, so `notice` says what went wrong. Only an outage of the store
/// is an error, since a repeat will do better and a result must not be handed over empty.
pub async fn view(coordinator: &Arc<Coordinator>, row: &TaskRow, part: Part, max: usize) -> Result<Output> {
    let whole = |view: &&Output| max == 0 && (part == Part::BothEnds || !view.truncated);
    let view = if let Some(view) = row.view.as_ref().filter(whole) {
        Ok(view.clone())
    } else if row.executor() == Executor::Runner {
        let request =
            ViewRequest { task_id: row.id().into(), max_bytes: max as u64, both_ends: part == Part::BothEnds };
        ask_runner!(coordinator, &row.runner, commands.view(request), GLANCE)
            .map(|response| response.output.unwrap_or_default())
    } else {
        let task_id = row.id().to_owned();
        coordinator
            .transact(move |ledger| ledger.task(&task_id).and_then(|row| ledger.view_output(&row, part, max)))
            .await
    };
    view.or_else(|error| match error.reason {
        Reason::StoreUnavailable => Err(error),
        Reason::TaskNotFound if row.facts.launch.is_some() => Ok(Output::default()),
        _ => Ok(Output { notice: format!("the output cannot be read: {}", error.message), ..Output::default() }),
    })
}

pub async fn get_task_output(caller: &Caller, request: GetTaskOutputRequest) -> Result<GetTaskOutputResponse> {
    let max = checks::count("max_bytes", request.max_bytes)? as usize;
    let row = caller.task(request.task_id).await?;
    let output = view(&caller.coordinator, &row, Part::End, max).await?;
    Ok(GetTaskOutputResponse { task: Some(caller.coordinator.present(&row)), output: Some(output) })
}

async fn read_stored(coordinator: &Arc<Coordinator>, task_id: &str, offset: u64, max: u64) -> Result<ReadResponse> {
    let task_id = task_id.to_owned();
    let read = coordinator.transact(move |ledger| {
        let row = ledger.task(&task_id)?;
        Ok((ledger.output(&row).read(offset, read_size(max))?, row.facts.output.total))
    });
    let (chunk, total_bytes) = read.await?;
    let notice = if chunk.start > offset { GAP_NOTICE.into() } else { String::new() };
    Ok(ReadResponse {
        next_offset: chunk.end(),
        skipped_bytes: chunk.start - offset,
        data: chunk.data.into(),
        stream: 0,
        total_bytes,
        notice,
    })
}

pub async fn read_output(caller: &Caller, request: ReadOutputRequest) -> Result<ReadOutputResponse> {
    let (offset, max_bytes) =
        (checks::count("offset", request.offset)?, checks::count("max_bytes", request.max_bytes)?);
    let (coordinator, row) = (&caller.coordinator, caller.task(request.task_id).await?);
    let read = if row.executor() == Executor::Runner {
        let request = ReadRequest { task_id: row.id().into(), offset, max_bytes, follow: false };
        match ask_runner!(coordinator, &row.runner, commands.read(request), PATIENCE)?
            .message()
            .await
            .map_err(Error::from)
        {
            // It has not been spawned yet, a full disk refused it, or its log was lost with the runner's disk.
            Err(error) if error.reason == Reason::TaskNotFound => {
                let notice = if row.facts.launch.is_some() { String::new() } else { error.message };
                ReadResponse { next_offset: offset, notice, ..Default::default() }
            }
            read => read?.unwrap_or_default(),
        }
    } else {
        read_stored(coordinator, row.id(), offset, max_bytes).await?
    };
    Ok(ReadOutputResponse {
        data: read.data,
        next_offset: read.next_offset as i64,
        skipped_bytes: read.skipped_bytes as i64,
        stream: read.stream,
        task: Some(coordinator.present(&row)),
        total_bytes: read.total_bytes as i64,
        notice: read.notice,
    })
}

pub fn follow_output(caller: Caller, request: FollowOutputRequest) -> impl Stream<Item = Result<FollowOutputResponse>> {
    async_stream::try_stream! {
        let (offset, max) = (checks::count("offset", request.offset)?, checks::count("max_bytes", request.max_bytes)?);
        let watch = Watch::open(&caller, &request.task_id).await?;
        for await chunk in follow(caller.coordinator.clone(), watch, offset, max) {
            yield chunk?;
        }
    }
}

/// Chunks until the task has ended, then the task. It carries on across restarts of the runner.
pub fn follow(
    coordinator: Arc<Coordinator>,
    mut watch: Watch,
    mut offset: u64,
    max_bytes: u64,
) -> impl Stream<Item = Result<FollowOutputResponse>> {
    let chunk = |read: ReadResponse| FollowOutputResponse {
        data: read.data,
        next_offset: read.next_offset as i64,
        skipped_bytes: read.skipped_bytes as i64,
        stream: read.stream,
        task: None,
    };
    async_stream::try_stream! {
        watch.until(|row| row.facts.launch.is_none()).await?;
        let mut backoff = Backoff::default();
        // The last pass is one that began after the end, or that has reached the length that came with it.
        while watch.row.view.as_ref().is_none_or(|view| offset < view.total_bytes as u64) {
            let ended = !watch.row.life.is_running();
            if watch.row.executor() == Executor::Runner {
                let request = ReadRequest { task_id: watch.row.id().into(), offset, max_bytes, follow: true };
                let mut reads = match ask_runner!(coordinator, &watch.row.runner, commands.read(request), GLANCE) {
                    Err(error) if error.is_transient() && watch.row.status() == TaskStatus::Lost => break,
                    // Its runner is away, and either returns or is given up.
                    Err(error) if error.is_transient() => {
                        watch.refresh()?;
                        let runner = watch.row.runner.clone();
                        if ended && coordinator.transact(move |ledger| ledger.runner_is_gone(&runner)).await? {
                            Err(Reason::NoRunner.error("the output is on a runner that is lost"))?;
                        }
                        continue;
                    }
                    reads => reads?,
                };
                let failure = loop {
                    match reads.message().await.map_err(Error::from) {
                        Ok(Some(read)) => {
                            offset = read.next_offset;
                            yield chunk(read);
                        }
                        other => break other.err(),
                    }
                };
                match failure {
                    Some(error) if error.is_transient() => {
                        backoff.pause().await;
                        continue;
                    }
                    // A task that was lost with its runner's disk has no log, but still has an ending.
                    Some(error) if error.reason != Reason::TaskNotFound => Err(error)?,
                    _ => watch.until(|row| !row.life.is_running()).await?,
                }
            } else {
                while offset < watch.row.facts.output.total {
                    let read = read_stored(&coordinator, watch.row.id(), offset, max_bytes).await?;
                    offset = read.next_offset.max(offset + 1);
                    yield chunk(read);
                }
                watch.until(|row| offset < row.facts.output.total || !row.life.is_running()).await?;
            }
            if ended {
                break;
            }
        }
        yield FollowOutputResponse { next_offset: offset as i64, task: Some(coordinator.present(&watch.row)), ..Default::default() };
    }
}

pub async fn get_screen(caller: &Caller, request: GetScreenRequest) -> Result<GetScreenResponse> {
    let row = control::command(caller, &request.task_id).await?;
    let rendered = ask_runner!(
        caller.coordinator,
        &row.runner,
        commands.render(RenderRequest { task_id: request.task_id }),
        PATIENCE
    )?;
    Ok(GetScreenResponse { task: Some(caller.coordinator.present(&row)), screen: rendered.screen })
}
