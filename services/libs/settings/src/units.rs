//! Values that settings spell with a unit or hold to a range.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidework_proto::time::{self, Millis};
use toml::Value;

/// `"5s"`, `"2h 30m"`, or `0`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Span(pub Duration);

impl Span {
    pub const fn secs(seconds: u64) -> Span {
        Span(Duration::from_secs(seconds))
    }

    pub fn millis(self) -> Millis {
        time::millis(self.0)
    }
}

impl TryFrom<Value> for Span {
    type Error = String;

    fn try_from(value: Value) -> Result<Span, String> {
        let span = humantime::parse_duration(&bare(&value));
        span.map(Span).map_err(|_| format!("{value} is not a duration; write one like \"5s\", \"10m\" or \"30d\""))
    }
}

impl From<Span> for String {
    fn from(span: Span) -> String {
        humantime::format_duration(span.0).to_string()
    }
}

/// `"256MiB"`, `"1MB"`, or a number of bytes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Size(pub u64);

impl TryFrom<Value> for Size {
    type Error = String;

    fn try_from(value: Value) -> Result<Size, String> {
        match bare(&value).parse::<bytesize::ByteSize>() {
            Ok(size) if size.as_u64() >= 16 << 10 => Ok(Size(size.as_u64())),
            _ => Err(format!("{value} is not a size of at least 16KiB; write one like \"256MiB\"")),
        }
    }
}

impl From<Size> for String {
    fn from(size: Size) -> String {
        size.0.to_string()
    }
}

/// A whole number from 1 up.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub struct Count(pub i64);

impl TryFrom<Value> for Count {
    type Error = String;

    fn try_from(value: Value) -> Result<Count, String> {
        match bare(&value).parse() {
            Ok(count) if count > 0 => Ok(Count(count)),
            _ => Err(format!("{value} is not a whole number of at least 1")),
        }
    }
}

/// Variables give every value as a string, so `8` and `"8"` read alike.
fn bare(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}
