//! PostgreSQL, with each store in a schema of its own. A broken connection fails at most one transaction, and
//! the next ones wait for the server to come back.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postgres::{
    Client, NoTls, Statement,
    config::SslMode,
    error::SqlState,
    types::{ToSql, Type},
};
use sha2::{Digest, Sha256};
use sidework_proto::{Error, Reason, Result};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Param, Row, hints::Replicas, sql::Cell, worker::Database};

/// How long into an outage transactions wait, before they begin to fail at once.
const PAUSE: Duration = Duration::from_secs(30);
pub const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const SILENCE: Duration = Duration::from_secs(5);

pub struct Server {
    config: postgres::Config,
    tls: Option<MakeRustlsConnect>,
    pub schema: String,
    /// Until when it is waited for. Not at all before it has first answered, so that a wrong URL shows at once.
    awaited_until: Mutex<Option<Instant>>,
}

impl Server {
    pub fn new(url: &str, schema: String) -> Result<Arc<Server>> {
        let bad = |error: &dyn std::fmt::Display| Reason::BadSettings.error(format_args!("store.url: {error}"));
        // Certificates are always checked, so libpq's stricter modes mean the same as `require`.
        let url = url.replace("sslmode=verify-full", "sslmode=require").replace("sslmode=verify-ca", "sslmode=require");
        let mut config: postgres::Config = url.parse().map_err(|error| bad(&convert(error).message))?;
        config
            .connect_timeout(SILENCE)
            .keepalives_idle(SILENCE)
            .keepalives_interval(SILENCE)
            .tcp_user_timeout(2 * SILENCE);
        let tls = (config.get_ssl_mode() == SslMode::Require).then(MakeRustlsConnect::with_native_certs).transpose();
        let tls = tls.map_err(|errors| bad(&format!("no certificate authority could be loaded: {errors:?}")))?;
        let awaited_until = Mutex::new(Some(Instant::now()));
        Ok(Arc::new(Server { config, tls: tls.map(|(tls, _)| tls), schema, awaited_until }))
    }

    pub fn connect(&self) -> Result<Client, postgres::Error> {
        let mut client = match self.tls.clone() {
            Some(tls) => self.config.connect(tls)?,
            None => self.config.connect(NoTls)?,
        };
        // A replica that freezes loses its locks. A plan made while a table was small must not scan it for ever.
        client.batch_execute(&format!(
            "SET search_path TO \"{}\"; SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '20s'; \
             SET default_transaction_isolation = 'read committed'; SET enable_seqscan = off; SET jit = off",
            self.schema
        ))?;
        *self.awaited_until.lock() = None;
        Ok(client)
    }

    fn await_connection(&self) -> Result<Client> {
        loop {
            match self.connect() {
                Err(_) if Instant::now() < *self.awaited_until.lock().get_or_insert(Instant::now() + PAUSE) => {}
                connected => return connected.map_err(convert),
            }
            std::thread::sleep(RECONNECT_PAUSE);
        }
    }
}

struct Connection {
    client: Client,
    statements: HashMap<String, Statement>,
}

pub struct Postgres {
    server: Arc<Server>,
    replicas: Replicas,
    connection: Option<Connection>,
    /// A transaction that only reads never sends BEGIN.
    begun: bool,
    locks: Vec<String>,
}

impl Postgres {
    pub fn new(server: Arc<Server>, replicas: Replicas) -> Postgres {
        Postgres { server, replicas, connection: None, begun: false, locks: Vec::new() }
    }

    /// Before BEGIN nothing has been done that a new connection would lose, so one failure earns another try.
    fn run<T>(&mut self, call: impl Fn(&mut Connection) -> Result<T, postgres::Error>) -> Result<T> {
        let mut may_retry = !self.begun;
        loop {
            let connection = match &mut self.connection {
                Some(connection) => connection,
                none => none.insert(Connection { client: self.server.await_connection()?, statements: HashMap::new() }),
            };
            match call(connection).map_err(convert) {
                Err(error) if error.is_transient() && std::mem::take(&mut may_retry) => self.connection = None,
                result => return result,
            }
        }
    }

    /// Runs `sql` in the transaction, beginning that in the same round trip if need be.
    fn enter(&mut self, sql: &str) -> Result<()> {
        let sql = if self.begun { sql.to_owned() } else { format!("BEGIN; {sql}") };
        let done = self.run(|connection| connection.client.batch_execute(&sql));
        self.begun = self.connection.is_some();
        done
    }
}

