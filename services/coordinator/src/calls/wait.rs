//! `WaitFor`: endings, a pattern or a port, and the handing over of the endings that it reports.

use std::time::Duration;

use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream::FuturesUnordered,
};
use sidework_output::{Chunk, Medium, Part, Scanner, VIEW_BYTES};
use sidework_proto::{
    Reason, Result, fail,
    runner::{AwaitRequest, AwaitResponse},
    time,
    v1::{EndedTask, TaskStatus, WaitForRequest, WaitForResponse, WaitOutcome},
};
use tokio::time::{Instant, timeout_at};

use super::{
    LONGEST_CALL, REPLY_BYTES, abridged,
    attendance::{Attendance, Debt},
    fitting, output,
    watch::Watch,
};
use crate::{
    caller::Caller,
    checks,
    kinds::Executor,
    ledger::{inbox::Sort, replies::Key, task_row::TaskRow},
    lifecycle::Phase,
    peers::ask_runner,
};

const MOST_TASKS: usize = 1000;
/// Even a wait of zero gives the runner this long to look.
const SHORTEST_PROBE: Duration = Duration::from_millis(500);

/// What a repeat needs to give the same answer.
#[derive(Clone, PartialEq, prost::Message)]
struct Verdict {
    #[prost(message, required, tag = "1")]
    response: WaitForResponse,
    #[prost(string, repeated, tag = "2")]
    ended: Vec<String>,
}

pub async fn wait_for(caller: &Caller, mut request: WaitForRequest) -> Result<WaitForResponse> {
    let limit = time::from_wire("timeout", request.timeout)?.map_or(LONGEST_CALL, |limit| limit.min(LONGEST_CALL));
    let deadline = Instant::now() + limit;
    let probing = check(&request)?;
    // A client that retries asks for the time that is left.
    (request.session_id, request.timeout) = (String::new(), None);
    let key = Key::new(caller, &request.request_id, &request)?;
    let (earlier, task_ids) = scope(caller, key.clone(), request.task_ids.clone()).await?;
    if let Some(Verdict { mut response, ended }) = earlier {
        let mut rows = join_all(ended.into_iter().map(|task_id| caller.task(task_id))).await;
        rows.retain(|row| !row.as_ref().is_err_and(|error| error.reason == Reason::TaskNotFound));
        let rows = rows.into_iter().collect::<Result<Vec<_>>>()?;
        response.ended = with_output(caller, rows.iter().collect()).await?;
        return Ok(response);
    }

    let mut watches = try_join_all(task_ids.iter().map(|task_id| Watch::open(caller, task_id))).await?;
    let takes = |row: &TaskRow| !request.peek && caller.owns(row);
    let mut attendances: Vec<_> = watches
        .iter()
        .map(|watch| takes(&watch.row).then(|| Attendance::resume(&caller.coordinator, &watch.row)))
        .collect();
    let mut response = WaitForResponse { timeout: Some(time::to_wire(limit)), ..Default::default() };
    let mut found = AwaitResponse::default();
    if probing {
        let deadline = deadline.max(Instant::now() + SHORTEST_PROBE);
        found = timeout_at(deadline, Box::pin(probe(caller, &mut watches[0], &request))).await.unwrap_or(Ok(found))?;
    }
    if !found.matched {
        let endings =
            watches.iter_mut().map(|watch| watch.until(|row| !row.life.is_running())).collect::<FuturesUnordered<_>>();
        let endings = endings.take(if request.all { usize::MAX } else { 1 }).try_collect::<()>();
        timeout_at(deadline, endings).await.unwrap_or(Ok(()))?;
    }

    watches.iter_mut().try_for_each(Watch::refresh)?;
    let (running, mut ended): (Vec<&TaskRow>, Vec<_>) =
        watches.iter().map(|watch| &*watch.row).partition(|row| row.life.is_running());
    ended.sort_by_key(|row| if let Phase::Ended { at, .. } = row.life.phase { at } else { 0 });
    response.set_outcome(match (ended.len(), running.len()) {
        _ if found.matched => WaitOutcome::Matched,
        (0, 0) => WaitOutcome::NoTasks,
        (0, _) => WaitOutcome::TimedOut,
        (_, 1..) if request.all => WaitOutcome::TimedOut,
        _ => WaitOutcome::Ended,
    });
    (response.matched_line, response.next_offset) = (found.line, found.next_offset as i64);
    response.running = abridged(running.iter().map(|row| caller.coordinator.present(row)), REPLY_BYTES / 6);
    let reported = with_output(caller, ended.clone()).await?;
    ended.truncate(reported.len());

    let mut taken: Vec<_> = ended.iter().filter(|row| takes(row)).collect();
    // Sessions are locked in one order.
    taken.sort_by_key(|row| row.session.as_str());
    let taken: Vec<String> = taken.iter().map(|row| row.id().into()).collect();
    if !taken.is_empty() {
        let verdict = Verdict { response: response.clone(), ended: ended.iter().map(|row| row.id().into()).collect() };
        let handed = taken.clone();
        let hand_over = caller.transact(move |ledger, caller| {
            handed.iter().try_for_each(|task_id| ledger.hand_over(task_id))?;
            ledger.remember_reply(&caller.session, key.as_ref(), &verdict)
        });
        hand_over.await?;
        sidework_serving::crash_point("coordinator-after-hand-over");
    }
    let taken: std::collections::HashSet<_> = taken.into_iter().collect();
    for (attendance, _) in attendances.iter_mut().zip(&task_ids).filter(|(_, task_id)| taken.contains(*task_id)) {
        attendance.iter_mut().for_each(|attendance| attendance.debt = Debt::Nothing);
    }
    Ok(WaitForResponse { ended: reported, ..response })
}

