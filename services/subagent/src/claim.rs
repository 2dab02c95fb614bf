//! The worker's side of the protocol, the same for an agent's turn and a workflow's run: claim, renew, hear a
//! stop, settle.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{FutureExt, StreamExt, TryStreamExt};
use sidework_client::{Client, call};
use sidework_proto::{CLAIM_HEADER, Error, Reason, Result, id, time, v1::*};
use sidework_serving::traces::{Place, Span};
use tokio::{sync::watch, task::JoinSet};

use crate::{Service, acp, pin::Pin, turn, workflow};

/// A result travels in one message.
const LONGEST_RESULT: usize = 48 << 20;

pub struct Claim {
    pub service: Arc<Service>,
    pub task: Task,
    /// Calls made through it are the task's own.
    pub acting: Client,
    epoch: i64,
    news: watch::Sender<i64>,
    stopping: watch::Sender<bool>,
}

#[derive(Clone, Default)]
pub struct Outcome {
    pub outcome: WorkOutcome,
    pub failure: &'static str,
    pub reason: String,
    pub result: String,
}

impl Outcome {
    pub fn succeeded(result: String) -> Outcome {
        Outcome { outcome: WorkOutcome::Succeeded, result, ..Outcome::default() }
    }

    /// A failure with a name of its own, which also opens its reason.
    pub fn failed(failure: &'static str, reason: impl std::fmt::Display) -> Outcome {
        Outcome { failure, ..Outcome::error(format_args!("{failure}: {reason}")) }
    }

    pub fn error(reason: impl ToString) -> Outcome {
        Outcome { outcome: WorkOutcome::Failed, failure: "error", reason: reason.to_string(), result: String::new() }
    }
}

