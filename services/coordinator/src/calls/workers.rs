//! `WorkerService`, and the start of an external task.

use std::sync::Arc;

use futures::Stream;
use sidework_output::prefix;
use sidework_proto::{
    Result, fail, id, time,
    v1::{task::Details, *},
};
use sidework_serving::crash_point;

use super::{start::Start, started::Started, watch::Watch};
use crate::{
    Coordinator,
    access::Role,
    caller::Caller,
    checks,
    kinds::{self, Executor},
    ledger::{
        Ledger,
        admission::Draft,
        claims,
        task_row::{Claim, Facts, TaskRow},
    },
    lifecycle::{Event, Report},
};

const DEFAULT_LEASE: time::Millis = 60_000;

pub async fn register(caller: &Caller, start: Start, spec: ExternalSpec) -> Result<Started> {
    let prefix = if spec.id_prefix.is_empty() { &spec.kind } else { &spec.id_prefix };
    for (field, name) in [("kind", &spec.kind), ("id_prefix", prefix)] {
        if !id::is_prefix(name) || kinds::RESERVED.contains(&name.as_str()) {
            fail!(
                InvalidArgument,
                "{field} must be up to 32 of a-z, 0-9 and inner hyphens, and none of {}",
                kinds::RESERVED.join(", ")
            );
        }
    }
    let Some(lease) = checks::timer("lease", spec.lease, DEFAULT_LEASE)? else {
        fail!(InvalidArgument, "lease is zero")
    };
    if start.background == Some(false) {
        fail!(
            InvalidArgument,
            "an external task starts in the background, since its caller is its worker; use WaitFor to wait on it"
        );
    }
    let claim = Claim { epoch: 1, worker: "host".into(), lease, lapses_at: time::now() + lease, ..Claim::default() };
    let draft = Draft {
        id: id::draw(prefix),
        description: start.describe(&spec.kind),
        kind: spec.kind,
        details: Details::External(ExternalDetails {
            lease: Some(time::to_wire(time::span(lease))),
            activity: String::new(),
        }),
        facts: Facts { claim, ..Facts::default() },
        timing: start.timing(true, 0, 0),
    };
    start.admit(caller, draft).await
}

/// Counts the subagent service as connected for as long as it lives.
struct Connection(Arc<Coordinator>);

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.subagents.connections.send_modify(|count| *count -= 1);
    }
}

pub fn claim_tasks(caller: Caller, request: ClaimTasksRequest) -> impl Stream<Item = Result<ClaimTasksResponse>> {
    async_stream::try_stream! {
        if caller.role != Role::Service || request.worker_id.is_empty() {
            Err(sidework_proto::Reason::NotPermitted.error("only the subagent service claims tasks; a host's claim comes with StartTask"))?;
        }
        let coordinator = &caller.coordinator;
        coordinator.subagents.connections.send_modify(|count| *count += 1);
        let _connection = Connection(coordinator.clone());
        let mut offers = coordinator.hub.offers.subscribe();
        // First its own from before, then those on offer.
        let mut holder = request.worker_id.clone();
        loop {
            let (own, from) = (!holder.is_empty(), Arc::<str>::from(std::mem::take(&mut holder)));
            let listed = from.clone();
            // One transaction each, since they are of many sessions and other workers race for them.
            let claim = |task_id: String| {
                let (from, request) = (from.clone(), request.clone());
                coordinator.transact(move |ledger| ledger.claim(&task_id, &from, &request.worker_id, &request.boot_id))
            };
            let task_ids = coordinator.transact(move |ledger| ledger.held_by(&listed)).await?;
            for row in futures::future::try_join_all(task_ids.into_iter().map(claim)).await?.into_iter().flatten() {
                crash_point("coordinator-after-claim");
                let claim = &row.facts.claim;
                yield ClaimTasksResponse { task: Some(row.to_task()), epoch: claim.epoch, lease: Some(time::to_wire(time::span(claim.lease))) };
            }
            if !own {
                let _ = offers.changed().await;
            }
        }
    }
}

/// A host works on its own kinds, and the subagent service on the built-in ones.
fn workable(ledger: &mut Ledger, caller: &Caller, task_id: &str) -> Result<TaskRow> {
    let row = caller.task_in(ledger, task_id)?;
    match (row.executor(), caller.role) {
        (Executor::Host, Role::Owner | Role::Host | Role::Operator) | (Executor::Service, Role::Service) => Ok(row),
        _ => fail!(NotPermitted, "{task_id} is not an external task"),
    }
}

fn renewed(ledger: &mut Ledger, caller: &Caller, task_id: &str, epoch: i64) -> Result<TaskRow> {
    let mut row = claims::held(Some(workable(ledger, caller, task_id)?), task_id, epoch)?;
    ledger.renew(&mut row);
    Ok(row)
}

