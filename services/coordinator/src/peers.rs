//! The connections to the runner and to the subagent service.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use sidework_proto::{
    Reason, Result,
    runner::{
        DeleteRequest, Hello, Report, SuperviseRequest, mcp_service_client::McpServiceClient,
        runner_service_client::RunnerServiceClient, supervise_response::Event,
        workspace_service_client::WorkspaceServiceClient,
    },
    subagent::subagent_service_client::SubagentServiceClient,
    transport::{MAX_MESSAGE, unix_channel},
};
use sidework_serving::{Backoff, StateDir, crash_point};
use tokio::sync::{Notify, mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Response, Status, transport::Channel};

use crate::{Coordinator, kinds::Executor};

/// How long a call waits for a service that is restarting.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// The same, for a call that promises not to block and can answer without that service.
pub const GLANCE: Duration = Duration::from_secs(2);
/// For work on a workspace, which may be large.
pub const LONG_WORK: Duration = Duration::from_secs(400);

/// Repeats a call that is safe to repeat until its service answers or `patience` runs out.
pub async fn ask<T, F>(service: &str, patience: Duration, call: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    tokio::time::timeout(patience, Backoff::retry(call)).await.unwrap_or_else(|_| Err(unreachable(service)))
}

fn unreachable(service: &str) -> sidework_proto::Error {
    Reason::Unavailable
        .error(format_args!("the {service} is not answering; try again, and see the server's log if it lasts"))
}

/// `ask_runner!(coordinator, commands.view(request), patience)`: `ask` with a fresh client for each try.
macro_rules! ask_runner {
    ($coordinator:expr, $client:ident.$call:ident($request:expr), $patience:expr) => {{
        let (client, request) = (&$coordinator.runner.$client, $request);
        $crate::peers::ask("runner", $patience, || async { client.clone().$call(request.clone()).await }).await
    }};
}

macro_rules! ask_subagents {
    ($coordinator:expr, $call:ident($request:expr)) => {{
        let (client, request) = (&$coordinator.subagents.client, $request);
        let call = || async { client.clone().$call(request.clone()).await };
        $crate::peers::ask("subagent service", $crate::peers::PATIENCE, call).await
    }};
}

pub(crate) use {ask_runner, ask_subagents};

pub struct Subagents {
    pub client: SubagentServiceClient<Channel>,
    /// Its open `ClaimTasks` streams.
    pub connections: watch::Sender<usize>,
}

impl Subagents {
    pub fn new(state: &StateDir) -> Subagents {
        let client = SubagentServiceClient::new(unix_channel(state.socket_of("subagent")));
        Subagents { client: client.max_decoding_message_size(MAX_MESSAGE), connections: watch::Sender::new(0) }
    }
}

pub struct Runner {
    pub commands: RunnerServiceClient<Channel>,
    pub mcp: McpServiceClient<Channel>,
    pub workspace: WorkspaceServiceClient<Channel>,
    /// `None` while it cannot be reached.
    pub hello: watch::Sender<Option<Arc<Hello>>>,
    /// The exits from before this process started are all stored.
    pub caught_up: Notify,
    orders: Mutex<Option<mpsc::UnboundedSender<SuperviseRequest>>>,
}

impl Runner {
    pub fn new(state: &StateDir) -> Runner {
        let channel = unix_channel(state.socket_of("runner"));
        Runner {
            commands: RunnerServiceClient::new(channel.clone()),
            mcp: McpServiceClient::new(channel.clone()),
            workspace: WorkspaceServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE),
            hello: watch::Sender::new(None),
            caught_up: Notify::new(),
            orders: Mutex::new(None),
        }
    }

    /// An order that finds no connection is not lost: each new connection begins with every active command's.
    pub fn order(&self, order: SuperviseRequest) {
        crash_point(if order.stop == 0 { "coordinator-after-start-commit" } else { "coordinator-after-stop-commit" });
        if let Some(orders) = &*self.orders.lock() {
            let _ = orders.send(order);
        }
    }

    pub fn is_connected(&self) -> bool {
        self.hello.borrow().is_some()
    }

    pub async fn connected(&self) -> Result<Arc<Hello>> {
        let mut hello = self.hello.subscribe();
        let hello = tokio::time::timeout(PATIENCE, hello.wait_for(Option::is_some)).await;
        hello.ok().and_then(|hello| hello.ok()?.clone()).ok_or_else(|| unreachable("runner"))
    }
}

pub async fn supervise(coordinator: Arc<Coordinator>) {
    let mut backoff = Backoff::default();
    loop {
        let outcome = converse(&coordinator).await;
        if coordinator.runner.hello.send_replace(None).is_some() {
            tracing::warn!(error = outcome.err().map(tracing::field::display), "lost the runner");
            backoff = Backoff::default();
        }
        *coordinator.runner.orders.lock() = None;
        backoff.pause().await;
    }
}

async fn converse(coordinator: &Arc<Coordinator>) -> Result<()> {
    let (orders, queue) = mpsc::unbounded_channel();
    let mut events =
        coordinator.runner.commands.clone().supervise(UnboundedReceiverStream::new(queue)).await?.into_inner();
    let Some(Event::Hello(hello)) = events.message().await?.and_then(|message| message.event) else { return Ok(()) };
    let linked = coordinator.clone();
    // On the store's thread, so that no commit can fall between this list and the orders that follow it.
    let opening = coordinator.transact(move |ledger| {
        let commands = ledger.all_active()?.into_iter().filter(|row| row.executor() == Executor::Runner);
        commands.map(|row| row.order()).chain([SuperviseRequest::default()]).for_each(|order| drop(orders.send(order)));
        *linked.runner.orders.lock() = Some(orders);
        Ok(())
    });
    opening.await?;
    coordinator.runner.hello.send_replace(Some(Arc::new(hello)));

    let (failures, mut failure) = mpsc::channel(1);
    loop {
        let message = tokio::select! {
            message = events.message() => message?,
            // A report that could not be stored comes again on the next connection.
            Some(error) = failure.recv() => {
                tokio::time::sleep(Duration::from_millis(500)).await;
                return Err(error);
            }
        };
        match message.and_then(|message| message.event) {
            Some(Event::Report(report)) => hear(coordinator, report, failures.clone()),
            Some(Event::CaughtUp(_)) => coordinator.runner.caught_up.notify_one(),
            Some(Event::Hello(_)) | None => return Ok(()),
        }
    }
}

/// Does not wait for the commit, so that reports which arrive together share one.
fn hear(coordinator: &Arc<Coordinator>, report: Report, failures: mpsc::Sender<sidework_proto::Error>) {
    let record = report.record.unwrap_or_default();
    let task_id = record.task_id.clone();
    if record.ending.is_some() {
        crash_point("coordinator-before-ending-commit");
    }
    let stored = coordinator.transact(move |ledger| ledger.hear_runner(record, report.output));
    let coordinator = coordinator.clone();
    tokio::spawn(async move {
        match stored.await {
            Ok(false) => {}
            Ok(true) => drop(coordinator.runner.commands.clone().delete(DeleteRequest { task_id }).await),
            Err(error) if error.reason == Reason::RecordUnreadable => {
                tracing::error!(task_id, %error, "dropping a report")
            }
            Err(error) => drop(failures.try_send(error)),
        }
    });
}
