//! Reaching the database: its URL, TLS, what each connection sets, and what its errors mean.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use postgres::{
    Client,
    config::{SslMode, TargetSessionAttrs},
    error::SqlState,
};
use sidework_proto::{Error, Reason, Result};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;

/// How long into an outage transactions wait, before they begin to fail at once.
const PAUSE: Duration = Duration::from_secs(30);
pub const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const SILENCE: Duration = Duration::from_secs(5);

pub struct Server {
    config: postgres::Config,
    tls: MakeRustlsConnect,
    pub schema: String,
    /// Until when it is waited for. Not at all before it has first answered, so that a wrong URL shows at once.
    awaited_until: Mutex<Option<Instant>>,
}

impl Server {
    pub fn new(url: &str, schema: String) -> Result<Arc<Server>> {
        let bad = |error: &dyn std::fmt::Display| Reason::BadSettings.error(format_args!("store.url: {error}"));
        let (url, authority) = tls::split_url(url);
        let mut config: postgres::Config = url.parse().map_err(|error| bad(&convert(error).message))?;
        config
            // After a failover the old primary may be back, as a standby.
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .connect_timeout(SILENCE)
            .keepalives_idle(SILENCE)
            .keepalives_interval(SILENCE)
            .tcp_user_timeout(2 * SILENCE);
        // Whoever names an authority wants it checked.
        if authority.is_some() && config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(SslMode::Require);
        }
        let tls = tls::connector(config.get_ssl_mode(), authority.as_deref()).map_err(|error| bad(&error))?;
        let awaited_until = Mutex::new(Some(Instant::now()));
        Ok(Arc::new(Server { config, tls, schema, awaited_until }))
    }

    pub fn connect(&self) -> Result<Client, postgres::Error> {
        let mut client = self.config.connect(self.tls.clone())?;
        // A replica that freezes loses its locks. A plan made while a table was small must not scan it for ever.
        client.batch_execute(&format!(
            "SET search_path TO \"{}\"; SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '20s'; \
             SET default_transaction_isolation = 'read committed'; SET enable_seqscan = off; SET jit = off; \
             SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
            self.schema
        ))?;
        *self.awaited_until.lock() = None;
        Ok(client)
    }

    pub fn await_connection(&self) -> Result<Client> {
        loop {
            match self.connect() {
                Err(_) if Instant::now() < *self.awaited_until.lock().get_or_insert(Instant::now() + PAUSE) => {}
                connected => return connected.map_err(convert),
            }
            std::thread::sleep(RECONNECT_PAUSE);
        }
    }
}

pub fn convert(error: postgres::Error) -> Error {
    let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
    match error.code() {
        Some(&SqlState::DISK_FULL) => {
            Reason::DiskFull.error("the database's disk is full; free some space and try again")
        }
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Reason::BadSettings.error(format_args!(
            "{cause}; the role in store.url needs CREATE on the database, or must own sidework's schemas"
        )),
        None if cause.contains("certificate") => Reason::StoreUnavailable.error(format_args!(
            "PostgreSQL failed: {cause}; name the authority that signed its certificate with sslrootcert in store.url"
        )),
        // Bad data, a broken constraint or bad SQL: trying again would not help.
        Some(state) if ["22", "23", "42"].contains(&&state.code()[..2]) => Reason::Internal.error(cause),
        _ => Reason::StoreUnavailable.error(format_args!("PostgreSQL failed: {cause}; check store.url and try again")),
    }
}
