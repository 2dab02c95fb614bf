//! SQLite in WAL mode. It commits without syncing and the log is synced here, a step later, which lets a
//! spawn overlap the sync.

use std::{fs::File, os::unix::fs::OpenOptionsExt, path::Path, sync::Arc, time::Duration};

use rusqlite::{Connection, ErrorCode, ToSql, params_from_iter, types::ValueRef};
use sidework_proto::{Error, Reason, Result};

use crate::{Param, Row, sql::Cell, syncer::Flush, worker::Database};

/// A commit changes a few bytes in each of a dozen pages, so small pages leave less to copy and to sync.
const PRAGMAS: &str = "
    PRAGMA page_size = 2048;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 4000;
    PRAGMA journal_size_limit = 33554432;
    SELECT count(*) FROM sqlite_schema;";

const BUSY_PATIENCE: Duration = Duration::from_secs(2);

pub struct Sqlite {
    connection: Connection,
    log: Arc<File>,
}

impl Sqlite {
    pub fn open(path: &Path) -> Result<Sqlite> {
        let failed = |error: &dyn std::fmt::Display| {
            Reason::StoreUnavailable.error(format_args!("cannot open {}: {error}", path.display()))
        };
        // SQLite gives its other files the mode of this one.
        let _ = File::options().write(true).create_new(true).mode(0o600).open(path);
        let connection = Connection::open(path).map_err(|error| failed(&error))?;
        connection.set_prepared_statement_cache_capacity(128);
        connection.busy_timeout(BUSY_PATIENCE).map_err(|error| failed(&error))?;
        connection.execute_batch(PRAGMAS).map_err(|error| failed(&error))?;
        let log = File::open(path.with_extension("db-wal")).map_err(|error| failed(&error))?;
        // A predecessor may have died between a commit and its sync, and a new log is not yet in its folder for good.
        let folder = File::open(path.parent().unwrap_or(path));
        log.sync_data().and(folder.and_then(|folder| folder.sync_all())).map_err(|error| failed(&error))?;
        Ok(Sqlite { connection, log: Arc::new(log) })
    }

    fn prepare(&self, sql: &str) -> Result<rusqlite::CachedStatement<'_>> {
        // SQLite numbers `$n` by first appearance, and `?n` by n.
        self.connection.prepare_cached(&sql.replace('$', "?")).map_err(convert)
    }
}

/// Writes one moment of a store, which may be in use, to a new file.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let connection = Connection::open(from).map_err(convert)?;
    connection.execute("VACUUM INTO ?1", [to.to_string_lossy()]).map(drop).map_err(convert)
}

impl Database for Sqlite {
    /// Keeps one commit short, so that its first transaction is not held up by its last.
    fn group(&self) -> usize {
        128
    }

    fn begin(&mut self) -> Result<()> {
        self.execute("BEGIN", &[]).map(drop)
    }

    fn end(&mut self, commit: bool) -> Result<()> {
        self.execute(if commit { "COMMIT" } else { "ROLLBACK" }, &[]).map(drop)
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).map_err(convert)
    }

    fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64> {
        Ok(self.prepare(sql)?.execute(bind(params)).map_err(convert)? as u64)
    }

    fn query(&mut self, sql: &str, params: &[Param]) -> Result<Vec<Row>> {
        let mut statement = self.prepare(sql)?;
        let columns = statement.column_count();
        let cell = |value: ValueRef| match value {
            ValueRef::Integer(number) => Cell::Int(number),
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
            ValueRef::Null | ValueRef::Real(_) => Cell::Null,
        };
        let row = |row: &rusqlite::Row| Ok(Row((0..columns).map(|column| cell(row.get_ref_unwrap(column))).collect()));
        statement.query_map(bind(params), row).and_then(Iterator::collect).map_err(convert)
    }

    fn sync(&self) -> Option<Flush> {
        let log = self.log.clone();
        Some(Arc::new(move || {
            if let Err(error) = log.sync_data() {
                // The kernel may have dropped the pages, so nothing more can be promised from this process.
                tracing::error!(%error, "cannot sync the store");
                std::process::exit(1);
            }
        }))
    }

    fn scrub(&mut self) -> bool {
        // A reader, such as a backup, is not waited for. SQLite tells of one in the row, not as an error.
        let _ = self.connection.busy_timeout(Duration::ZERO);
        let blocked = self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
        let _ = self.connection.busy_timeout(BUSY_PATIENCE);
        blocked == Ok(0)
    }
}

fn bind<'a>(params: &'a [Param]) -> impl rusqlite::Params + 'a {
    params_from_iter(params.iter().map(|param| match param {
        Param::Int(number) => number as &dyn ToSql,
        Param::Text(text) => text,
        Param::Bytes(bytes) => bytes,
    }))
}

fn convert(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => {
            Reason::DiskFull.error("the state folder's disk is full; free some space and try again")
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Reason::RecordUnreadable.error(error),
        Some(ErrorCode::ConstraintViolation | ErrorCode::Unknown) | None => Reason::Internal.error(error),
        Some(_) => Reason::StoreUnavailable.error(format_args!("the store failed: {error}; try again")),
    }
}
