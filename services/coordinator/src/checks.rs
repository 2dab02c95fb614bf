//! The limits on what a request may hold. Each refusal names the field.

use std::collections::BTreeMap;

use sidework_proto::{
    Result, fail,
    time::{self, Millis},
    v1::{ProcessSpec, TerminalSize},
};

pub const LINE: usize = 1 << 10;
pub const PATH: usize = 4 << 10;
pub const COMMAND: usize = 1 << 20;
pub const PROMPT: usize = 16 << 20;
const ENV: usize = 512 << 10;
/// Linux refuses a longer argument or variable.
const ARGUMENT: usize = (128 << 10) - 1;

pub fn size(field: &str, size: usize, limit: usize) -> Result<()> {
    if size > limit {
        fail!(TooLarge, "{field} has {size} bytes, and the limit is {limit}");
    }
    Ok(())
}

pub fn text(field: &str, text: &str, limit: usize) -> Result<()> {
    size(field, text.len(), limit)?;
    if text.contains('\0') {
        fail!(InvalidArgument, "{field} holds a NUL byte");
    }
    Ok(())
}

pub fn required(field: &str, value: &str, limit: usize) -> Result<()> {
    if value.trim().is_empty() {
        fail!(InvalidArgument, "{field} is empty");
    }
    text(field, value, limit)
}

/// An id that the caller chooses.
pub fn label(field: &str, label: &str) -> Result<()> {
    text(field, label, 256)?;
    if label.contains(char::is_control) {
        fail!(InvalidArgument, "{field} holds a control character");
    }
    Ok(())
}

pub fn count(field: &str, number: impl Into<i64>) -> Result<u64> {
    match u64::try_from(number.into()) {
        Ok(number) => Ok(number),
        Err(_) => fail!(InvalidArgument, "{field} is negative"),
    }
}

pub fn span(field: &str, span: Option<prost_types::Duration>) -> Result<Option<Millis>> {
    Ok(time::from_wire(field, span)?.map(time::millis))
}

/// `default` if unset, and `None` for zero.
pub fn timer(field: &str, given: Option<prost_types::Duration>, default: Millis) -> Result<Option<Millis>> {
    Ok(Some(span(field, given)?.unwrap_or(default)).filter(|span| *span > 0))
}

pub fn page_size(limit: i32, default: i64) -> Result<i64> {
    Ok(if count("limit", limit)? == 0 { default } else { limit.min(100).into() })
}

/// A token is the `seq` of the last row shown.
pub fn page_start(token: &str) -> Result<i64> {
    match token.parse() {
        _ if token.is_empty() => Ok(i64::MAX),
        Ok(before) => Ok(before),
        Err(_) => fail!(InvalidArgument, "page_token is not one that this call gave"),
    }
}

/// No message shows a value, which may be a secret.
pub fn env(field: &str, env: &BTreeMap<String, String>) -> Result<()> {
    size(field, env.iter().map(|(name, value)| name.len() + value.len() + 10).sum(), ENV)?;
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) {
            fail!(InvalidArgument, "{field} has a name that is empty or holds `=` or a NUL byte");
        }
        text(&format!("{field}[{name:?}]"), value, ARGUMENT.saturating_sub(name.len() + 1))?;
    }
    Ok(())
}

/// Secrets are dropped before it is stored.
pub fn base_env(mut given: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    env("base_env", &given)?;
    given.retain(|name, value| !sidework_proto::env::is_withheld(name, value));
    Ok(given)
}

pub fn terminal(size: TerminalSize) -> Result<TerminalSize> {
    let side = |field, cells, default| match cells {
        0 => Ok(default),
        1..=1000 => Ok(cells),
        _ => Err(sidework_proto::Reason::InvalidArgument.error(format_args!("{field} must be from 1 to 1000"))),
    };
    Ok(TerminalSize { rows: side("rows", size.rows, 24)?, columns: side("columns", size.columns, 80)? })
}

pub fn process(spec: &mut ProcessSpec) -> Result<()> {
    match spec.argv.first() {
        None => required("command", &spec.command, COMMAND)?,
        Some(_) if !spec.command.is_empty() => fail!(InvalidArgument, "give command or argv, not both"),
        Some(program) => required("argv[0]", program, PATH)?,
    }
    size("argv", spec.argv.iter().map(|argument| argument.len() + 9).sum(), COMMAND)?;
    spec.argv.iter().try_for_each(|argument| text("an item of argv", argument, ARGUMENT))?;
    text("cwd", &spec.cwd, PATH)?;
    env("env", &spec.env)?;
    let limits = spec.limits.unwrap_or_default();
    count("limits.memory_bytes", limits.memory_bytes).and(count("limits.processes", limits.processes))?;
    spec.terminal = spec.terminal.map(terminal).transpose()?;
    if spec.terminal.is_some() && spec.separate_stderr {
        fail!(InvalidArgument, "a terminal has one output, so separate_stderr cannot go with it");
    }
    Ok(())
}
