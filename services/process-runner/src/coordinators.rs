//! The coordinators that are connected to this runner, and joining them when none is.

use std::{collections::BTreeMap, time::Duration};

use sidework_proto::{
    Error,
    runner::{JoinRequest, membership_service_client::MembershipServiceClient, supervise_response::Event},
};
use sidework_serving::Backoff;
use tokio::sync::{mpsc::UnboundedSender, watch};
use tonic::transport::Channel;

/// One `Supervise` stream. Zero is none in particular.
pub type StreamId = u64;

#[derive(Default)]
pub struct Coordinators {
    streams: parking_lot::Mutex<(StreamId, BTreeMap<StreamId, UnboundedSender<Event>>)>,
    pub any: watch::Sender<bool>,
}

impl Coordinators {
    pub fn add(&self, events: UnboundedSender<Event>) -> StreamId {
        let (last, streams) = &mut *self.streams.lock();
        *last += 1;
        streams.insert(*last, events);
        self.any.send_replace(true);
        *last
    }

    /// What it left undone falls to the others.
    pub fn remove(&self, stream: StreamId) {
        let (_, streams) = &mut *self.streams.lock();
        streams.remove(&stream);
        streams.values().for_each(|events| drop(events.send(Event::Resend(true))));
        self.any.send_replace(!streams.is_empty());
    }

    /// To `stream`, or else to the newest. With none it is not needed: a coordinator asks for everything when it connects.
    pub fn send(&self, stream: StreamId, event: Event) {
        let (_, streams) = &*self.streams.lock();
        if let Some(events) = streams.get(&stream).or(streams.values().next_back()) {
            let _ = events.send(event);
        }
    }

    /// Joins at the start, and again whenever it has been left alone, as a lost or removed runner is.
    pub async fn keep_joined(&self, channel: Channel, request: JoinRequest, ping: Duration) {
        let (mut client, mut any) = (MembershipServiceClient::new(channel), self.any.subscribe());
        loop {
            let (mut backoff, mut warn_at) = (Backoff::default(), tokio::time::Instant::now() + Duration::from_secs(2));
            while let Err(error) = client.join(request.clone()).await.map_err(Error::from) {
                if warn_at.elapsed() > Duration::ZERO {
                    tracing::warn!(%error, "cannot join a coordinator; trying on");
                    warn_at += Duration::from_secs(30);
                }
                backoff.pause().await;
            }
            if tokio::time::timeout(2 * ping, any.wait_for(|any| *any)).await.is_err() {
                tracing::warn!("joined, but no coordinator has connected; check runner.advertise and the firewall");
            }
            let _ = any.wait_for(|any| !any).await;
        }
    }
}
