//! These run on SQLite, or on the PostgreSQL server that `SIDEWORK_TEST_POSTGRES` names.

use std::sync::{Arc, Mutex};

use sidework_proto::{Reason, Result, fail};
use sidework_store::{Hint, Location, Store, Tx, args};

const FIRST: &str = "CREATE TABLE notes (id TEXT PRIMARY KEY, size BIGINT, body BYTEA NOT NULL)";
const SECOND: &str = "ALTER TABLE notes ADD COLUMN colour TEXT NOT NULL DEFAULT 'red'";

/// A folder, a name and a number of connections.
struct Place(tempfile::TempDir, String, usize);

impl Place {
    fn new() -> Place {
        Place(tempfile::tempdir().unwrap(), sidework_proto::id::unique(), 1)
    }

    async fn open(&self, migrations: &'static [&'static str]) -> Result<Store> {
        let url = std::env::var("SIDEWORK_TEST_POSTGRES").unwrap_or_default();
        Store::open(
            Location { name: self.1.clone(), folder: self.0.path().into(), url, connections: self.2 },
            migrations,
        )
        .await
    }
}

fn add(tx: &mut Tx, id: &str) -> Result<u64> {
    tx.execute("INSERT INTO notes (id, body) VALUES ($1, $2)", args![id, &b"x"[..]])
}

async fn ids(store: &Store) -> Vec<String> {
    let read = |tx: &mut Tx| tx.query("SELECT id FROM notes ORDER BY id", &[])?.iter().map(|row| row.text(0)).collect();
    store.transact(read).await.unwrap()
}

#[tokio::test]
async fn values_come_back_unchanged_whatever_the_order_of_parameters() {
    let place = Place::new();
    let store = place.open(&[FIRST]).await.unwrap();
    let id = "é'); DROP TABLE notes; -- $1";
    let row = store.transact(move |tx| {
        tx.execute("INSERT INTO notes VALUES ($3, $2, $1)", args![&[0, 255, 7][..], i64::MIN, id])?;
        tx.lock(id)?;
        tx.first("SELECT id, size, body FROM notes WHERE id = $1", args![id])
    });
    let row = row.await.unwrap().unwrap();
    assert_eq!((row.text(0).unwrap(), row.int(1).unwrap()), (id.into(), i64::MIN));
    assert_eq!(row.bytes(2).unwrap(), [0, 255, 7]);
}

#[tokio::test]
async fn a_failure_undoes_its_own_work_and_hooks_and_nobody_elses() {
    let place = Place::new();
    let store = place.open(&[FIRST]).await.unwrap();
    // Holding the thread makes the next four share one commit.
    let (release, held) = std::sync::mpsc::channel::<()>();
    let (entered, inside) = tokio::sync::oneshot::channel();
    let holder = store.transact(move |_| Ok((entered.send(()), held.recv())));
    inside.await.unwrap();
    let hooks = Arc::new(Mutex::new(Vec::new()));
    let job = |id: &'static str, then: fn(&mut Tx) -> Result<u64>| {
        let (early, late) = (hooks.clone(), hooks.clone());
        store.transact(move |tx| {
            add(tx, id)?;
            tx.after_sync(move || late.lock().unwrap().push(format!("synced {id}")));
            tx.after_commit(move || early.lock().unwrap().push(format!("committed {id}")));
            then(tx)
        })
    };
    let jobs = [job("a", |_| Ok(0)), job("b", |tx| add(tx, "a")), job("c", |_| panic!("bug")), job("d", |_| Ok(0))];
    drop((release, holder));
    let results = futures::future::join_all(jobs).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, false, false, true]);
    assert_eq!(ids(&store).await, ["a", "d"]);
    let order = if store.is_shared() {
        ["committed a", "synced a", "committed d", "synced d"]
    } else {
        ["committed a", "committed d", "synced a", "synced d"]
    };
    assert_eq!(*hooks.lock().unwrap(), order);

    let alone = store.transact(|tx| -> Result<()> {
        add(tx, "e")?;
        fail!(WrongState, "changed its mind")
    });
    assert_eq!(alone.await.unwrap_err().reason, Reason::WrongState);
    assert_eq!(ids(&store).await, ["a", "d"]);
}

#[tokio::test]
async fn migrations_keep_the_data_and_an_older_program_refuses_the_result() {
    let place = Place::new();
    place.open(&[FIRST]).await.unwrap().transact(|tx| add(tx, "kept")).await.unwrap();
    let store = place.open(&[FIRST, SECOND]).await.unwrap();
    let row = store.transact(|tx| tx.first("SELECT id, colour FROM notes", &[])).await.unwrap().unwrap();
    assert_eq!((row.text(0).unwrap(), row.text(1).unwrap()), ("kept".into(), "red".into()));
    let refusal = place.open(&[FIRST]).await.err().unwrap();
    assert!(refusal.message.contains("format 2"), "{refusal}");
}

#[tokio::test]
async fn a_migration_that_fails_leaves_the_old_format() {
    let place = Place::new();
    place.open(&[FIRST]).await.unwrap();
    assert!(place.open(&[FIRST, SECOND, "NOT SQL"]).await.is_err());
    assert!(place.open(&[FIRST]).await.is_ok());
}

#[tokio::test]
async fn a_lock_keeps_concurrent_writers_apart_and_hints_reach_only_other_replicas() {
    let place = Place { 2: 4, ..Place::new() };
    let first = place.open(&[FIRST]).await.unwrap();
    let second = if first.is_shared() { place.open(&[FIRST]).await.unwrap() } else { first.clone() };
    let mut hints = second.hints().unwrap();
    if let Some(hints) = &mut hints {
        assert_eq!(hints.recv().await, Some(Hint::Missed));
    }
    let count = |turn: usize| {
        [&second, &first][turn % 2].transact(move |tx| {
            tx.lock("notes")?;
            let next = tx.int("SELECT count(*) FROM notes", &[])?;
            tx.hint(|| (turn % 2).to_string());
            add(tx, &next.to_string())
        })
    };
    futures::future::try_join_all((0..200).map(count)).await.unwrap();
    assert_eq!(ids(&second).await.len(), 200);
    let mut told = 0;
    while let Some(hints) = hints.as_mut().filter(|_| told < 100) {
        if let Hint::Told(hint) = hints.recv().await.unwrap() {
            assert_eq!(hint, "1");
            told += 1;
        }
    }
}
