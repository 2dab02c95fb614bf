//! `tasks`, `output`, `wait`, `stop`, `detach` and `signal`.

use std::time::Duration;

use anyhow::{Context as _, Result};
use clap::Args;
use sidework_client::{call, time, v1::*};

use crate::{Context, attach, duration, print, run::write_chunk};

#[derive(Args)]
pub struct List {
    /// Show this one in full
    task_id: Option<String>,
    /// Include tasks that have ended
    #[arg(long, short)]
    all: bool,
    /// Look in every session
    #[arg(long, short = 'A')]
    all_sessions: bool,
    /// Only this kind: process, question, workflow, an external one, or agent, whose turns are otherwise left out
    #[arg(long)]
    kind: Option<String>,
    #[arg(long, short = 'n', default_value_t = 50)]
    limit: usize,
}

/// Up to `limit` tasks, through as many pages as that takes.
pub async fn list(context: &Context, mut request: ListTasksRequest, limit: usize) -> Result<ListTasksResponse> {
    let (client, mut found) = (&context.client, ListTasksResponse::default());
    request.session_id = context.session_id.clone();
    loop {
        request.limit = (limit - found.tasks.len()).min(100) as i32;
        let page = call!(client.tasks.list_tasks(request.clone())).await?;
        found.tasks.extend(page.tasks);
        (request.page_token, found.next_page_token) = (page.next_page_token.clone(), page.next_page_token);
        if found.next_page_token.is_empty() || found.tasks.len() >= limit {
            return Ok(found);
        }
    }
}

impl List {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let client = &context.client;
        if let Some(task_id) = self.task_id {
            let found = call!(client.tasks.get_task(GetTaskRequest { task_id, ..Default::default() })).await?;
            return context.show(&found, |found| details(&found.task.clone().unwrap_or_default()));
        }
        let all_sessions = self.all_sessions;
        let exclude_kind = if self.kind.is_none() { "agent".into() } else { String::new() };
        let request = ListTasksRequest {
            active_only: Some(!self.all),
            include_foreground: true,
            all_sessions,
            kind: self.kind.unwrap_or_default(),
            exclude_kind,
            ..Default::default()
        };
        let found = list(context, request.clone(), self.limit.max(1)).await?;
        let row = |task: &Task| {
            let session = all_sessions.then(|| task.session_id.clone());
            [task.task_id.clone()]
                .into_iter()
                .chain(session)
                .chain([print::status(task), print::elapsed(task), task.description.clone()])
                .collect()
        };
        let header: Vec<_> = ["ID", "SESSION", "STATUS", "TIME", "DESCRIPTION"]
            .into_iter()
            .filter(|name| all_sessions || *name != "SESSION")
            .collect();
        let none = if self.all { "No tasks." } else { "No active tasks; --all shows those that have ended." };
        context.show(&found, |found| print::table(&header, found.tasks.iter().map(row), none))?;
        if !context.json && !found.next_page_token.is_empty() {
            print::note("There are more; raise --limit to see them.");
        }
        let turns = ListTasksRequest { kind: request.exclude_kind, all_sessions, ..Default::default() };
        if !context.json && !turns.kind.is_empty() && !list(context, turns, 1).await?.tasks.is_empty() {
            print::line("Agents are running too; `sidework agents` lists them.")?;
        }
        Ok(0)
    }
}

fn details(task: &Task) -> String {
    let time = |at: Option<_>| at.as_ref().map(ToString::to_string).unwrap_or_default();
    let size = |bytes: i64| if bytes > 0 { bytesize::ByteSize(bytes as u64).to_string() } else { String::new() };
    let mut fields = vec![
        ("id", task.task_id.clone()),
        ("session", task.session_id.clone()),
        ("kind", task.kind.clone()),
        ("description", task.description.clone()),
        ("status", print::status(task)),
        ("reason", task.stop_reason.clone()),
        ("stopped by", task.stopped_by.clone()),
        ("owner", task.owner.clone()),
        ("started", time(task.started_at)),
        ("time", print::elapsed(task)),
        ("deadline", time(task.deadline)),
    ];
    if let Some(process) = task.process() {
        fields.extend([
            ("command", process.command.clone()),
            ("folder", process.cwd.clone()),
            ("pid", process.pid.to_string()),
            ("alive", process.live_pids.iter().map(i32::to_string).collect::<Vec<_>>().join(" ")),
            (
                "cpu",
                process
                    .cpu_time
                    .map(|spent| print::span(spent.seconds * 1000 + i64::from(spent.nanos) / 1_000_000))
                    .unwrap_or_default(),
            ),
            ("memory", size(process.memory_bytes)),
            ("peak memory", size(process.peak_memory_bytes)),
        ]);
    }
    fields.extend(
        task.agent()
            .into_iter()
            .flat_map(|turn| [("agent", turn.agent_id.clone()), ("activity", turn.activity.clone())]),
    );
    fields.extend(task.external().map(|work| ("activity", work.activity.clone())));
    print::fields(fields)
}

#[derive(Args)]
pub struct Output {
    task_id: String,
    /// Go on until the task ends
    #[arg(long, short)]
    follow: bool,
    /// Start at this byte
    #[arg(long, default_value_t = 0, value_name = "BYTES")]
    offset: i64,
    /// Show the end as a model sees it, without escape codes or redrawn lines
    #[arg(long, conflicts_with_all = ["follow", "offset"])]
    clean: bool,
}