/// Claims tasks for as long as the process lives.
pub async fn work(service: Arc<Service>, worker_id: String) {
    let request = ClaimTasksRequest { worker_id, boot_id: id::unique(), ..Default::default() };
    let (mut jobs, mut held) = (JoinSet::new(), HashMap::new());
    loop {
        let open = async |client: Client, request| client.workers().claim_tasks(request).await;
        let mut offers = Box::pin(service.coordinator.resume(request.clone(), open, |_, _| false));
        loop {
            tokio::select! {
                offer = offers.next() => {
                    let Some(Ok(offer)) = offer else { break };
                    let claim = (offer.task.as_ref().map(|task| task.task_id.clone()), offer.epoch);
                    // A reconnect offers again what is already under way.
                    held.entry(claim.clone()).or_insert_with(|| jobs.spawn(hold(service.clone(), offer)).id());
                }
                Some(done) = jobs.join_next_with_id() => {
                    let job = done.map_or_else(|panic| panic.id(), |(job, ())| job);
                    held.retain(|_, other| *other != job);
                }
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn hold(service: Arc<Service>, offer: ClaimTasksResponse) {
    let (task, epoch) = (offer.task.unwrap_or_default(), offer.epoch);
    let lease = time::from_wire("lease", offer.lease).ok().flatten().unwrap_or_default();
    let Ok(acting) = service.coordinator.with_header(CLAIM_HEADER, &format!("{}:{epoch}", task.task_id)) else {
        return;
    };
    let claim =
        Claim { service, task, acting, epoch, news: watch::Sender::new(0), stopping: watch::Sender::new(false) };
    let began = SystemTime::now();
    let stopped = tokio::select! {
        biased;
        () = claim.listen() => claim.is_stopping(),
        () = claim.keep_alive(lease / 3) => claim.is_stopping(),
        stopped = claim.see_through() => stopped,
    };
    claim.trace(
        if claim.task.agent().is_some() { "run turn" } else { "run script" },
        began,
        ("sidework.epoch", &epoch),
        false,
    );
    // The work has been dropped by now, and with it any request to a provider.
    if stopped {
        let result = match claim.task.agent() {
            Some(details) => turn::partial_work(&claim, &details.agent_id).await,
            None => workflow::cancel(&claim).await,
        };
        let _ = claim
            .settle(
                Outcome { outcome: WorkOutcome::Stopped, result: result.unwrap_or_default(), ..Outcome::default() },
                None,
            )
            .await;
    }
}

fn being_stopped() -> Error {
    Reason::ParentStopping.error("the task is being stopped")
}

impl Claim {
    /// Adds a span, which ends now, under the task's.
    pub fn trace(&self, name: &str, began: SystemTime, (key, value): (&'static str, &impl ToString), failed: bool) {
        let span =
            || Span { name: name.into(), task_id: None, began, attributes: vec![(key, value.to_string())], failed };
        Place::under_task(&self.task.trace_id, &self.task.task_id).record(span);
    }

    /// Returns once the claim is over.
    async fn listen(&self) {
        let request = WatchClaimRequest { task_id: self.task.task_id.clone(), epoch: self.epoch, ..Default::default() };
        let open = async |client: Client, request| client.workers().watch_claim(request).await;
        let mut changes = Box::pin(self.service.coordinator.resume(request, open, |_, _| false));
        while let Ok(Some(change)) = changes.try_next().await {
            self.stopping.send_replace(change.stop() != StopRequest::Unspecified);
            self.news.send_replace(change.news);
        }
    }

    fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    /// Drops `work` and fails with `ParentStopping` as soon as a stop is asked for.
    pub async fn unless_stopped(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let mut stopping = self.stopping.subscribe();
        tokio::select! {
            biased;
            _ = stopping.wait_for(|stopping| *stopping) => Err(being_stopped()),
            done = work => done,
        }
    }

    async fn keep_alive(&self, every: Duration) {
        loop {
            tokio::time::sleep(every).await;
            if self.renew(RenewClaimRequest::default()).await.is_err_and(|error| error.reason == Reason::ClaimLost) {
                return;
            }
        }
    }

    /// Each kind's work is boxed, so that a claim is not as large as the largest of them.
    async fn attempt(&self) -> Result<()> {
        let Some(details) = self.task.agent() else { return self.unless_stopped(workflow::run(self).boxed()).await };
        let pin = Pin::load(&self.service, &details.agent_id).await?;
        match &pin.acp {
            Some(command) => acp::run(self, &pin, command).boxed().await,
            None => self.unless_stopped(turn::run(self, &pin).boxed()).await,
        }
    }

    /// Each attempt starts from what is stored, so one that fails on the store is simply made again.
    /// Says whether it ended because the task is being stopped.
    async fn see_through(&self) -> bool {
        loop {
            // Left to its lease, a task that panics would be offered and panic for ever.
            let panicked =
                |_| Err(Reason::Internal.error("its worker failed unexpectedly; the server's log has the cause"));
            let attempt = std::panic::AssertUnwindSafe(self.attempt()).catch_unwind().await.unwrap_or_else(panicked);
            let Err(error) = attempt else { return false };
            match error.reason {
                _ if self.is_stopping() => return true,
                Reason::ClaimLost => return false,
                Reason::ParentStopping => return true,
                Reason::StoreUnavailable | Reason::DiskFull => {
                    tracing::warn!(task_id = self.task.task_id, %error, "waiting for the store")
                }
                // This reason says nothing that its message does not.
                Reason::WrongState if self.settle(Outcome::error(&error.message), None).await.is_ok() => {
                    return false;
                }
                _ if self.settle(Outcome::error(&error), None).await.is_ok() => return false,
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Fails with `ParentStopping` if a stop has been asked for, so that nothing more is begun.
    pub async fn renew(&self, request: RenewClaimRequest) -> Result<RenewClaimResponse> {
        let coordinator = &self.service.coordinator;
        let response = call!(coordinator.workers.renew_claim(RenewClaimRequest {
            task_id: self.task.task_id.clone(),
            epoch: self.epoch,
            ..request
        }))
        .await?;
        match response.stop() {
            StopRequest::Unspecified => Ok(response),
            _ => Err(being_stopped()),
        }
    }

    /// False if the task stays open; it then returns once there is something to go on with.
    pub async fn settle(&self, outcome: Outcome, inbox_position: Option<i64>) -> Result<bool> {
        let (coordinator, task_id, epoch) = (&self.service.coordinator, &self.task.task_id, self.epoch);
        let request = SettleTaskRequest {
            task_id: task_id.clone(),
            epoch,
            outcome: outcome.outcome.into(),
            reason: outcome.reason,
            failure: outcome.failure.into(),
            result: outcome.result.into_bytes().into(),
            inbox_position,
            ..Default::default()
        };
        if request.result.len() > LONGEST_RESULT {
            sidework_proto::fail!(TooLarge, "the result has {} bytes, and the limit is 48 MiB", request.result.len());
        }
        let response = call!(coordinator.workers.settle_task(request)).await?;
        if !response.accepted {
            let _ = self.news.subscribe().wait_for(|news| *news >= response.news).await;
        }
        Ok(response.accepted)
    }
}