pub async fn renew_claim(caller: &Caller, request: RenewClaimRequest) -> Result<RenewClaimResponse> {
    let renewal = caller.transact(move |ledger, caller| {
        let mut row = renewed(ledger, caller, &request.task_id, request.epoch)?;
        let mut response = RenewClaimResponse { stop: row.stop_request().into(), ..Default::default() };
        let activity = request.activity.map(|activity| prefix(&activity, checks::LINE).to_owned());
        match (&mut row.task.details, activity) {
            (Some(Details::Agent(turn)), Some(activity)) => turn.activity = activity,
            (Some(Details::External(work)), Some(activity)) => work.activity = activity,
            (Some(Details::Workflow(run)), _) => run.progress = request.progress.or(run.progress.take()),
            _ => {}
        }
        if let Some(usage) = request.usage {
            response.tree_usage = Some(ledger.record_usage(&mut row, usage)?);
        }
        if let Some(position) = request.inbox_position {
            let entries = ledger.advance_inbox(&row.session, row.actor(), position)?;
            response.inbox =
                entries.into_iter().map(|entry| InboxItem { position: entry.position, text: entry.text }).collect();
        }
        ledger.save_task(&row).map(|()| response)
    });
    renewal.await
}

pub fn watch_claim(caller: Caller, request: WatchClaimRequest) -> impl Stream<Item = Result<WatchClaimResponse>> {
    async_stream::try_stream! {
        let task_id = request.task_id.clone();
        let updates = caller.coordinator.hub.tasks.subscribe(&task_id);
        let mut watch = Watch::new(&caller, updates, caller.transact(move |ledger, caller| workable(ledger, caller, &task_id)).await?);
        let mut last = None;
        while watch.row.is_held_at(request.epoch) {
            let reason = watch.row.life.stop.as_ref().map(|stop| stop.cause.reason.clone()).unwrap_or_default();
            let wanted = WatchClaimResponse { stop: watch.row.stop_request().into(), reason, news: watch.row.facts.claim.news };
            if last.replace(wanted.clone()).as_ref() != Some(&wanted) {
                yield wanted;
            }
            watch.changed().await?;
        }
    }
}

pub async fn append_output(caller: &Caller, request: AppendOutputRequest) -> Result<AppendOutputResponse> {
    checks::size("data", request.data.len(), checks::PROMPT)?;
    let offset = request.offset.map(|offset| checks::count("offset", offset)).transpose()?;
    let appended = caller.transact(move |ledger, caller| {
        let mut row = renewed(ledger, caller, &request.task_id, request.epoch)?;
        let total = row.facts.output.total;
        let Some(known) = total.checked_sub(offset.unwrap_or(total)) else {
            fail!(
                InvalidArgument,
                "offset is past the end of the output, which has {total} bytes; send what is missing first"
            )
        };
        ledger.append_output(&mut row, request.data.get(known as usize..).unwrap_or_default())?;
        ledger.save_task(&row)?;
        Ok(AppendOutputResponse { next_offset: row.facts.output.total as i64 })
    });
    appended.await
}

pub async fn settle_task(caller: &Caller, request: SettleTaskRequest) -> Result<SettleTaskResponse> {
    let report = match request.outcome() {
        WorkOutcome::Succeeded => Report::Succeeded,
        WorkOutcome::Failed => Report::Failed(prefix(request.reason.trim(), 4 * checks::LINE).into()),
        WorkOutcome::Stopped => Report::Stopped,
        WorkOutcome::Unspecified => fail!(InvalidArgument, "outcome is not set"),
    };
    let settled = caller.transact(move |ledger, caller| {
        let mut row = workable(ledger, caller, &request.task_id)?;
        let mut accepted = true;
        if row.is_held_at(request.epoch) {
            accepted = ledger.may_end(&mut row, request.inbox_position, report == Report::Succeeded)?;
            if accepted {
                ledger.crash_point_after_commit("coordinator-after-settle");
                ledger.append_output(&mut row, &request.result)?;
                if let Some(turn) = row.task.agent_mut() {
                    (turn.failure, turn.activity) = (request.failure, String::new());
                }
                row = ledger.apply_and_save(row, Event::Reported { report, leftovers: false })?;
            } else {
                ledger.save_task(&row)?;
            }
        // A lapse clears the worker, so a claim that still names one was ended by its own report or by force.
        } else if row.facts.claim.epoch != request.epoch || row.facts.claim.worker.is_empty() {
            return Err(claims::lost(row.id()));
        }
        Ok(SettleTaskResponse {
            task: Some(row.to_task()),
            accepted,
            news: row.facts.claim.news + i64::from(row.facts.claim.idle),
        })
    });
    settled.await
}
