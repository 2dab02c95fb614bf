//! Calls to the other services, which are repeated while one of them restarts.

use std::time::Duration;

use sidework_proto::{
    Reason, Result, subagent::subagent_service_client::SubagentServiceClient, transport::MAX_MESSAGE,
};
use sidework_serving::Backoff;
use tokio::sync::watch;
use tonic::{Response, Status, transport::Channel};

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

pub fn unreachable(service: &str) -> sidework_proto::Error {
    Reason::Unavailable
        .error(format_args!("the {service} is not answering; try again, and see the server's log if it lasts"))
}

/// `ask_runner!(coordinator, runner_id, commands.view(request), patience)`: `ask` with that runner's link at each try.
macro_rules! ask_runner {
    ($coordinator:expr, $runner_id:expr, $client:ident.$call:ident($request:expr), $patience:expr) => {{
        let (runners, runner_id, request): (_, &str, _) = (&$coordinator.runners, $runner_id, $request);
        let call =
            || Box::pin(async { runners.await_link(runner_id).await.$client.clone().$call(request.clone()).await });
        $crate::peers::ask("runner", $patience, call).await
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
    pub fn new(channel: Channel) -> Subagents {
        let client = SubagentServiceClient::new(channel);
        Subagents { client: client.max_decoding_message_size(MAX_MESSAGE), connections: watch::Sender::new(0) }
    }
}