/// Says whether the request waits for a pattern or a port.
fn check(request: &WaitForRequest) -> Result<bool> {
    let offset = checks::count("offset", request.offset)?;
    if request.task_ids.len() > MOST_TASKS {
        fail!(
            TooLarge,
            "task_ids has more than {MOST_TASKS} ids; leave it empty to wait on all of the session's tasks"
        );
    }
    match (request.pattern.as_str(), request.port) {
        ("", 0) => return Ok(false),
        ("", 1..=65535) => {}
        ("", _) => fail!(InvalidArgument, "port must be from 1 to 65535"),
        (pattern, 0) => drop(Scanner::new(pattern, offset)?),
        _ => fail!(InvalidArgument, "give pattern or port, not both"),
    }
    if request.task_ids.len() != 1 {
        fail!(InvalidArgument, "a wait for a pattern or a port needs exactly one task id");
    }
    Ok(true)
}

/// The first answer to this request if there was one, and the tasks that it covers.
async fn scope(caller: &Caller, key: Option<Key>, mut task_ids: Vec<String>) -> Result<(Option<Verdict>, Vec<String>)> {
    let found = caller.transact(move |ledger, caller| {
        if task_ids.is_empty() {
            task_ids = ledger.inbox_tasks(&caller.session, caller.owner(), Sort::Ending)?;
            let running =
                ledger.owned_by(&caller.session, caller.owner())?.into_iter().filter(|row| row.life.is_running());
            task_ids.extend(running.map(|row| row.task.task_id));
        }
        let mut seen = std::collections::HashSet::new();
        task_ids.retain(|task_id| seen.insert(task_id.clone()));
        Ok((ledger.earlier_reply(&caller.session, key.as_ref())?, task_ids))
    });
    found.await
}

/// Returns at a match, or without one once the task's work is over.
async fn probe(caller: &Caller, watch: &mut Watch, request: &WaitForRequest) -> Result<AwaitResponse> {
    let (task_id, offset) = (watch.row.id().to_owned(), request.offset as u64);
    if watch.row.executor() == Executor::Runner {
        watch.until(|row| row.facts.launch.is_none()).await?;
        let request = AwaitRequest { task_id, pattern: request.pattern.clone(), offset, port: request.port as u32 };
        let runner = watch.row.runner.clone();
        return tokio::select! {
            found = async { ask_runner!(caller.coordinator, &runner, commands.r#await(request), Duration::MAX) } => found,
            lost = watch.until(|row| row.status() == TaskStatus::Lost && caller.coordinator.runners.link(&runner).is_none()) => {
                lost.map(|()| AwaitResponse::default())
            }
        };
    }
    if request.port != 0 {
        fail!(WrongState, "{task_id} is not a command, so it has no runner whose port could be tried");
    }
    let mut scanner = Scanner::of(Medium::Text, &request.pattern, offset)?;
    let mut chunks =
        Box::pin(output::follow(caller.coordinator.clone(), Watch::open(caller, &task_id).await?, offset, 0));
    while let Some(read) = chunks.try_next().await? {
        let chunk = Chunk { start: read.next_offset as u64 - read.data.len() as u64, data: read.data.into() };
        let found;
        (found, scanner) = sidework_serving::blocking(move || Ok((scanner.feed(&chunk), scanner))).await?;
        if let Some(found) = found {
            return Ok(AwaitResponse { matched: true, line: found.line, next_offset: found.next_offset });
        }
    }
    Ok(AwaitResponse::default())
}

/// As many as fit one reply. The rest stay unreported, for the next wait or their notifications.
async fn with_output(caller: &Caller, rows: Vec<&TaskRow>) -> Result<Vec<EndedTask>> {
    let max =
        Some(REPLY_BYTES / 2 / rows.len().max(1)).filter(|share| *share < VIEW_BYTES).map_or(0, |share| share.max(256));
    let views: Vec<_> = rows.iter().map(|row| output::view(&caller.coordinator, row, Part::End, max)).collect();
    let ended = rows
        .iter()
        .zip(try_join_all(views).await?)
        .map(|(row, view)| EndedTask { task: Some(row.to_task()), output: Some(view) });
    Ok(fitting(ended, REPLY_BYTES))
}