impl Output {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let (client, task_id, mut offset) = (&context.client, context.task_id(self.task_id).await, self.offset);
        if self.follow {
            return attach::follow(context, &task_id, offset).await.map(|_| 0);
        }
        if self.clean || context.json {
            let found =
                call!(client.tasks.get_task_output(GetTaskOutputRequest { task_id, ..Default::default() })).await?;
            return context
                .show(&found, |found| found.output.clone().unwrap_or_default().text.trim_end_matches('\n').into());
        }
        let mut end = i64::MAX;
        while offset < end {
            let read = call!(client.tasks.read_output(ReadOutputRequest {
                task_id: task_id.clone(),
                offset,
                max_bytes: 1 << 20,
                ..Default::default()
            }))
            .await?;
            write_chunk(&task_id, &read.data, read.skipped_bytes, read.stream()).await?;
            if !read.notice.is_empty() {
                print::note(format_args!("[sidework: {}]", read.notice));
            }
            (offset, end) = (read.next_offset.max(offset + 1), end.min(read.total_bytes));
        }
        Ok(0)
    }
}

#[derive(Args)]
pub struct Wait {
    /// Without any: all that are running in the session
    task_ids: Vec<String>,
    /// Return when the first has ended
    #[arg(long)]
    any: bool,
    /// Give up after this long, with code 124
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    /// Wait for this regular expression in one task's output
    #[arg(long, value_name = "REGEX")]
    pattern: Option<String>,
    /// Wait until this port accepts connections
    #[arg(long)]
    port: Option<u16>,
}

impl Wait {
    pub(crate) async fn execute(mut self, context: &Context) -> Result<u8> {
        if self.task_ids.is_empty() {
            // Left to itself the server would also count endings that no host has acknowledged.
            let active = list(context, ListTasksRequest::default(), 1000).await?.tasks;
            self.task_ids = active.into_iter().filter(Task::is_running).map(|task| task.task_id).collect();
        }
        let probing = self.pattern.is_some() || self.port.is_some();
        let request = WaitForRequest {
            session_id: context.session_id.clone(),
            task_ids: futures::future::join_all(self.task_ids.into_iter().map(|given| context.task_id(given))).await,
            all: !self.any,
            timeout: self.timeout.map(time::to_wire),
            pattern: self.pattern.unwrap_or_default(),
            port: self.port.unwrap_or(0).into(),
            peek: true,
            ..Default::default()
        };
        let nothing = WaitForResponse { outcome: WaitOutcome::NoTasks.into(), ..Default::default() };
        let waited = if request.task_ids.is_empty() { nothing } else { context.client.wait(request).await? };
        let ended: Vec<_> = waited.ended.iter().filter_map(|ended| ended.task.as_ref()).collect();
        context.show(&waited, |waited| match waited.outcome() {
            WaitOutcome::NoTasks => "Nothing is running.".into(),
            WaitOutcome::Matched if waited.matched_line.is_empty() => "Ready.".into(),
            WaitOutcome::Matched => waited.matched_line.clone(),
            _ => ended.iter().copied().chain(&waited.running).map(print::summary).collect::<Vec<_>>().join("\n"),
        })?;
        Ok(match waited.outcome() {
            WaitOutcome::TimedOut => 124,
            WaitOutcome::Ended => {
                ended.into_iter().map(print::exit_code).find(|code| *code != 0).unwrap_or(probing.into())
            }
            WaitOutcome::NoTasks => probing.into(),
            _ => 0,
        })
    }
}

#[derive(Args)]
pub struct Stop {
    #[arg(required = true)]
    task_ids: Vec<String>,
    /// Why, for the task's owner
    #[arg(long)]
    reason: Option<String>,
    /// How long before it is forced [default: 5s]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    grace: Option<Duration>,
}

impl Stop {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let (client, grace) = (&context.client, self.grace.map(time::to_wire));
        let stop = async |given| {
            let task_id = context.task_id(given).await;
            call!(client.tasks.stop_task(StopTaskRequest {
                task_id,
                reason: self.reason.clone().unwrap_or_default(),
                grace,
                ..Default::default()
            }))
            .await
        };
        let mut code = 0;
        for stopped in futures::future::join_all(self.task_ids.iter().cloned().map(stop)).await {
            let Ok(stopped) = stopped.map_err(|error| code = print::report(&error.into())) else { continue };
            let task = stopped.task.clone().unwrap_or_default();
            context.show(&stopped, |_| print::summary(&task))?;
            if task.stopping {
                print::note(format_args!(
                    "It has not gone yet; `sidework tasks {}` shows what survives.",
                    task.task_id
                ));
            }
            code = code.max((task.stopping || task.status() == TaskStatus::Lost).into());
        }
        Ok(code)
    }
}

pub async fn detach(context: &Context, task_id: String) -> Result<u8> {
    let client = &context.client;
    let detached = call!(client.tasks.detach_task(DetachTaskRequest { task_id, ..Default::default() })).await?;
    context.show(&detached, |detached| print::summary(&detached.task.clone().unwrap_or_default()))
}

pub async fn signal(context: &Context, task_id: String, name: &str) -> Result<u8> {
    let named = format!("SIG{}", name.to_uppercase().trim_start_matches("SIG")).parse::<nix::sys::signal::Signal>();
    let signal = named
        .map(|signal| signal as i32)
        .or(name.parse())
        .ok()
        .with_context(|| format!("{name:?} is not a signal's name or number"))?;
    context
        .client
        .tasks()
        .signal_task(SignalTaskRequest { task_id, signal, ..Default::default() })
        .await
        .map_err(sidework_client::Error::from)?;
    Ok(0)
}
