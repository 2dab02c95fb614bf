//! Everything that is printed for people or as JSON. Text from tasks is shown without its control characters.

use std::io::{ErrorKind, Write};

use anyhow::{Context as _, Result};
use comfy_table::{ColumnConstraint, ContentArrangement, Row, Table, Width, presets};
use prost_reflect::{DescriptorPool, DynamicMessage};
use sidework_client::{time, v1::*};
use sidework_output::{one_line, prefix};

use crate::Context;

/// Says what went wrong and returns the exit code: `timeout`'s and `env`'s 125, since lower ones are the command's.
pub fn report(error: &anyhow::Error) -> u8 {
    // A reader that has seen enough, like `head`, gets the silence and the code of SIGPIPE.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return 141;
    }
    note(format_args!("sidework: {}", text(&format!("{error:#}"))));
    125
}

pub fn line(text: impl std::fmt::Display) -> Result<u8> {
    writeln!(std::io::stdout(), "{text}")?;
    Ok(0)
}

/// To stderr, so that stdout stays the task's own.
pub fn note(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn raw(bytes: &[u8], stream: OutputStream) -> std::io::Result<()> {
    // Rust's stdout searches every write for line ends.
    let target: &dyn std::os::fd::AsFd =
        if stream == OutputStream::Stderr { &std::io::stderr() } else { &std::io::stdout() };
    std::fs::File::from(target.as_fd().try_clone_to_owned()?).write_all(bytes)
}

/// Several lines that cannot move the cursor.
pub fn text(text: &str) -> String {
    text.split('\n')
        .map(|line| line.trim_end_matches('\r').split('\t').map(one_line).collect::<Vec<_>>().join("\t"))
        .collect::<Vec<_>>()
        .join("\n")
}

/// In protobuf's JSON mapping, with sorted keys: a map's would otherwise differ from run to run.
pub fn json(name: &str, message: &impl prost::Message) -> Result<u8> {
    static POOL: std::sync::LazyLock<DescriptorPool> = std::sync::LazyLock::new(|| {
        DescriptorPool::decode(sidework_client::DESCRIPTORS).expect("the descriptors were made by the build")
    });
    let descriptor = POOL.get_message_by_name(&format!("sidework.v1.{name}")).context("an unknown message")?;
    let mut json = serde_json::to_value(DynamicMessage::decode(descriptor, &message.encode_to_vec()[..])?)?;
    json.sort_all_objects();
    line(json)
}

impl Context {
    /// The message as JSON if that was asked for, and else whatever `plain` makes of it.
    pub(crate) fn show<M: prost::Message>(&self, message: &M, plain: impl FnOnce(&M) -> String) -> Result<u8> {
        let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
        if self.json { json(name, message) } else { line(plain(message)) }
    }
}

/// The last column is cut to fit a terminal.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>, empty: &str) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for cells in rows {
        let mut row = Row::from(cells.iter().map(|cell| one_line(cell).into_owned()).collect::<Vec<_>>());
        row.max_height(1);
        table.add_row(row);
    }
    if let Some(size) = crate::terminal::size() {
        table
            .set_width(size.columns as u16)
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_truncation_indicator("…");
        let whole = header.iter().skip(1).map(|_| ColumnConstraint::ContentWidth);
        table.set_constraints(whole.chain([ColumnConstraint::LowerBoundary(Width::Fixed(12))]));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    if table.is_empty() { empty.into() } else { table.trim_fmt() }
}

/// One `name: value` to a line, without those that are empty.
pub fn fields(fields: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let lines = fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("{:<13}{}", format!("{name}:"), one_line(&value)));
    lines.collect::<Vec<_>>().join("\n")
}

pub fn span(millis: i64) -> String {
    match millis.max(0) / 1000 {
        0..10 => format!("{:.1}s", millis.max(0) as f64 / 1000.0),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// How long it ran, or has run so far.
pub fn elapsed(task: &Task) -> String {
    span(
        task.ended_at.as_ref().map_or_else(time::now, time::instant)
            - task.started_at.as_ref().map_or(0, time::instant),
    )
}

pub fn status(task: &Task) -> String {
    let word = if task.stopping && task.is_running() { "stopping" } else { task.status().word() };
    let detail = match task.process() {
        _ if task.unreachable => "runner away".into(),
        Some(ProcessDetails { leftover_processes: count @ 1.., .. }) => format!("{count} left running"),
        Some(ProcessDetails { exit_code: Some(code @ 1..), .. }) => format!("exit {code}"),
        Some(ProcessDetails { signal: signal @ 1.., .. }) if task.status() == TaskStatus::Failed => {
            format!("signal {signal}")
        }
        _ => return word.into(),
    };
    format!("{word} ({detail})")
}

/// A line on where a task stands.
pub fn summary(task: &Task) -> String {
    let reason = if task.stop_reason.is_empty() {
        String::new()
    } else {
        format!(": {}", one_line(prefix(&task.stop_reason, 2000)))
    };
    format!("{} {}{reason}", task.task_id, status(task))
}

pub fn usage(usage: Option<Usage>) -> String {
    let usage = usage.unwrap_or_default();
    format!(
        "{} in ({} cached), {} out, {} steps",
        usage.input_tokens, usage.cache_read_tokens, usage.output_tokens, usage.steps
    )
}

pub fn problems(problems: &[Problem]) {
    for problem in problems {
        note(one_line(&format!(
            "{}: {}: {}",
            if problem.warning { "warning" } else { "error" },
            problem.path,
            problem.message
        )));
    }
}

/// As a shell would give it, with `timeout`'s 124.
pub fn exit_code(task: &Task) -> u8 {
    match (task.status(), task.process().map(|process| (process.exit_code, process.signal))) {
        (TaskStatus::Completed | TaskStatus::Running, _) => 0,
        (TaskStatus::TimedOut, _) => 124,
        (_, Some((Some(code @ 1..), _))) => code as u8,
        (_, Some((_, signal @ 1..))) => 128 + signal as u8,
        _ => 1,
    }
}
