//! `sidework health`, for a container's health check.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use sidework_proto::{Error, transport::unix_channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

pub async fn check(state: &Path) -> Result<u8> {
    let sockets = ["coordinator", "runner", "subagent"].map(|service| (service, state.join(format!("{service}.sock"))));
    ensure!(sockets.iter().any(|(_, socket)| socket.exists()), "no service has run in {}", state.display());
    for (service, socket) in sockets.into_iter().filter(|(_, socket)| socket.exists()) {
        let (mut client, silent) =
            (HealthClient::new(unix_channel(socket)), || format!("the {service} does not answer"));
        let answer = tokio::time::timeout(Duration::from_secs(5), client.check(HealthCheckRequest::default())).await;
        let status = answer.with_context(silent)?.map_err(Error::from).with_context(silent)?.into_inner().status();
        ensure!(status == ServingStatus::Serving, "the {service} is waiting for the other services");
    }
    Ok(0)
}
