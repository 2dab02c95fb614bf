//! A client for sidework's public API.
//!
//! The generated stubs are all there (`Client::tasks` and its siblings). On top of them it finds the local server,
//! makes request ids, retries safely, and resumes streams after a disconnect.

mod connect;
mod notifications;
mod tasks;

use std::time::Duration;

pub use connect::{Target, default_state_dir};
pub use sidework_proto::{DESCRIPTORS, Error, Reason, Result, env::inheritable as local_env, id, json, time, v1};
use sidework_proto::{transport::MAX_MESSAGE, v1::*};
use tokio::time::Instant;
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

pub type Connection = InterceptedService<Channel, Header>;

/// Says who is calling: a token, or the claim under which a worker acts.
#[derive(Clone)]
pub struct Header(Option<(&'static str, AsciiMetadataValue)>);

impl Interceptor for Header {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some((name, value)) = &self.0 {
            request.metadata_mut().insert(*name, value.clone());
        }
        Ok(request)
    }
}

/// Cheap to clone; clones share one connection.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    header: Header,
    patience: Duration,
    /// It is on TCP without TLS.
    plaintext: bool,
}

macro_rules! stubs {
    ($($name:ident: $module:ident::$stub:ident,)*) => {
        impl Client {$(
            pub fn $name(&self) -> $module::$stub<Connection> {
                $module::$stub::with_interceptor(self.channel.clone(), self.header.clone()).max_decoding_message_size(MAX_MESSAGE)
            }
        )*}
    };
}

stubs! {
    tasks: task_service_client::TaskServiceClient,
    sessions: session_service_client::SessionServiceClient,
    tools: tool_service_client::ToolServiceClient,
    agents: agent_service_client::AgentServiceClient,
    questions: question_service_client::QuestionServiceClient,
    workflows: workflow_service_client::WorkflowServiceClient,
    workers: worker_service_client::WorkerServiceClient,
    server: server_service_client::ServerServiceClient,
    admin: admin_service_client::AdminServiceClient,
}

/// Makes a call that is safe to repeat, repeating it while the server restarts:
/// `call!(client.tasks.get_task(request)).await`.
#[macro_export]
macro_rules! call {
    ($client:ident.$service:ident.$method:ident($request:expr)) => {{
        let (client, request) = ($client.clone(), $request);
        async move { client.retry(|| async { client.$service().$method(request.clone()).await }).await }
    }};
}

impl Client {
    pub fn new(channel: Channel) -> Client {
        Client { channel, header: Header(None), patience: Duration::from_secs(30), plaintext: false }
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Result<Client> {
        let value = value
            .parse()
            .map_err(|_| Reason::InvalidArgument.error(format_args!("the {name} header must be plain ASCII")))?;
        Ok(Client { header: Header(Some((name, value))), ..self.clone() })
    }

    /// How long the server may stay away before a call gives up. The default is 30 s.
    pub fn with_patience(self, patience: Duration) -> Client {
        Client { patience, ..self }
    }

    pub async fn retry<T, F>(&self, mut call: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut outage = self.outage();
        loop {
            match call().await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => outage.endure(status).await?,
            }
        }
    }

    pub fn outage(&self) -> Outage {
        Outage { patience: self.patience, plaintext: self.plaintext, began: None, last_failure: Instant::now() }
    }
}

/// Paces the tries of one call while the server is away.
pub struct Outage {
    patience: Duration,
    plaintext: bool,
    began: Option<Instant>,
    last_failure: Instant,
}

impl Outage {
    /// Pauses if trying again makes sense, and else gives the error back.
    pub async fn endure(&mut self, error: impl Into<Error>) -> Result<()> {
        let mut error: Error = error.into();
        // A try that lasted longer than its failure takes to show had got through, so this is a new outage.
        let was_silence = error.reason == Reason::StoreUnavailable || error.message.contains("timed out");
        let slowest_failure = Duration::from_secs(if was_silence { 90 } else { 15 });
        if std::mem::replace(&mut self.last_failure, Instant::now()).elapsed() > slowest_failure {
            self.began = None;
        }
        let lasted = self.began.get_or_insert_with(Instant::now).elapsed();
        if !(error.is_transient() || error.reason == Reason::WatchLagged) {
            return Err(error);
        } else if lasted >= self.patience {
            // A TLS server just hangs up on plain text, as one that is restarting does.
            if self.plaintext && error.is_of_the_connection() {
                error.message += "; if the server has TLS, give an https:// address or SIDEWORK_CA";
            }
            return Err(error);
        }
        tokio::time::sleep((lasted / 2).clamp(Duration::from_millis(2), Duration::from_millis(250))).await;
        Ok(())
    }
}
