//! `workflow` and its subcommands.

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use futures::TryStreamExt;
use sidework_client::{
    Client, call,
    v1::{start_task_request::Spec, *},
};
use sidework_output::{one_line, prefix};

use crate::{Context, attach, print};

#[derive(Args)]
pub struct Workflow {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// List the saved workflows and the session's runs (the default)
    List,
    /// Run a script, show its progress and print its value
    Run {
        /// A script's path, or a saved workflow's name
        source: String,
        #[command(flatten)]
        launch: Launch,
    },
    /// Show a run's progress until it ends
    Watch { run_id: String },
    /// Run a script again, paying only for the agent calls that changed or failed
    Resume {
        run_id: String,
        /// [default: that run's script file, as it is now]
        source: Option<String>,
        #[command(flatten)]
        launch: Launch,
    },
}

#[derive(Args)]
struct Launch {
    /// The script's `args`, as JSON
    #[arg(long, value_name = "JSON")]
    args: Option<String>,
    /// Output tokens that its agents may use
    #[arg(long, value_name = "TOKENS")]
    budget: Option<i64>,
    /// Print the run's id at once
    #[arg(long, short)]
    background: bool,
}

impl Workflow {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let client = &context.client;
        match self.action.unwrap_or(Action::List) {
            Action::List => list(context).await,
            Action::Run { source, launch } => launch.execute(context, source, String::new()).await,
            Action::Watch { run_id } => watch(context, run_id).await,
            Action::Resume { run_id, source, launch } => {
                let earlier =
                    call!(client.tasks.get_task(GetTaskRequest { task_id: run_id.clone(), ..Default::default() }))
                        .await?
                        .task;
                let same = earlier
                    .as_ref()
                    .and_then(Task::workflow)
                    .map(|run| run.source.clone())
                    .filter(|source| source != "inline");
                launch
                    .execute(
                        context,
                        source.or(same).context("that run had no script file; name the script to run")?,
                        run_id,
                    )
                    .await
            }
        }
    }
}

impl Launch {
    async fn execute(self, context: &Context, source: String, resume_from_run_id: String) -> Result<u8> {
        let (script_path, name) = if source.contains('/') || source.ends_with("js") && source.contains('.') {
            (source, String::new())
        } else {
            (String::new(), source)
        };
        let (args_json, token_budget, cwd) =
            (self.args.unwrap_or_default(), self.budget.unwrap_or(0), context.folder(None)?);
        let spec =
            WorkflowSpec { script_path, name, args_json, resume_from_run_id, token_budget, cwd, ..Default::default() };
        let interruptions = crate::interruptions::Interruptions::listen()?;
        let started = context.client.start(context.start_request(Spec::Workflow(spec), None)).await?;
        let run = started.task.as_ref().and_then(Task::workflow).cloned().unwrap_or_default();
        if !run.warning.is_empty() {
            print::note(one_line(&format!("warning: {}", run.warning)));
        }
        if self.background {
            return context.show(&started, |_| run.run_id);
        }
        let stop = StopTaskRequest {
            task_id: run.run_id.clone(),
            reason: "interrupted from the command line".into(),
            ..Default::default()
        };
        let stop = async {
            let client = &context.client;
            interruptions.reach(1).await;
            tokio::spawn(call!(client.tasks.stop_task(stop)));
            interruptions.reach(2).await;
        };
        let code = tokio::select! { code = watch(context, run.run_id) => code, () = stop => Ok(1) };
        interruptions.pass_on();
        code
    }
}

async fn list(context: &Context) -> Result<u8> {
    let client = &context.client;
    let saved =
        call!(client.workflows.list_workflows(ListWorkflowsRequest {
            session_id: context.session_id.clone(),
            cwd: context.folder(None)?
        }))
        .await?;
    let runs = crate::tasks::list(
        context,
        ListTasksRequest { kind: "workflow".into(), active_only: Some(false), ..Default::default() },
        20,
    )
    .await?
    .tasks;
    context.show(&saved, |saved| {
        print::problems(&saved.problems);
        let workflows =
            saved.workflows.iter().map(|workflow| vec![workflow.name.clone(), workflow.description.clone()]);
        let row = |task: &Task| {
            vec![
                task.task_id.clone(),
                print::status(task),
                print::elapsed(task),
                task.workflow().map(|run| run.name.clone()).unwrap_or_default(),
            ]
        };
        let workflows =
            print::table(&["NAME", "DESCRIPTION"], workflows, "No saved workflows; they go in .claude/workflows/.");
        format!("{workflows}\n\n{}", print::table(&["RUN", "STATUS", "TIME", "NAME"], runs.iter().map(row), "No runs."))
    })
}

/// Progress goes to stderr, and the run's value to stdout.
async fn watch(context: &Context, run_id: String) -> Result<u8> {
    let open = async |client: Client, request| client.workflows().watch_run(request).await;
    let advance = |request: &mut WatchRunRequest, seen: &WatchRunResponse| {
        request.position = seen.event.as_ref().map_or(request.position, |event| event.position);
        false
    };
    let mut updates = Box::pin(context.client.resume(
        WatchRunRequest { run_id: run_id.clone(), ..Default::default() },
        open,
        advance,
    ));
    let (mut task, mut started, mut ended) = (None, 0, 0);
    while let Some(update) = updates.try_next().await? {
        if context.json {
            print::json("WatchRunResponse", &update)?;
        } else if let Some(event) = &update.event {
            started += usize::from(event.kind() == RunEventKind::AgentStarted);
            ended += usize::from(event.kind() == RunEventKind::AgentEnded);
            describe(event, started.max(ended), ended).into_iter().for_each(|line| print::note(one_line(&line)));
        } else if let (None, Some(run)) = (&task, update.task.as_ref().and_then(Task::workflow)) {
            print::note(one_line(&format!("{run_id} {}: {}", run.name, run.summary)));
        }
        task = update.task.or(task);
    }
    let task = task.unwrap_or_default();
    if !context.json {
        let WorkflowProgress { agents_completed, agents_cached, agents_failed, output_tokens, .. } =
            task.workflow().and_then(|run| run.progress.clone()).unwrap_or_default();
        print::note(print::summary(&task));
        print::note(format_args!(
            "{agents_completed} agents completed ({agents_cached} cached), {agents_failed} failed, {output_tokens} output tokens, {}",
            print::elapsed(&task)
        ));
        if task.status() == TaskStatus::Completed {
            attach::follow(context, &run_id, 0).await?;
            print::line("")?;
        }
    }
    Ok(print::exit_code(&task))
}

fn describe(event: &RunEvent, started: usize, ended: usize) -> Option<String> {
    let name = if event.phase.is_empty() { event.text.clone() } else { format!("{}: {}", event.phase, event.text) };
    Some(match (event.kind(), event.outcome.as_str()) {
        (RunEventKind::Phase, _) => format!("== {name}"),
        (RunEventKind::AgentStarted, _) if event.cached => return None,
        (RunEventKind::AgentStarted, _) => format!("[{ended}/{started}] started    {name}"),
        (RunEventKind::AgentEnded, "failed") => {
            format!("[{ended}/{started}] failed     {name} ({})", prefix(&event.result, 200))
        }
        (RunEventKind::AgentEnded, outcome) => {
            format!("[{ended}/{started}] {:<10} {name}", if event.cached { "cached" } else { outcome })
        }
        (RunEventKind::Log | RunEventKind::Unspecified, _) => format!("   {name}"),
    })
}
