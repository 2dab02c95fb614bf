//! This replica's connections to the runners. Each follows a stored row, and carries orders down and reports up.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::try_join_all;
use parking_lot::Mutex;
use sidework_proto::{
    Error, Reason, Result, fail,
    runner::{
        DeleteRequest, Hello, Report, SuperviseRequest, mcp_service_client::McpServiceClient,
        runner_service_client::RunnerServiceClient, supervise_response::Event,
        workspace_service_client::WorkspaceServiceClient,
    },
    transport::MAX_MESSAGE,
};
use sidework_serving::{Backoff, Peer, crash_point};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::transport::Channel;

use crate::{Coordinator, ledger::runners::RunnerRow, peers::PATIENCE};

/// Before trying again what the store refused.
const STORE_PAUSE: Duration = Duration::from_millis(500);

/// A runner that is connected now.
pub struct Link {
    pub hello: Hello,
    pub commands: RunnerServiceClient<Channel>,
    pub mcp: McpServiceClient<Channel>,
    pub workspace: WorkspaceServiceClient<Channel>,
    /// Weak, so that a call which holds the link does not keep its stream open.
    orders: mpsc::WeakUnboundedSender<SuperviseRequest>,
}

impl Link {
    pub fn id(&self) -> &str {
        &self.hello.runner_id
    }

    fn send(&self, order: SuperviseRequest) {
        if let Some(orders) = self.orders.upgrade() {
            let _ = orders.send(order);
        }
    }
}

#[derive(Default)]
pub struct Runners {
    pub links: watch::Sender<HashMap<String, Arc<Link>>>,
    /// Those that this replica dials, by id.
    dialled: Mutex<HashMap<String, (RunnerRow, AbortOnDropHandle<()>)>>,
    /// A runner has reported all the exits from before its connection, and they are stored.
    pub caught_up: watch::Sender<bool>,
}

pub fn unreachable(runner: &str) -> Error {
    crate::peers::unreachable(&format!("runner {runner}"))
}

impl Runners {
    pub fn link(&self, id: &str) -> Option<Arc<Link>> {
        self.links.borrow().get(id).cloned()
    }

    /// Waits for as long as it takes.
    pub async fn await_link(&self, id: &str) -> Arc<Link> {
        let mut links = self.links.subscribe();
        loop {
            if let Some(link) = self.link(id) {
                return link;
            }
            let _ = links.changed().await;
        }
    }

    pub async fn reach(&self, id: &str) -> Result<Arc<Link>> {
        tokio::time::timeout(PATIENCE, self.await_link(id)).await.map_err(|_| unreachable(id))
    }

    /// Whether a start need not ask which runner to wait for.
    pub fn all_connected(&self, tenant: &str) -> bool {
        let (dialled, links) = (self.dialled.lock(), self.links.borrow());
        let mut own = dialled.iter().filter(|(_, (row, _))| row.hello.tenant == tenant).peekable();
        own.peek().is_some() && own.all(|(id, _)| links.contains_key(id))
    }

    /// An order that finds no connection is not lost: each new connection begins with every active command's.
    pub fn order(&self, runner_id: &str, order: SuperviseRequest) {
        crash_point(if order.stop == 0 { "coordinator-after-start-commit" } else { "coordinator-after-stop-commit" });
        if let Some(link) = self.link(runner_id) {
            link.send(order);
        }
    }
}

/// Keeps one connection going for each stored runner that is not lost.
pub async fn follow_roster(coordinator: Arc<Coordinator>) {
    loop {
        let Ok(mut rows) = coordinator.transact(|ledger| ledger.list_runners("")).await else {
            tokio::time::sleep(STORE_PAUSE).await;
            continue;
        };
        rows.retain(|row| !row.lost && (row.home.is_empty() || row.home == coordinator.replica.home));
        let rows: HashMap<_, _> = rows.into_iter().map(|row| (row.id().to_owned(), row)).collect();
        {
            let mut dialled = coordinator.runners.dialled.lock();
            dialled.retain(|id, (old, _)| rows.get(id).is_some_and(|row| row.address == old.address));
            for (id, row) in rows {
                if row.away_since.is_some() && coordinator.runners.link(&id).is_some() {
                    drop(note_presence(&coordinator, &id));
                }
                let dial = || AbortOnDropHandle::new(tokio::spawn(supervise(coordinator.clone(), row.clone())));
                dialled.entry(id).or_insert_with(|| (row.clone(), dial()));
            }
        }
        coordinator.hub.roster.notified().await;
    }
}

fn note_presence(coordinator: &Arc<Coordinator>, id: &str) -> impl Future<Output = Result<()>> + use<> {
    let id = id.to_owned();
    coordinator.transact(move |ledger| ledger.note_presence(&id))
}

/// After a doubt: the replica that was sending orders, or that vouched for a runner, may be gone.
pub async fn reconsider(coordinator: &Arc<Coordinator>) -> Result<()> {
    let rows = coordinator.transact(|ledger| ledger.list_runners("")).await?;
    let each = async |row: RunnerRow| match coordinator.runners.link(row.id()) {
        Some(link) => send_all_orders(coordinator, &link).await,
        None => note_presence(coordinator, row.id()).await,
    };
    try_join_all(rows.into_iter().filter(|row| !row.lost).map(each)).await.map(drop)
}

