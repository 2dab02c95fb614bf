//! Transactions that run unchanged on SQLite and PostgreSQL.
//!
//! A transaction is one function, run on a store thread and answered only once it is on disk, so nothing that a
//! caller has seen can be lost. SQLite runs them one by one and groups their commits. PostgreSQL runs several at
//! once, here and in other replicas, so one that reads in order to write must `lock` first.

mod hints;
mod postgres;
mod sql;
mod sqlite;
mod syncer;
mod worker;

use std::{
    path::PathBuf,
    sync::{Arc, mpsc},
    time::Duration,
};

pub use hints::Hint;
use parking_lot::Mutex;
use sidework_proto::{Reason, Result};
pub use sql::{Param, Row};
pub use sqlite::copy as copy_sqlite;
use tokio::sync::{mpsc::UnboundedReceiver, oneshot};
pub use worker::Tx;
use worker::{Database, Job};

use crate::{hints::Replicas, postgres::Postgres, sqlite::Sqlite};

/// A database that has frozen must not hang its callers.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(60);

/// The file `<name>.db` in `folder`, or with a URL the schema `sidework_<name>`.
pub struct Location {
    pub name: String,
    pub folder: PathBuf,
    pub url: String,
    pub connections: usize,
}

#[derive(Clone)]
pub struct Store {
    jobs: mpsc::Sender<Job>,
    replicas: Option<Replicas>,
}

impl Store {
    /// Opens the store and applies the `migrations` that it has not had. Their number is its format version,
    /// so the list only ever grows.
    pub async fn open(location: Location, migrations: &'static [&'static str]) -> Result<Store> {
        let Location { name, folder, url, connections } = location;
        let (jobs, queue) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        let serve = |database: Box<dyn Database + Send>| {
            let (name, queue) = (name.clone(), queue.clone());
            spawn("store", move || worker::run(&name, database, &queue))
        };
        let mut replicas = None;
        if url.is_empty() {
            serve(Box::new(Sqlite::open(&folder.join(format!("{name}.db")))?))?;
        } else {
            let server = postgres::Server::new(&url, format!("sidework_{name}"))?;
            let replicas = replicas.insert(Replicas::start(server.clone())?);
            for _ in 0..connections {
                serve(Box::new(Postgres::new(server.clone(), replicas.clone())))?;
            }
        }
        let store = Store { jobs, replicas };
        store.transact(move |tx| migrate(tx, migrations)).await?;
        Ok(store)
    }

    /// Whether other processes may be using it too.
    pub fn is_shared(&self) -> bool {
        self.replicas.is_some()
    }

    /// What other replicas pass to `Tx::hint`. `None` if there can be no others.
    pub fn hints(&self) -> Result<Option<UnboundedReceiver<Hint>>> {
        self.replicas.as_ref().map(Replicas::listen).transpose()
    }

    /// Queues `work` at once: it runs whether or not the future is awaited. An error undoes all that it did.
    pub fn transact<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tx) -> Result<T> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move |tx: Result<&mut Tx>| {
            let result = tx.and_then(work);
            let succeeded = result.is_ok();
            let finish = move |commit: Result<()>| drop(answer.send(result.and_then(|value| commit.map(|()| value))));
            (succeeded, Box::new(finish))
        }));
        let shared = self.is_shared();
        async move {
            let deadline = shared.then(|| Box::pin(tokio::time::sleep(LONGEST_TRANSACTION)));
            tokio::select! {
                biased;
                answer = answered => answer.map_err(|_| {
                    Reason::Internal.error("a transaction failed unexpectedly; the server's log has the cause")
                })?,
                Some(()) = async { deadline?.await; Some(()) } => {
                    Err(Reason::StoreUnavailable.error("PostgreSQL is not answering; try again with the same request_id"))
                }
            }
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(|error| Reason::Internal.error(error))
}

fn migrate(tx: &mut Tx, migrations: &[&str]) -> Result<()> {
    tx.lock("format")?;
    tx.database.prepare_schema()?;
    tx.script("CREATE TABLE IF NOT EXISTS format (version BIGINT NOT NULL)")?;
    let version = tx.int("SELECT coalesce(max(version), 0) FROM format", &[])?;
    let Some(pending) = migrations.get(version as usize..) else {
        sidework_proto::fail!(
            RecordUnreadable,
            "the store has format {version} and this sidework knows only up to {}; run a newer sidework",
            migrations.len()
        )
    };
    for (migration, version) in pending.iter().zip(version + 1..) {
        tx.script(migration)?;
        tx.execute("INSERT INTO format (version) VALUES ($1)", &[version.into()])?;
    }
    Ok(())
}
