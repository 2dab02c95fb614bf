//! The three ways in: the local socket, TCP with a token, and the subagent service's socket.

use std::{net::ToSocketAddrs, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use sidework_proto::Reason;
use sidework_serving::{Setup, server, unix_listener};
use sidework_settings::Server;
use subtle::ConstantTimeEq;
use tonic::{
    Request, Status,
    service::{InterceptorLayer, Routes},
    transport::server::TcpIncoming,
};

use crate::{
    Coordinator, api,
    caller::{Identity, Role},
};

/// Lets the reply to `Shutdown` leave before the process does.
const FAREWELL: Duration = Duration::from_millis(50);

/// `None` for the address `none`.
pub fn bind_tcp(settings: &Server) -> Result<Option<std::net::TcpListener>> {
    let address = &settings.listen;
    if address == "none" {
        return Ok(None);
    }
    let resolved = address
        .to_socket_addrs()
        .with_context(|| format!("server.listen: {address:?} is not a host:port address or \"none\""))?;
    let resolved: Vec<_> = resolved.collect();
    if !settings.private_network && resolved.iter().any(|address| !address.ip().is_loopback()) {
        bail!(
            "server.listen: {address} is beyond loopback, and the token would travel unencrypted; \
             set server.private_network = true if a mesh or a private network protects it"
        );
    }
    let listener = std::net::TcpListener::bind(&resolved[..]);
    listener.map(Some).with_context(|| format!("cannot listen on {address}; choose another address with --listen"))
}

pub(crate) async fn serve(
    coordinator: Arc<Coordinator>,
    setup: Setup,
    tcp: Option<std::net::TcpListener>,
) -> Result<()> {
    let bearer: Arc<str> =
        setup.state.lasting("token", || sidework_proto::id::unique() + &sidework_proto::id::unique())?.into();
    let (reporter, health) = tonic_health::server::health_reporter();
    sidework_serving::health(&reporter, api::SERVICES, false).await;
    let routes = sidework_serving::reflection(api::routes(&coordinator), api::SERVICES)?.into_axum_router();
    let guarded = |role: Role, token: Option<Arc<str>>| {
        let authenticate = move |mut request: Request<()>| {
            token.as_ref().map_or(Ok(()), |token| check_token(&request, token))?;
            request.extensions_mut().insert(Identity::local(role));
            Ok::<_, Status>(request)
        };
        // Health is added outside the layer, so that a probe needs no token.
        Routes::from(routes.clone().layer(InterceptorLayer::new(authenticate))).add_service(health.clone())
    };

    let internal = unix_listener(&setup.state.socket_of("coordinator")).await?;
    let internal = server().add_routes(guarded(Role::Service, None)).serve_with_incoming(internal);
    let local = unix_listener(&setup.state.join("sidework.sock")).await?;
    let local = server().add_routes(guarded(Role::Host, None)).serve_with_incoming(local);
    let remote = async {
        let Some(listener) = tcp else { return std::future::pending().await };
        listener.set_nonblocking(true)?;
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?).with_nodelay(Some(true));
        // Pings find a host that vanished without closing, so that its foreground tasks are not left waiting.
        let mut server = server().http2_keepalive_interval(Some(Duration::from_secs(30)));
        anyhow::Ok(server.add_routes(guarded(Role::Host, Some(bearer))).serve_with_incoming(incoming).await?)
    };
    let report_health = async {
        let (mut runner, mut workers) =
            (coordinator.runner.hello.subscribe(), coordinator.subagents.connections.subscribe());
        loop {
            let serving = runner.borrow_and_update().is_some() && *workers.borrow_and_update() > 0;
            sidework_serving::health(&reporter, api::SERVICES, serving).await;
            tokio::select! { _ = runner.changed() => {}, _ = workers.changed() => {} }
        }
    };
    (setup.ready)();
    tokio::select! {
        served = internal => served?,
        served = local => served?,
        served = remote => served?,
        () = report_health => {}
        () = async { coordinator.finished.notified().await; tokio::time::sleep(FAREWELL).await } => {}
    }
    Ok(())
}

fn check_token(request: &Request<()>, token: &str) -> sidework_proto::Result<()> {
    let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
    match header.and_then(|header| header.split_once(' ')) {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case("bearer") && given.trim().as_bytes().ct_eq(token.as_bytes()).into() =>
        {
            Ok(())
        }
        _ => Err(Reason::Unauthenticated
            .error("send `authorization: Bearer <token>` with the token that `sidework token` prints")),
    }
}
