//! The ways in: the local socket, TCP with a token, and the internal addresses of the other services.

use std::{net::ToSocketAddrs, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use axum::{
    extract::Request,
    middleware::{Next, from_fn},
    response::Response,
};
use sidework_proto::{Reason, runner::membership_service_server::MembershipServiceServer};
use sidework_serving::{Peer, Setup, read_pem, server, tcp_connections, unix_listener};
use sidework_settings::Settings;
use tonic::{
    Status,
    service::Routes,
    transport::{self, ServerTlsConfig},
};

use crate::{
    Coordinator,
    access::{Identity, Role},
    api, observe,
};

/// Lets the reply to `Shutdown` leave before the process does.
const FAREWELL: Duration = Duration::from_millis(50);

/// The public address. `None` for `none`.
pub fn bind_tcp(settings: &sidework_settings::Server) -> Result<Option<std::net::TcpListener>> {
    let protected = settings.private_network || !settings.tls_cert.is_empty();
    let advice =
        "the token would travel unencrypted; set server.tls_cert and server.tls_key, or server.private_network = true";
    (settings.listen != "none").then(|| bind("server.listen", &settings.listen, protected, advice)).transpose()
}

fn bind(setting: &str, address: &str, protected: bool, advice: &str) -> Result<std::net::TcpListener> {
    let resolved =
        address.to_socket_addrs().with_context(|| format!("{setting}: {address:?} is not a host:port address"))?;
    let resolved: Vec<_> = resolved.collect();
    if !protected && resolved.iter().any(|address| !address.ip().is_loopback()) {
        bail!("{setting}: {address} is beyond loopback, and {advice} if a mesh or a private network protects it");
    }
    std::net::TcpListener::bind(&resolved[..])
        .with_context(|| format!("cannot listen on {address}; choose another {setting}"))
}

fn public_server(settings: &Settings) -> Result<transport::Server> {
    // Pings find a host that vanished without closing, so that its foreground tasks are not left waiting.
    let server = server().http2_keepalive_interval(Some(Duration::from_secs(30)));
    let (certificate, key) = (&settings.server.tls_cert, &settings.server.tls_key);
    if certificate.is_empty() {
        return Ok(server);
    }
    let identity =
        transport::Identity::from_pem(read_pem("server.tls_cert", certificate)?, read_pem("server.tls_key", key)?);
    let tls = ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(10));
    server.tls_config(tls).context("server.tls_cert and server.tls_key are not a certificate and its key")
}

#[derive(Clone, Copy)]
enum Door {
    Socket,
    Public,
    Internal,
}

async fn admit(coordinator: Arc<Coordinator>, door: Door, mut request: Request, next: Next) -> Response {
    let identity = match door {
        Door::Socket => Ok(Identity::built_in(Role::Owner)),
        Door::Public => {
            let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
            coordinator.authenticate(header).await
        }
        Door::Internal if Peer::Subagent.made(request.extensions()) => Ok(Identity::built_in(Role::Service)),
        Door::Internal => Err(Reason::NotPermitted.error("only the subagent service may call this address")),
    };
    match identity {
        Ok(identity) => {
            request.extensions_mut().insert(identity);
            next.run(request).await
        }
        Err(error) => {
            observe::call_answered("authenticate", std::time::Instant::now(), Some(&error));
            Status::from(error).into_http()
        }
    }
}

pub(crate) async fn serve(
    coordinator: Arc<Coordinator>,
    setup: Setup,
    tcp: Option<std::net::TcpListener>,
) -> Result<()> {
    let settings = &coordinator.settings;
    let (reporter, health) = tonic_health::server::health_reporter();
    sidework_serving::health(&reporter, api::SERVICES, false).await;
    let routes = sidework_serving::reflection(api::routes(&coordinator), api::SERVICES).into_axum_router();
    let guarded = |door: Door| {
        let coordinator = coordinator.clone();
        let guard = from_fn(move |request, next| admit(coordinator.clone(), door, request, next));
        // Health is added outside the layer, so that a probe needs no token.
        Routes::from(routes.clone().layer(guard)).add_service(health.clone())
    };
    let for_services = guarded(Door::Internal).add_service(MembershipServiceServer::from_arc(coordinator.clone()));

    let mut servers = tokio::task::JoinSet::new();
    if let Some(listener) = tcp {
        servers.spawn(
            public_server(settings)?.add_routes(guarded(Door::Public)).serve_with_incoming(tcp_connections(listener)?),
        );
    }
    if !settings.cluster.listen.is_empty() {
        let (mut server, listener) = coordinator.cluster.listen("cluster.listen", &settings.cluster.listen)?;
        tracing::info!(cluster = %listener.local_addr()?, "serving the other services");
        servers.spawn(server.add_routes(for_services.clone()).serve_with_incoming(tcp_connections(listener)?));
    }
    if !settings.metrics.listen.is_empty() {
        let protected = settings.metrics.private_network || settings.server.private_network;
        let advice = "anybody there could read the metrics; set metrics.private_network = true";
        observe::serve_metrics(&coordinator, bind("metrics.listen", &settings.metrics.listen, protected, advice)?)?;
    }
    for (socket, routes) in [
        (setup.state.socket_of("coordinator"), for_services),
        (setup.state.join("sidework.sock"), guarded(Door::Socket)),
    ] {
        servers.spawn(server().add_routes(routes).serve_with_incoming(unix_listener(&socket).await?));
    }

    let report_health = async {
        let (mut runners, mut workers) =
            (coordinator.runners.links.subscribe(), coordinator.subagents.connections.subscribe());
        let mut caught_up = coordinator.runners.caught_up.subscribe();
        loop {
            let has_runner = !runners.borrow_and_update().is_empty() & *caught_up.borrow_and_update();
            let whole = has_runner & (*workers.borrow_and_update() > 0);
            // A replica must be ready before the others can find it, and a worker talks to only one.
            sidework_serving::health(&reporter, api::SERVICES, whole || !settings.cluster.subagents.is_empty()).await;
            tokio::select! { _ = runners.changed() => {}, _ = caught_up.changed() => {}, _ = workers.changed() => {} }
        }
    };
    (setup.ready)();
    tokio::select! {
        Some(served) = servers.join_next() => served??,
        () = report_health => {}
        () = async { coordinator.finished.notified().await; tokio::time::sleep(FAREWELL).await } => {}
    }
    Ok(())
}
