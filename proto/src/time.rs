//! Instants as milliseconds since 1970, and their wire forms.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost_types::Timestamp;

use crate::{Result, fail};

pub type Millis = i64;

/// A century: beyond any real use, and far from overflowing a sum of instants.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn now_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}

pub fn now() -> Millis {
    now_micros() / 1000
}

/// Rounds up, so that a tiny span never turns into zero, which means "none".
pub fn millis(span: Duration) -> Millis {
    span.min(LONGEST).as_nanos().div_ceil(1_000_000) as Millis
}

pub fn span(millis: Millis) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}

pub fn timestamp(at: Millis) -> Timestamp {
    Timestamp { seconds: at.div_euclid(1000), nanos: at.rem_euclid(1000) as i32 * 1_000_000 }
}

pub fn instant(at: &Timestamp) -> Millis {
    at.seconds * 1000 + Millis::from(at.nanos) / 1_000_000
}

pub fn to_wire(span: Duration) -> prost_types::Duration {
    let span = span.min(LONGEST);
    prost_types::Duration { seconds: span.as_secs() as i64, nanos: span.subsec_nanos() as i32 }
}

pub fn from_wire(field: &str, span: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    match span.map(Duration::try_from).transpose() {
        Ok(span) => Ok(span.map(|span| span.min(LONGEST))),
        Err(_) => fail!(InvalidArgument, "{field} is negative; give zero or a positive duration"),
    }
}
