//! gRPC servers with health and reflection, on sockets that only their own user can reach.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt};
use sidework_proto::transport;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{service::Routes, transport::Server};
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::Setup;

pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(transport::STREAM_WINDOW)
        .initial_connection_window_size(transport::CONNECTION_WINDOW)
        .max_frame_size(transport::MAX_FRAME)
        // A host may hold a wait open for each of thousands of tasks, and cancel them all at once.
        .max_concurrent_streams(100_000)
        .http2_max_pending_accept_reset_streams(Some(100_000))
}

/// Connections from this user or root. The caller must hold the lock for the socket's role.
pub async fn unix_listener(path: &Path) -> Result<impl Stream<Item = io::Result<UnixStream>> + use<>> {
    let _ = fs::remove_file(path);
    let listener = transport::with_short_path(path, async |short| UnixListener::bind(short))
        .await
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    let own = nix::unistd::geteuid().as_raw();
    Ok(UnixListenerStream::new(listener).filter_map(move |accepted| async move {
        match accepted {
            Ok(stream) => stream.peer_cred().is_ok_and(|peer| [0, own].contains(&peer.uid())).then_some(Ok(stream)),
            Err(error) => {
                // Out of descriptors, most likely: the connection stays queued, so do not spin on it.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(50)).await;
                None
            }
        }
    }))
}

/// Adds reflection, v1 and v1alpha, listing `services`.
pub fn reflection(routes: Routes, services: &[&str]) -> Result<Routes> {
    let builder = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sidework_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        services.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    Ok(routes.add_service(builder().build_v1()?).add_service(builder().build_v1alpha()?))
}

/// Health for the server as a whole and for each of `services`.
pub async fn health(reporter: &HealthReporter, services: &[&str], serving: bool) {
    let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in services.iter().chain([&""]) {
        reporter.set_service_status(name, status).await;
    }
}

/// Serves `routes` on the internal socket of `role` for ever.
pub async fn serve_internal(setup: Setup, role: &str, routes: Routes, services: &[&str]) -> Result<()> {
    let (reporter, health_service) = tonic_health::server::health_reporter();
    health(&reporter, services, true).await;
    let routes = reflection(routes, services)?.add_service(health_service);
    let incoming = unix_listener(&setup.state.socket_of(role)).await?;
    (setup.ready)();
    Ok(server().add_routes(routes).serve_with_incoming(incoming).await?)
}
