//! Receiving a session's notifications.

use futures::TryStreamExt;
use sidework_proto::{Error, v1::*};

use crate::{Client, call};

impl Client {
    /// Gives each notification to `handle`, and acknowledges it only once that has succeeded. It runs until
    /// `handle` fails or the server stays away.
    pub async fn handle_notifications<E: From<Error>>(
        &self,
        session_id: &str,
        mut handle: impl AsyncFnMut(Notification) -> Result<(), E>,
    ) -> Result<(), E> {
        let request = WatchNotificationsRequest { session_id: session_id.into() };
        let mut batches = Box::pin(self.resume(
            request,
            async |client, request| client.sessions().watch_notifications(request).await,
            |_, _| false,
        ));
        while batches.try_next().await?.is_some() {
            // The stream is only the wake-up: while `handle` was busy, a wait may have taken what it offered.
            loop {
                let listed = call!(
                    self.sessions
                        .list_notifications(ListNotificationsRequest { session_id: session_id.into(), limit: 1 })
                )
                .await?;
                let Some(next) = listed.notifications.into_iter().next() else { break };
                let ids = vec![next.id.clone()];
                handle(next).await?;
                call!(self.sessions.ack_notifications(AckNotificationsRequest { session_id: session_id.into(), ids }))
                    .await?;
            }
        }
        Ok(())
    }
}
