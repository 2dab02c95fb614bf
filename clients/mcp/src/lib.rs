//! `sidework mcp`: sidework's tools for any MCP host, over stdio. It only translates; the tools are the server's.

mod bridge;
mod questions;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use rmcp::ServiceExt;
use sidework_client::{Client, call, id, time, v1::*};
use tokio::signal::unix::{SignalKind, signal};

use crate::bridge::{Bridge, Session};

/// Closes the session of a bridge that was killed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// Serves until the host hangs up, then closes the session. `opening` names it, or leaves that to this.
pub async fn serve(client: Client, mut opening: OpenSessionRequest, max_wait: Duration) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    if opening.session_id.is_empty() {
        opening.session_id = id::draw("mcp");
    }
    opening.idle_timeout = Some(time::to_wire(IDLE_TIMEOUT));
    let id = opening.session_id.clone();
    let opened = call!(client.sessions.open_session(opening)).await?;
    let reminder = (!opened.reminder.is_empty()).then_some((opened.reminder_id, opened.reminder));
    let session = Arc::new(Session {
        unsent: Default::default(),
        client: client.clone(),
        id: id.clone(),
        max_wait,
        reminder: reminder.into(),
    });

    let serve = async {
        let running = Bridge(session.clone()).serve(rmcp::transport::stdio()).await?;
        let peer = running.peer().clone();
        tokio::select! {
            quit = running.waiting() => drop(quit?),
            () = questions::relay(&session, &peer) => {}
        }
        anyhow::Ok(())
    };
    // An open stream is what keeps the session from counting as idle.
    let stay_present = async {
        let open = async |client: Client, request| client.sessions().watch_notifications(request).await;
        let patient = client.clone().with_patience(Duration::MAX);
        patient.resume(WatchNotificationsRequest { session_id: id.clone() }, open, |_, _| false).count().await;
        std::future::pending().await
    };
    let served = tokio::select! {
        served = serve => served,
        never = stay_present => never,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    };
    let client = client.with_patience(Duration::from_secs(2));
    // Whoever reopens the session did not ask for the timeout.
    let timeless =
        OpenSessionRequest { session_id: id.clone(), idle_timeout: Some(Default::default()), ..Default::default() };
    let _ = call!(client.sessions.open_session(timeless)).await;
    call!(client.sessions.close_session(CloseSessionRequest { session_id: id, grace: None })).await?;
    served
}