async fn send_all_orders(coordinator: &Arc<Coordinator>, link: &Link) -> Result<()> {
    let id = link.id().to_owned();
    let orders = coordinator.transact(move |ledger| ledger.orders_for(&id)).await?;
    orders.into_iter().chain([SuperviseRequest::default()]).for_each(|order| link.send(order));
    Ok(())
}

async fn supervise(coordinator: Arc<Coordinator>, row: RunnerRow) {
    let (runner_id, addresses) =
        (row.id(), Vec::from_iter(Some(row.address.clone()).filter(|address| !address.is_empty())));
    let channel = match coordinator.cluster.dial(Peer::Runner(&row.hello.tenant), &addresses) {
        Ok(channel) => channel,
        Err(error) => return tracing::error!(runner_id, %error, "cannot dial a runner"),
    };
    let (mut backoff, mut noted) = (Backoff::default(), false);
    loop {
        let mut connected = false;
        let outcome = converse(&coordinator, &row, &channel, &mut connected).await;
        if connected {
            (backoff, noted) = Default::default();
        }
        if !noted {
            if connected || !addresses.is_empty() {
                tracing::warn!(runner_id, error = outcome.err().map(tracing::field::display), "cannot reach a runner");
            }
            noted = note_presence(&coordinator, runner_id).await.is_ok();
        }
        backoff.pause().await;
    }
}

/// Offers a link to calls for as long as it lives.
struct Offered<'a>(&'a Runners, Arc<Link>);

impl Drop for Offered<'_> {
    fn drop(&mut self) {
        self.0.links.send_modify(|links| links.retain(|_, link| !Arc::ptr_eq(link, &self.1)));
    }
}

async fn converse(
    coordinator: &Arc<Coordinator>,
    row: &RunnerRow,
    channel: &Channel,
    connected: &mut bool,
) -> Result<()> {
    let (runners, (orders, queue)) = (&coordinator.runners, mpsc::unbounded_channel());
    let mut commands = RunnerServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE);
    let mut events = commands.supervise(UnboundedReceiverStream::new(queue)).await?.into_inner();
    let Some(Event::Hello(hello)) = events.message().await?.and_then(|message| message.event) else { return Ok(()) };
    if (&hello.runner_id, &hello.tenant) != (&row.hello.runner_id, &row.hello.tenant) {
        fail!(Unavailable, "its address now belongs to {}", hello.runner_id);
    }
    let workspace = WorkspaceServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE);
    let link = Arc::new(Link {
        hello,
        commands,
        mcp: McpServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE),
        workspace,
        orders: orders.downgrade(),
    });
    // Before the list is read, so that no commit can fall between the list and the orders that follow it.
    runners.links.send_modify(|links| drop(links.insert(link.id().into(), link.clone())));
    let _offered = Offered(runners, link.clone());
    *connected = true;
    tracing::info!(runner_id = link.id(), tenant = link.hello.tenant, "a runner is connected");
    send_all_orders(coordinator, &link).await?;
    drop(note_presence(coordinator, link.id()));

    let ((failures, mut failure), mut storing) = (mpsc::channel(1), TaskTracker::new());
    loop {
        let message = tokio::select! {
            message = events.message() => message?,
            // A report that could not be stored comes again on the next connection.
            Some(error) = failure.recv() => {
                tokio::time::sleep(STORE_PAUSE).await;
                return Err(error);
            }
        };
        match message.map(|message| message.event) {
            Some(Some(Event::Report(report))) => {
                drop(storing.spawn(hear(coordinator, &link, report, failures.clone())))
            }
            Some(Some(Event::CaughtUp(_))) => {
                // On PostgreSQL a later transaction could overtake those of the reports.
                let (earlier, caught_up) = (std::mem::take(&mut storing), runners.caught_up.clone());
                earlier.close();
                tokio::spawn(async move { (earlier.wait().await, caught_up.send_replace(true)) });
            }
            Some(Some(Event::Resend(_))) if coordinator.store.is_shared() => coordinator.replica.doubt(),
            Some(_) => {}
            None => return Ok(()),
        }
    }
}

/// Queues the transaction at once, so that reports which arrive together share one.
fn hear(
    coordinator: &Arc<Coordinator>,
    link: &Arc<Link>,
    report: Report,
    failures: mpsc::Sender<Error>,
) -> impl Future<Output = ()> + use<> {
    let record = report.record.unwrap_or_default();
    let (task_id, link, reporter) = (record.task_id.clone(), link.clone(), link.clone());
    if record.ending.is_some() {
        crash_point("coordinator-before-ending-commit");
    }
    let stored = coordinator.transact(move |ledger| ledger.hear_runner(reporter.id(), record, report.output));
    async move {
        match stored.await {
            Ok(false) => {}
            Ok(true) => drop(Box::pin(link.commands.clone().delete(DeleteRequest { task_id })).await),
            Err(error) if error.reason == Reason::RecordUnreadable => {
                tracing::error!(task_id, %error, "dropping a report")
            }
            Err(error) => drop(failures.try_send(error)),
        }
    }
}
