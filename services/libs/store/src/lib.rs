//! Transactions that run unchanged on SQLite and PostgreSQL.
//!
//! A transaction is one function. The store's thread runs those that are waiting as one commit, syncs it,
//! and only then answers, so nothing that a caller has seen can be lost.

mod postgres;
mod sql;
mod sqlite;
mod syncer;
mod worker;

use std::{path::PathBuf, sync::mpsc};

use sidework_proto::{Reason, Result};
pub use sql::{Param, Row};
use tokio::sync::oneshot;
pub use worker::Tx;
use worker::{Database, Job};

pub enum Location {
    Sqlite(PathBuf),
    Postgres { url: String, schema: String },
}

impl Location {
    /// `<name>.db` in `folder`, or with a URL the schema `sidework_<name>`.
    pub fn choose(url: &str, folder: &std::path::Path, name: &str) -> Location {
        match url {
            "" => Location::Sqlite(folder.join(format!("{name}.db"))),
            url => Location::Postgres { url: url.into(), schema: format!("sidework_{name}") },
        }
    }
}

#[derive(Clone)]
pub struct Store(mpsc::Sender<Job>);

impl Store {
    /// Opens the store and applies the `migrations` that it has not had. Their number is its format version,
    /// so the list only ever grows.
    pub async fn open(location: Location, migrations: &'static [&'static str]) -> Result<Store> {
        let (jobs, queue) = mpsc::channel();
        let (opened, outcome) = oneshot::channel();
        let thread = std::thread::Builder::new().name("store".into()).spawn(move || {
            let database: Result<Box<dyn Database>> = match location {
                Location::Sqlite(path) => sqlite::Sqlite::open(&path).map(|database| Box::new(database) as _),
                Location::Postgres { url, schema } => {
                    postgres::Postgres::open(url, schema).map(|database| Box::new(database) as _)
                }
            };
            let _ = opened.send(database.as_ref().map(drop).map_err(Clone::clone));
            if let Ok(database) = database {
                worker::run(database, queue);
            }
        });
        thread.map_err(|error| Reason::Internal.error(error))?;
        outcome.await.map_err(|error| Reason::Internal.error(error))??;
        let store = Store(jobs);
        store.transact(move |tx| migrate(tx, migrations)).await?;
        Ok(store)
    }

    /// Queues `work` at once: it runs in the order of these calls, whether or not the future is awaited.
    /// An error undoes all that it did.
    pub fn transact<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tx) -> Result<T> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(Box::new(move |tx: Result<&mut Tx>| {
            let result = tx.and_then(work);
            let succeeded = result.is_ok();
            let finish = move |commit: Result<()>| drop(answer.send(result.and_then(|value| commit.map(|()| value))));
            (succeeded, Box::new(finish))
        }));
        async move {
            let panicked =
                |_| Reason::Internal.error("a transaction failed unexpectedly; the server's log has the cause");
            answered.await.map_err(panicked)?
        }
    }
}

fn migrate(tx: &mut Tx, migrations: &[&str]) -> Result<()> {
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
