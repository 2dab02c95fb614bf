//! PostgreSQL, with each store in a schema of its own. A broken connection fails one commit and is then remade.

use std::collections::HashMap;

use postgres::{
    Client, NoTls, Statement,
    error::SqlState,
    types::{ToSql, Type},
};
use sidework_proto::{Error, Reason, Result};

use crate::{Param, Row, sql::Cell, worker::Database};

pub struct Postgres {
    url: String,
    schema: String,
    client: Client,
    statements: HashMap<String, Statement>,
}

impl Postgres {
    pub fn open(url: String, schema: String) -> Result<Postgres> {
        let mut config: postgres::Config =
            url.parse().map_err(|error| Reason::BadSettings.error(format_args!("store.url: {error}")))?;
        let mut client = config.connect_timeout(std::time::Duration::from_secs(5)).connect(NoTls).map_err(convert)?;
        let enter = format!("CREATE SCHEMA IF NOT EXISTS \"{schema}\"; SET search_path TO \"{schema}\"");
        client.batch_execute(&enter).map_err(convert)?;
        Ok(Postgres { url, schema, client, statements: HashMap::new() })
    }

    fn prepare(&mut self, sql: &str, params: &[Param]) -> Result<Statement> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(statement.clone());
        }
        let kind = |param: &Param| match param {
            Param::Int(_) => Type::INT8,
            Param::Text(_) => Type::TEXT,
            Param::Bytes(_) => Type::BYTEA,
        };
        let statement =
            self.client.prepare_typed(sql, &params.iter().map(kind).collect::<Vec<_>>()).map_err(convert)?;
        self.statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }
}

impl Database for Postgres {
    fn begin(&mut self) -> Result<()> {
        if self.script("BEGIN").is_err() {
            *self = Postgres::open(self.url.clone(), self.schema.clone())?;
            self.script("BEGIN")?;
        }
        Ok(())
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).map_err(convert)
    }

    fn execute(&mut self, sql: &str, params: &[Param]) -> Result<u64> {
        let statement = self.prepare(sql, params)?;
        self.client.execute(&statement, &bind(params)).map_err(convert)
    }

    fn query(&mut self, sql: &str, params: &[Param]) -> Result<Vec<Row>> {
        let statement = self.prepare(sql, params)?;
        let rows = self.client.query(&statement, &bind(params)).map_err(convert)?;
        let row =
            |row: &postgres::Row| (0..row.len()).map(|column| cell(row, column)).collect::<Result<_, _>>().map(Row);
        rows.iter().map(row).collect::<Result<_, _>>().map_err(convert)
    }

    fn lock(&mut self, select: &str, params: &[Param]) -> Result<()> {
        self.execute(&format!("{select} FOR UPDATE"), params).map(drop)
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