impl Connection {
    fn prepare(&mut self, sql: &str, params: &[Param]) -> Result<Statement, postgres::Error> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(statement.clone());
        }
        let kind = |param: &Param| match param {
            Param::Int(_) => Type::INT8,
            Param::Text(_) => Type::TEXT,
            Param::Bytes(_) => Type::BYTEA,
        };
        let statement = self.client.prepare_typed(sql, &params.iter().map(kind).collect::<Vec<_>>())?;
        self.statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }
}

impl Database for Postgres {
    /// Transactions that held their locks for a whole group would deadlock with another thread's group.
    fn group(&self) -> usize {
        1
    }

    fn end(&mut self, commit: bool) -> Result<()> {
        self.locks.clear();
        let (true, Some(connection)) = (std::mem::take(&mut self.begun), &mut self.connection) else { return Ok(()) };
        let mut ended = connection.client.batch_execute(if commit { "COMMIT" } else { "ROLLBACK" }).map_err(convert);
        if sidework_crash::is_armed(format_args!(
            "{}-unanswered-commit",
            self.server.schema.trim_start_matches("sidework_")
        )) {
            ended = Err(Reason::StoreUnavailable.error("the answer to a commit was lost"));
        }
        if ended.is_err() {
            self.connection = None;
            if commit {
                // It may have committed all the same, and then nobody would act on it.
                self.replicas.doubt();
            }
        }
        ended
    }

    fn prepare_schema(&mut self) -> Result<()> {
        // `IF NOT EXISTS` would need the right to create one even where it is there.
        let schema = self.server.schema.clone();
        match self.query("SELECT nspname::text FROM pg_namespace WHERE nspname = $1", &[(&schema).into()])?.is_empty() {
            true => self.enter(&format!("CREATE SCHEMA \"{schema}\"")),
            false => Ok(()),
        }
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        self.enter(&sql.replace(" WITHOUT ROWID", ""))
    }

    fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64> {
        if !self.begun {
            self.enter("")?;
        }
        self.run(|connection| {
            let statement = connection.prepare(sql, params)?;
            connection.client.execute(&statement, &bind(params))
        })
    }

    fn query(&mut self, sql: &str, params: &[Param]) -> Result<Vec<Row>> {
        let row =
            |row: &postgres::Row| (0..row.len()).map(|column| cell(row, column)).collect::<Result<_, _>>().map(Row);
        self.run(|connection| {
            let statement = connection.prepare(sql, params)?;
            connection.client.query(&statement, &bind(params))?.iter().map(row).collect()
        })
    }

    /// An advisory lock, since it writes nothing and covers a row that does not exist yet.
    fn lock(&mut self, name: &str) -> Result<bool> {
        if self.locks.iter().any(|held| held == name) {
            return Ok(false);
        }
        let digest = Sha256::new().chain_update(&self.server.schema).chain_update(name).finalize();
        let key = digest[..7].iter().fold(0, |key, byte| key << 8 | i64::from(*byte));
        self.enter(&format!("SELECT pg_advisory_xact_lock({key})"))?;
        self.locks.push(name.into());
        Ok(true)
    }

    fn replicas(&self) -> Option<&Replicas> {
        Some(&self.replicas)
    }
}

fn bind<'a>(params: &'a [Param]) -> Vec<&'a (dyn ToSql + Sync)> {
    let value = |param: &'a Param| match param {
        Param::Int(number) => number as &(dyn ToSql + Sync),
        Param::Text(text) => text,
        Param::Bytes(bytes) => bytes,
    };
    params.iter().map(value).collect()
}

fn cell(row: &postgres::Row, column: usize) -> Result<Cell, postgres::Error> {
    let cell = match *row.columns()[column].type_() {
        Type::INT8 => row.try_get::<_, Option<i64>>(column)?.map(Cell::Int),
        Type::BYTEA => row.try_get::<_, Option<Vec<u8>>>(column)?.map(Cell::Bytes),
        _ => row.try_get::<_, Option<String>>(column)?.map(|text| Cell::Bytes(text.into_bytes())),
    };
    Ok(cell.unwrap_or(Cell::Null))
}

fn convert(error: postgres::Error) -> Error {
    let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
    match error.code() {
        Some(&SqlState::DISK_FULL) => {
            Reason::DiskFull.error("the database's disk is full; free some space and try again")
        }
        // Bad data, a broken constraint or bad SQL: trying again would not help.
        Some(state) if ["22", "23", "42"].contains(&&state.code()[..2]) => Reason::Internal.error(cause),
        _ => Reason::StoreUnavailable.error(format_args!("PostgreSQL failed: {cause}; check store.url and try again")),
    }
}
