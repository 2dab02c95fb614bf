//! gRPC servers with health and reflection, on sockets that only their own user can reach and on TCP.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, TryStreamExt};
use sidework_proto::{Reason, transport};
use tokio::{
    net::{TcpStream, UnixListener, UnixStream},
    sync::watch,
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    Request, Status,
    service::{InterceptorLayer, Routes},
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::ServiceExt;

use crate::{Peer, Setup};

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
    let trusted = move |stream: &UnixStream| stream.peer_cred().is_ok_and(|peer| [0, own].contains(&peer.uid()));
    Ok(patiently(UnixListenerStream::new(listener)).try_filter(move |stream| std::future::ready(trusted(stream))))
}

pub fn tcp_connections(listener: std::net::TcpListener) -> Result<impl Stream<Item = io::Result<TcpStream>>> {
    listener.set_nonblocking(true)?;
    Ok(patiently(TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?).with_nodelay(Some(true))))
}

/// A failure means no descriptors, most likely. The connection stays queued, so it must not be spun on.
fn patiently<T>(accepted: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = io::Result<T>> {
    accepted.filter_map(|accepted| async move {
        if let Err(error) = &accepted {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        accepted.ok().map(Ok)
    })
}

/// Adds reflection, v1 and v1alpha, listing `services`. Its index takes megabytes, so each call makes its own.
pub fn reflection(routes: Routes, services: &'static [&'static str]) -> Routes {
    let reflect = tower::service_fn(move |call: http::Request<_>| {
        let builder = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(sidework_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            services.iter().fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let made = "the descriptors were made by the build";
        let routes = match call.uri().path().contains("v1alpha") {
            true => Routes::new(builder().build_v1alpha().expect(made)),
            false => Routes::new(builder().build_v1().expect(made)),
        };
        routes.into_axum_router().oneshot(call)
    });
    let router = ["v1", "v1alpha"].iter().fold(routes.into_axum_router(), |router, version| {
        router.route_service(&format!("/grpc.reflection.{version}.ServerReflection/{{*call}}"), reflect)
    });
    router.into()
}

/// Health for the server as a whole and for each of `services`.
pub async fn health(reporter: &HealthReporter, services: &[&str], serving: bool) {
    let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in services.iter().chain([&""]) {
        reporter.set_service_status(name, status).await;
    }
}

/// What the runner and the subagent service serve, to coordinators alone.
pub struct Internal {
    pub routes: Routes,
    pub services: &'static [&'static str],
    /// From `Cluster::listen`, if the coordinators are elsewhere.
    pub tcp: Option<(Server, std::net::TcpListener)>,
    pub serving: watch::Receiver<bool>,
}

impl Internal {
    /// `listening` starts once calls can come in. Neither it nor this ever ends, except in failure.
    pub async fn serve(mut self, setup: Setup, service: &str, listening: impl Future<Output = ()>) -> Result<()> {
        let (reporter, health_service) = tonic_health::server::health_reporter();
        health(&reporter, self.services, false).await;
        let routes = reflection(self.routes, self.services).add_service(health_service);
        let local = server()
            .add_routes(routes.clone())
            .serve_with_incoming(unix_listener(&setup.state.socket_of(service)).await?);
        let remote = async {
            let Some((server, listener)) = self.tcp else { return std::future::pending().await };
            let guard = |call: Request<()>| match Peer::Coordinator.made(call.extensions()) {
                true => Ok(call),
                false => Err(Status::from(Reason::NotPermitted.error("only a coordinator may call this service"))),
            };
            let routes = Routes::from(routes.into_axum_router().layer(InterceptorLayer::new(guard)));
            anyhow::Ok({ server }.add_routes(routes).serve_with_incoming(tcp_connections(listener)?).await?)
        };
        let report_health = async {
            loop {
                let serving = *self.serving.borrow_and_update();
                health(&reporter, self.services, serving).await;
                if self.serving.changed().await.is_err() {
                    return std::future::pending().await;
                }
            }
        };
        (setup.ready)();
        tokio::select! {
            served = local => Ok(served?),
            served = remote => served,
            () = report_health => Ok(()),
            () = listening => Ok(()),
        }
    }
}
