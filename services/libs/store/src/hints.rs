//! Wake-ups between replicas, over LISTEN and NOTIFY. One only says what to read again.
//!
//! They are sent in batches after their commits, because a NOTIFY inside a transaction makes PostgreSQL take
//! every commit in turn. A replica that dies in between loses some, which the others must allow for.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use postgres::{Client, fallible_iterator::FallibleIterator};
use sidework_proto::Result;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::postgres::{RECONNECT_PAUSE, Server};

/// PostgreSQL refuses a payload of 8,000 bytes, and no hint is longer than the difference.
const BATCH_BYTES: usize = 5000;
const LONGEST_HINT: usize = 2500;
/// Between batches, so that a busy replica sends few large ones.
const GATHER: Duration = Duration::from_millis(2);
/// On the wire: everyone, the sender too, must read everything again.
const DOUBT: &str = "?";

#[derive(Debug, PartialEq)]
pub enum Hint {
    Told(String),
    /// Anything may have changed unannounced. This is also the first hint.
    Missed,
}

#[derive(Clone)]
pub(crate) struct Replicas {
    server: Arc<Server>,
    origin: String,
    outbox: mpsc::Sender<String>,
}

impl Replicas {
    pub fn start(server: Arc<Server>) -> Result<Replicas> {
        let ((outbox, queue), origin) = (mpsc::channel(), sidework_proto::id::draw("origin"));
        let replicas = Replicas { server: server.clone(), origin: origin.clone(), outbox };
        // This replica's predecessor may have died with hints unsent.
        replicas.doubt();
        crate::spawn("store-notify", move || announce(&server, &origin, &queue)).map(|()| replicas)
    }

    pub fn tell(&self, mut hint: String) {
        hint.truncate(hint.floor_char_boundary(LONGEST_HINT));
        let _ = self.outbox.send(hint.replace(['\n', '\0'], " "));
    }

    pub fn doubt(&self) {
        self.tell(DOUBT.into());
    }

    pub fn listen(&self) -> Result<UnboundedReceiver<Hint>> {
        let ((sender, receiver), server, origin) = (unbounded_channel(), self.server.clone(), self.origin.clone());
        let listen = move || {
            while !sender.is_closed() {
                if let Ok(mut client) = server.connect() {
                    let error = receive(&mut client, &server.schema, &origin, &sender).err();
                    tracing::warn!(error = error.map(tracing::field::display), "lost the connection to PostgreSQL");
                }
                std::thread::sleep(RECONNECT_PAUSE);
            }
        };
        crate::spawn("store-listen", listen).map(|()| receiver)
    }
}

fn announce(server: &Server, origin: &str, queue: &mpsc::Receiver<String>) {
    let mut connection: Option<Client> = None;
    while let Ok(first) = queue.recv() {
        let mut payload = format!("{origin}\n{first}");
        while let Some(hint) = (payload.len() < BATCH_BYTES).then(|| queue.try_recv().ok()).flatten() {
            payload.extend(["\n", &hint]);
        }
        while notify(server, &mut connection, &payload).is_err() {
            // One doubt stands for all that piles up meanwhile.
            queue.try_iter().for_each(drop);
            (connection, payload) = (None, format!("{origin}\n{DOUBT}"));
            std::thread::sleep(RECONNECT_PAUSE);
        }
        if payload.len() < BATCH_BYTES {
            std::thread::sleep(GATHER);
        }
    }
}

fn notify(server: &Server, connection: &mut Option<Client>, payload: &str) -> Result<(), postgres::Error> {
    let client = match connection {
        Some(client) => client,
        none => none.insert(server.connect()?),
    };
    let text = postgres::types::Type::TEXT;
    client.query_typed("SELECT pg_notify($1, $2)", &[(&server.schema, text.clone()), (&payload, text)]).map(drop)
}

fn receive(
    client: &mut Client,
    channel: &str,
    origin: &str,
    hints: &UnboundedSender<Hint>,
) -> Result<(), postgres::Error> {
    client.batch_execute(&format!("LISTEN \"{channel}\""))?;
    let _ = hints.send(Hint::Missed);
    client.notifications().blocking_iter().for_each(|notification| {
        let mut lines = notification.payload().split('\n');
        let own = lines.next() == Some(origin);
        for line in lines.filter(|line| !own || *line == DOUBT) {
            let _ = hints.send(if line == DOUBT { Hint::Missed } else { Hint::Told(line.into()) });
        }
        Ok(())
    })
}
