//! What this service stores, as JSON: one document for each agent (its pin) or run, and one append-only log.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::Stream;
use serde::{Serialize, de::DeserializeOwned};
use sidework_proto::{Reason, Result};
use sidework_serving::topics::Topics;
use sidework_store::{Hint, Location, Store, Tx, args};
use tokio::sync::mpsc;

/// A released migration is never edited; a change is a new one at the end.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE documents (id TEXT PRIMARY KEY, body TEXT NOT NULL);
    CREATE TABLE entries (
        id TEXT NOT NULL,
        position BIGINT NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (id, position)
    );
"];

/// Telling other replicas costs a commit, and serves only those who follow a log from there.
const HINT_PAUSE: Duration = Duration::from_millis(100);

pub struct Records {
    store: Store,
    /// By id: the log has grown, or this is the reply being written.
    live: Arc<Topics<String>>,
    /// Takes the id of each log that has grown, if there can be other replicas to tell.
    grown: Option<mpsc::UnboundedSender<String>>,
}

pub enum Update<T> {
    Entry(i64, T),
    Draft(String),
}

fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("stored types have only string keys")
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| Reason::RecordUnreadable.error(error))
}

fn put(tx: &mut Tx, id: &str, body: &str) -> Result<()> {
    tx.execute(
        "INSERT INTO documents (id, body) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET body = $2",
        args![id, body],
    )
    .map(drop)
}

/// Of two workers that both believe a task theirs, only one can write each step. The other begins again from what
/// is stored, and learns then if its claim is over.
fn insert(tx: &mut Tx, id: &str, after: i64, bodies: &[String]) -> Result<()> {
    let sql = "INSERT INTO entries (id, position, body) SELECT id, $2, $3 FROM documents WHERE id = $1 ON CONFLICT DO NOTHING";
    for (position, body) in (after + 1..).zip(bodies) {
        if tx.execute(sql, args![id, position, body])? == 0 {
            sidework_proto::fail!(StoreUnavailable, "another worker has written to {id}");
        }
    }
    Ok(())
}

/// The queue holds one pause's worth of ids, since no log grows while the store is away.
async fn tell_replicas(store: Store, mut untold: mpsc::UnboundedReceiver<String>) {
    let mut batch = Vec::new();
    while untold.recv_many(&mut batch, usize::MAX).await > 0 {
        let ids: HashSet<String> = batch.drain(..).collect();
        let told = store.transact(move |tx| {
            ids.into_iter().for_each(|id| tx.hint(|| id));
            Ok(())
        });
        let _ = tokio::join!(told, tokio::time::sleep(HINT_PAUSE));
    }
}

impl Records {
    pub async fn open(location: Location) -> Result<Records> {
        let mut records =
            Records { store: Store::open(location, MIGRATIONS).await?, live: Arc::default(), grown: None };
        if let (Some(mut hints), live) = (records.store.hints()?, records.live.clone()) {
            let (grown, untold) = mpsc::unbounded_channel();
            records.grown = Some(grown);
            tokio::spawn(tell_replicas(records.store.clone(), untold));
            tokio::spawn(async move {
                while let Some(hint) = hints.recv().await {
                    let grown = if let Hint::Told(id) = hint { vec![id] } else { live.names() };
                    grown.iter().for_each(|id| live.modify(id, |_| {}));
                }
            });
        }
        Ok(records)
    }

    /// Stores a document with the start of its log, in place of any earlier one.
    pub async fn create<T: Serialize>(&self, id: &str, document: &impl Serialize, entries: &[T]) -> Result<()> {
        let (id, body, entries) = (id.to_owned(), encode(document), entries.iter().map(encode).collect::<Vec<_>>());
        let create = move |tx: &mut Tx| {
            tx.execute("DELETE FROM entries WHERE id = $1", args![&id])?;
            put(tx, &id, &body).and_then(|()| insert(tx, &id, 0, &entries))
        };
        self.store.transact(create).await
    }

    pub async fn save(&self, id: &str, document: &impl Serialize) -> Result<()> {
        let (id, body) = (id.to_owned(), encode(document));
        self.store.transact(move |tx| put(tx, &id, &body)).await
    }

    pub async fn document<T: DeserializeOwned>(&self, id: &str) -> Result<Option<T>> {
        let id = id.to_owned();
        let row =
            self.store.transact(move |tx| tx.first("SELECT body FROM documents WHERE id = $1", args![&id])).await?;
        row.map(|row| decode(row.bytes(0)?)).transpose()
    }

    pub async fn forget(&self, id: String) -> Result<()> {
        let forget = move |tx: &mut Tx| {
            tx.execute("DELETE FROM entries WHERE id = $1", args![&id])?;
            tx.execute("DELETE FROM documents WHERE id = $1", args![&id]).map(drop)
        };
        self.store.transact(forget).await
    }

    /// Adds entries after position `after`. They are queued at once, and on disk when the future is done.
    pub fn append<T: Serialize>(
        &self,
        id: &str,
        after: i64,
        entries: &[T],
    ) -> impl Future<Output = Result<()>> + use<T> {
        let (id, bodies, live) = (id.to_owned(), entries.iter().map(encode).collect::<Vec<_>>(), self.live.clone());
        let grown = self.grown.clone();
        self.store.transact(move |tx| {
            insert(tx, &id, after, &bodies)?;
            tx.after_sync(move || {
                live.publish(&id, String::new);
                let _ = grown.map(|grown| grown.send(id));
            });
            Ok(())
        })
    }

    /// Up to `limit` entries after position `after`, each with its position. A damaged one is an error in its place.
    pub async fn entries<T: DeserializeOwned>(
        &self,
        id: &str,
        after: i64,
        limit: i64,
    ) -> Result<Vec<(i64, Result<T>)>> {
        let (id, sql) = (
            id.to_owned(),
            "SELECT position, body FROM entries WHERE id = $1 AND position > $2 ORDER BY position LIMIT $3",
        );
        let rows = self.store.transact(move |tx| tx.query(sql, args![&id, after, limit])).await?;
        rows.iter().map(|row| Ok((row.int(0)?, row.bytes(1).and_then(decode)))).collect()
    }

    /// Shows followers more of a reply that is not stored yet.
    pub fn extend_draft(&self, id: &str, whole: &str) {
        self.live.modify(id, |draft| {
            if !whole.starts_with(draft.as_str()) {
                draft.clear();
            }
            draft.push_str(&whole[draft.len()..]);
        });
    }

    /// The log after position `after`, and with `follow` all that comes later.
    pub fn read<'a, T: DeserializeOwned + 'a>(
        &'a self,
        id: &'a str,
        mut after: i64,
        follow: bool,
    ) -> impl Stream<Item = Result<Update<T>>> + 'a {
        async_stream::try_stream! {
            let mut live = self.live.subscribe(id);
            let mut shown = String::new();
            loop {
                let draft = live.receiver.borrow_and_update().clone();
                let page = self.entries(id, after, 64).await?;
                if page.is_empty() {
                    if !follow {
                        break;
                    }
                    let fresh = draft.strip_prefix(&shown).unwrap_or(&draft).to_owned();
                    shown = draft;
                    if !fresh.is_empty() {
                        yield Update::Draft(fresh);
                    }
                    live.changed().await;
                }
                for (position, entry) in page {
                    after = position;
                    yield Update::Entry(position, entry?);
                }
            }
        }
    }
}
