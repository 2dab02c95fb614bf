//! PostgreSQL, with each store in a schema of its own. A broken connection fails at most one transaction, and
//! the next ones wait for the server to come back.

mod server;
mod tls;

use std::{collections::HashMap, sync::Arc};

use postgres::{
    Client, Statement,
    types::{ToSql, Type},
};
use server::convert;
pub use server::{RECONNECT_PAUSE, Server};
use sha2::{Digest, Sha256};
use sidework_proto::{Reason, Result};

use crate::{Param, Row, hints::Replicas, sql::Cell, worker::Database};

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
