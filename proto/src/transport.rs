//! How connections are made, the same for services and clients.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

/// Room for a 16 MiB prompt or script with all that goes around it.
pub const MAX_MESSAGE: usize = 64 << 20;
/// A reader that stalls holds this much, and never the whole connection's window.
pub const STREAM_WINDOW: u32 = 2 << 20;
pub const CONNECTION_WINDOW: u32 = 1 << 30;
pub const MAX_FRAME: u32 = 256 << 10;

/// A file that marks a state folder as last used by `sidework serve SERVICE`, so that no client starts a server there.
pub const SINGLE_SERVICE: &str = "single-service";

/// Calls `with` with a name for `socket` that fits `sun_path`, however long the real one is.
pub async fn with_short_path<T, F>(socket: &Path, with: impl FnOnce(PathBuf) -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let (Some(folder), Some(name)) = (socket.parent(), socket.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder = File::open(folder)?;
    with(Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name)).await
}

pub async fn connect_unix(socket: &Path) -> io::Result<UnixStream> {
    with_short_path(socket, UnixStream::connect).await
}

pub fn tuned(endpoint: Endpoint) -> Endpoint {
    endpoint
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
}

/// Connects at the first call, and again at the first call after a break.
pub fn unix_channel(socket: PathBuf) -> Channel {
    unix_channel_from(tuned, None, socket)
}

/// The same, with other tuning and beginning with a connection that is already there.
pub fn unix_channel_from(tune: fn(Endpoint) -> Endpoint, mut first: Option<UnixStream>, socket: PathBuf) -> Channel {
    tune(Endpoint::from_static("http://localhost")).connect_with_connector_lazy(tower::service_fn(move |_| {
        let (first, socket) = (first.take(), socket.clone());
        async move {
            match first {
                Some(first) => Ok(first),
                None => connect_unix(&socket).await,
            }
            .map(TokioIo::new)
        }
    }))
}
