//! A task in the hands of the call that started it: storing it, then waiting for its end or its detach.

use std::time::{Duration, Instant};

use futures::{Stream, TryStreamExt};
use sidework_output::Part;
use sidework_proto::{
    Reason, Result,
    v1::{Output, RunTaskResponse, Task},
};
use sidework_serving::crash_point;

use super::{
    LONGEST_CALL,
    attendance::{Attendance, Debt},
    output,
    watch::Watch,
};
use crate::{
    caller::Caller,
    ledger::{Ledger, task_row::TaskRow},
    lifecycle::{Mode, Why},
    peers::PATIENCE,
};

pub struct Started {
    caller: Caller,
    /// `None` for a start in the background. It comes before `watch`, whose last row it reads when it is dropped.
    attendance: Option<Attendance>,
    pub watch: Watch,
}

impl Started {
    /// Runs `admit`, which stores a task under `task_id` or finds the one that the request started before.
    pub async fn admit<F>(caller: &Caller, task_id: &str, admit: F) -> Result<Started>
    where
        F: FnOnce(&mut Ledger, &Caller) -> Result<TaskRow> + Send + 'static,
    {
        let expected = caller.coordinator.hub.expect(task_id);
        // Both come first: the command may end, or the caller vanish, before the commit is answered.
        let updates = caller.coordinator.hub.tasks.subscribe(task_id);
        let mut attendance = Attendance::begin(&caller.coordinator, &caller.session, task_id);
        let admitted = caller.transact(admit).await;
        drop(expected);
        if admitted.as_ref().map_or(true, |row| row.id() != task_id || row.life.is_background()) {
            attendance.debt = Debt::Nothing;
        }
        match admitted? {
            row if row.id() == task_id => {
                let attendance = (attendance.debt == Debt::Ending).then_some(attendance);
                Ok(Started { caller: caller.clone(), watch: Watch::new(caller, updates, row), attendance })
            }
            row => Started::rejoin(caller, row.id()).await,
        }
    }

    pub async fn rejoin(caller: &Caller, task_id: &str) -> Result<Started> {
        let watch = Watch::open(caller, task_id).await.map_err(|error| match error.reason {
            Reason::TaskNotFound => {
                Reason::Unavailable.error("the first try of this request has just been refused; try again")
            }
            _ => error,
        })?;
        let foreground = watch.row.life.mode != Mode::Background(Why::Requested);
        let attendance = foreground.then(|| Attendance::resume(&caller.coordinator, &watch.row));
        Ok(Started { caller: caller.clone(), watch, attendance })
    }

    pub fn task(&self) -> Task {
        self.caller.coordinator.present(&self.watch.row)
    }

    /// Waits for the runner to spawn a command or refuse it. If the runner is away the task is still accepted.
    async fn spawned(&mut self, patience: Duration) -> Result<()> {
        let accepted = |row: &TaskRow| row.facts.launch.is_none() || row.facts.acknowledged;
        self.watch.within(patience, accepted).await?;
        if accepted(&self.watch.row) {
            return Ok(());
        }
        let task_id = self.watch.row.id().to_owned();
        self.caller.coordinator.transact(move |ledger| ledger.acknowledge_start(&task_id)).await
    }

    /// Whether the call has nothing more to wait for.
    pub fn is_over(row: &TaskRow) -> bool {
        !row.life.is_running() || (row.life.is_background() && !row.facts.stays_in_front)
    }

    /// The task and its output, once it has ended or moved to the background or `limit` has passed.
    pub async fn finish(mut self, limit: Duration) -> Result<(Task, Output)> {
        let began = Instant::now();
        if self.attendance.is_some() {
            self.watch.within(limit, Started::is_over).await?;
        }
        self.spawned(PATIENCE.min(LONGEST_CALL.saturating_sub(began.elapsed()))).await?;
        if self.attendance.is_none() && self.watch.row.life.is_running() {
            return Ok((self.task(), Output::default()));
        }
        let (coordinator, row) = (self.caller.coordinator.clone(), self.watch.row.clone());
        let view = output::view(&coordinator, &row, Part::BothEnds, 0).await?;
        if let Some(attendance) = &mut self.attendance {
            crash_point("coordinator-before-reply");
            let ended = !row.life.is_running();
            if ended && (row.life.is_background() || row.life.caller_is_away() || attendance.resumed) {
                let task_id = row.id().to_owned();
                coordinator.transact(move |ledger| ledger.hand_over(&task_id)).await?;
            }
            if ended {
                attendance.debt = Debt::Nothing;
            } else if row.life.is_background() {
                attendance.debt = Debt::Leave;
            }
        }
        Ok((self.task(), view))
    }

    /// The task, its live output from `offset`, then the same ending as `finish`.
    pub fn stream(mut self, offset: u64) -> impl Stream<Item = Result<RunTaskResponse>> {
        async_stream::try_stream! {
            self.spawned(PATIENCE).await?;
            yield RunTaskResponse { task: Some(self.task()), next_offset: offset as i64, ..Default::default() };
            let mut next_offset = offset as i64;
            if self.attendance.is_some() {
                let followed = self.watch.fork(&self.caller)?;
                let mut chunks = Box::pin(output::follow(self.caller.coordinator.clone(), followed, offset, 0));
                loop {
                    let detached = self.watch.until(|row| row.life.is_running() && Started::is_over(row));
                    let chunk = tokio::select! {
                        biased;
                        detached = detached => detached.map(|()| None),
                        chunk = chunks.try_next() => chunk,
                    };
                    let Some(chunk) = chunk?.filter(|chunk| chunk.task.is_none()) else { break };
                    next_offset = chunk.next_offset;
                    yield RunTaskResponse { data: chunk.data, next_offset, skipped_bytes: chunk.skipped_bytes, stream: chunk.stream, ..Default::default() };
                }
            }
            let (task, output) = self.finish(PATIENCE).await?;
            yield RunTaskResponse { task: Some(task), output: Some(output), next_offset, ..Default::default() };
        }
    }
}
