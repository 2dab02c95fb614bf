//! `StartTask` and `RunTask`, and the start of a command.

use std::{collections::BTreeMap, path::Path};

use futures::{Stream, TryFutureExt};
use sidework_output::prefix;
use sidework_proto::{
    Result, fail, id,
    runner::Launch,
    time::Millis,
    v1::{start_task_request::Spec, task::Details, *},
};

use super::{LONGEST_CALL, agents, questions, started::Started, workers, workflows};
use crate::{
    caller::Caller,
    checks,
    kinds::{self, Executor},
    ledger::{
        Ledger,
        admission::{Draft, Timing},
        replies::Key,
        sessions::SessionRow,
        task_row::Facts,
    },
};

/// How much of a command line the task's record shows.
const SHOWN_COMMAND: usize = 8 << 10;

/// The checked part of a start that every kind shares.
#[derive(Clone, Default)]
pub struct Start {
    pub key: Option<Key>,
    pub description: String,
    pub background: Option<bool>,
    pub timeout: Option<Millis>,
    pub detach_after: Option<Millis>,
    pub base_env: BTreeMap<String, String>,
}

impl Start {
    /// Applies a kind's defaults. Zero means never.
    pub fn timing(&self, background: bool, timeout: Millis, detach_after: Millis) -> Timing {
        let timer = |given: Option<Millis>, default| Some(given.unwrap_or(default)).filter(|span| *span > 0);
        let background = self.background.unwrap_or(background);
        Timing {
            background,
            timeout: timer(self.timeout, timeout),
            detach_after: timer(self.detach_after, detach_after),
        }
    }

    /// The caller's description, or else the start of `fallback`.
    pub fn describe(&self, fallback: &str) -> String {
        match self.description.trim() {
            "" => fallback.trim().chars().take(66).collect(),
            given => given.into(),
        }
    }

    /// Stores a task whose draft needs nothing from the store.
    pub async fn admit(self, caller: &Caller, draft: Draft) -> Result<Started> {
        Started::admit(caller, &draft.id.clone(), move |ledger, caller| {
            ledger.admit(caller, self.key.as_ref(), |_, _| Ok(draft))
        })
        .await
    }

    /// For kinds that prepare something before they are stored, which a repeat must not do again.
    pub async fn earlier(&self, caller: &Caller) -> Result<Option<Started>> {
        let key = self.key.clone();
        match caller.transact(move |ledger, caller| ledger.earlier_start(caller, key.as_ref())).await? {
            Some(row) => Started::rejoin(caller, row.id()).await.map(Some),
            None => Ok(None),
        }
    }

    /// A repeat can begin before its original is stored, and then be refused because of that very task.
    async fn or_earlier(self, caller: &Caller, attempt: impl Future<Output = Result<Started>>) -> Result<Started> {
        match attempt.await {
            Err(refusal) if !refusal.is_transient() => self.earlier(caller).await?.ok_or(refusal),
            started => started,
        }
    }
}

pub async fn start_task(caller: &Caller, request: StartTaskRequest) -> Result<StartTaskResponse> {
    let began = tokio::time::Instant::now();
    let started = start(caller, request).await?;
    let epoch = if started.watch.row.executor() == Executor::Host { started.watch.row.facts.claim.epoch } else { 0 };
    let (task, output) = started.finish(LONGEST_CALL.saturating_sub(began.elapsed())).await?;
    Ok(StartTaskResponse { task: Some(task), output: Some(output), epoch })
}

pub fn run_task(caller: Caller, request: RunTaskRequest) -> impl Stream<Item = Result<RunTaskResponse>> {
    let started = async move {
        let offset = checks::count("offset", request.offset)?;
        Ok(start(&caller, request.into()).await?.stream(offset))
    };
    started.try_flatten_stream()
}

pub async fn start(caller: &Caller, mut request: StartTaskRequest) -> Result<Started> {
    checks::text("description", &request.description, checks::LINE)?;
    let base_env = checks::base_env(std::mem::take(&mut request.base_env))?;
    request.session_id.clear();
    let start = Start {
        key: Key::new(caller, &request.request_id, &request)?,
        description: request.description,
        background: request.run_in_background,
        timeout: checks::span("timeout", request.timeout)?,
        detach_after: checks::span("detach_after", request.detach_after)?,
        base_env: caller.rights().map_or(base_env, |rights| rights.base_env.clone()),
    };
    match request.spec {
        Some(Spec::Process(spec)) => start_command(caller, start, spec).await,
        // Boxed, so that every command does not carry the room that these need.
        Some(Spec::Agent(spec)) => Box::pin(start.clone().or_earlier(caller, agents::start(caller, start, spec))).await,
        Some(Spec::Workflow(spec)) => {
            Box::pin(start.clone().or_earlier(caller, workflows::start(caller, start, spec))).await
        }
        Some(Spec::Question(spec)) => Box::pin(questions::ask(caller, start, spec.items, false)).await,
        Some(Spec::External(spec)) => Box::pin(workers::register(caller, start, spec)).await,
        None => fail!(InvalidArgument, "give one of process, agent, question, workflow and external"),
    }
}

async fn start_command(caller: &Caller, mut start: Start, mut spec: ProcessSpec) -> Result<Started> {
    checks::process(&mut spec)?;
    caller.await_runner().await?;
    let settings = &caller.coordinator.settings.tasks;
    let mut timing = start.timing(false, 0, settings.detach_after.millis());
    if !settings.auto_detach && !timing.background {
        timing.timeout = timing.timeout.into_iter().chain(timing.detach_after.take()).min();
    }
    let line = if spec.argv.is_empty() { &spec.command } else { &spec.argv.join(" ") };
    let description = start.describe(&format!("Bash: {}", prefix(line.trim_start(), 300)));
    let mut details = ProcessDetails {
        command: prefix(line, SHOWN_COMMAND).into(),
        command_truncated: line.len() > SHOWN_COMMAND,

        terminal: spec.terminal.is_some(),
        accepts_input: spec.open_stdin || spec.terminal.is_some(),
        ..ProcessDetails::default()
    };
    let (task_id, key) = (id::draw("bash"), start.key.take());
    let id = task_id.clone();
    let admit = move |ledger: &mut Ledger, caller: &Caller| {
        ledger.admit(caller, key.as_ref(), |ledger, session: &SessionRow| {
            let runner = &ledger.place(&caller.session, session)?.hello;
            details.runner_id = runner.runner_id.clone();
            let folder = Path::new(&runner.workspace).join(caller.folder(&session.session.workspace, &spec.cwd));
            spec.cwd = folder.components().collect::<std::path::PathBuf>().to_string_lossy().into();
            spec.env = session.env.clone().into_iter().chain(std::mem::take(&mut spec.env)).collect();
            details.cwd = spec.cwd.clone();
            let base_env = if start.base_env.is_empty() { session.base_env.clone() } else { start.base_env };
            let launch =
                Launch { spec: Some(spec), base_env, lazy_report: !timing.background && !details.accepts_input };
            let facts = Facts { launch: Some(launch), boot_id: runner.boot_id.clone(), ..Facts::default() };
            Ok(Draft {
                id,
                kind: kinds::PROCESS.into(),
                description,
                details: Details::Process(details),
                facts,
                timing,
            })
        })
    };
    Started::admit(caller, &task_id, admit).await
}
