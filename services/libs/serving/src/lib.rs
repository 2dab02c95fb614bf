//! What every service does to start and listen: the state folder, guarded sockets, health and reflection.

mod backoff;
mod cluster;

mod listen;
mod state;
pub mod topics;
pub mod traces;

pub use backoff::Backoff;
pub use cluster::{Cluster, Peer, read_pem};
pub use listen::{Internal, health, reflection, server, tcp_connections, unix_listener};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use sidework_crash::crash_point;
use sidework_settings::{LogFormat, Settings, Source};
pub use state::{RESTORATION, StateDir};

/// A server-streaming reply.
pub type Streamed<T> = futures::stream::BoxStream<'static, Result<T, tonic::Status>>;
pub type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

/// Wraps a handler's result for tonic.
pub fn reply<T>(result: sidework_proto::Result<T>) -> Reply<T> {
    Ok(tonic::Response::new(result?))
}

pub fn reply_stream<T>(
    stream: impl futures::Stream<Item = sidework_proto::Result<T>> + Send + 'static,
) -> Reply<Streamed<T>> {
    Ok(tonic::Response::new(Box::pin(futures::TryStreamExt::err_into(stream))))
}

/// Keeps work that may take a while off the one thread that serves every call.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> sidework_proto::Result<T> + Send + 'static,
) -> sidework_proto::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| sidework_proto::Reason::Internal.error(error))?
}

/// What the launcher hands a service.
pub struct Setup {
    pub state: StateDir,
    pub source: Source,
    pub settings: Settings,
    /// To be called once the service listens.
    pub ready: Box<dyn FnOnce() + Send>,
}

impl Setup {
    /// The store that belongs to one service.
    pub fn store(&self, service: &str) -> sidework_store::Location {
        let store = &self.settings.store;
        sidework_store::Location {
            name: service.into(),
            folder: self.state.path().into(),
            url: store.url.clone(),
            connections: store.connections.0 as usize,
        }
    }
}

/// Lifts the limit on open files to its ceiling, and returns the old one for commands to inherit.
pub fn raise_file_limit() -> nix::Result<(u64, u64)> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok((soft, hard))
}

/// Logs to stderr at the level that `SIDEWORK_LOG` names.
pub fn init_logging(format: LogFormat) {
    use tracing_subscriber::{filter::Targets, prelude::*};
    let level = std::env::var("SIDEWORK_LOG").ok().and_then(|level| level.parse().ok());
    let filter = Targets::new().with_target("sidework", level.unwrap_or(tracing::Level::INFO));
    // A full disk must not turn a log line into a panic.
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let layer = if format == LogFormat::Json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
    tracing_subscriber::registry().with(layer.with_filter(filter)).init();
}
