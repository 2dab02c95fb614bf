//! sidework's command line. It is a plain caller of the public API, through the client crate.

mod admin;
mod agents;
mod attach;
mod doctor;
mod interruptions;
mod print;
mod questions;
mod run;
mod tasks;
mod terminal;
mod top;
mod workflows;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
pub use print::report;
use sidework_client::{Client, Target, v1::*};

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// The local server's folder [default: ~/.local/state/sidework]
    #[arg(long, global = true, env = "SIDEWORK_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The session to work in [default: default]
    #[arg(long, short, global = true, env = "SIDEWORK_SESSION", value_name = "ID")]
    session: Option<String>,
    /// Print the server's answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Options {
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(sidework_client::default_state_dir)
    }
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    #[command(flatten)]
    Call(Box<Call>),
    /// Check the services, settings, providers and definitions
    Doctor,
    /// Print the owner's token for TCP, or issue, list and revoke others
    Token {
        #[command(subcommand)]
        action: Option<admin::Tokens>,
    },
    /// Stop the tasks and the server
    Shutdown {
        /// Leave the tasks running for the next server
        #[arg(long)]
        keep_tasks: bool,
    },
}

/// The commands that start a local server if none runs.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Call {
    /// Run a command, show its output and exit with its code; Ctrl+B moves it to the background
    Run(run::Run),
    /// Start a command in the background and print its id
    Start(run::Start),
    /// List tasks, or show one
    Tasks(tasks::List),
    /// Print a task's output
    Output(tasks::Output),
    /// Wait for tasks to end, or for a pattern or a port
    Wait(tasks::Wait),
    /// Stop a task and all that it started
    Stop(tasks::Stop),
    /// Move a foreground task to the background
    Detach { task_id: String },
    /// Connect this terminal to a command; Ctrl+] leaves it running
    Attach { task_id: String },
    /// Send a signal, such as INT or HUP, to a command
    Signal { task_id: String, signal: String },
    /// List, show and direct subagents
    Agents(agents::Agents),
    /// List the questions that wait for an answer
    Questions(questions::List),
    /// Answer a question, with a picker if no answer is given
    Answer(questions::Respond),
    /// List, run, watch and resume workflows
    Workflow(workflows::Workflow),
    /// List the runners, or drain or remove one
    Runners {
        #[command(subcommand)]
        action: Option<admin::Runners>,
    },
    /// Show who started and stopped what
    Audit(admin::Audit),
    /// Watch all sessions and tasks live
    Top,
    /// Give sidework's tools to an MCP host, over stdio
    Mcp {
        /// Keep each call within this, since hosts give up on a slow one; 0 for no limit
        #[arg(long, value_parser = duration, default_value = "50s", value_name = "TIME")]
        max_wait: Duration,
    },
}

/// What every command works with.
struct Context {
    client: Client,
    session_id: String,
    json: bool,
    /// The server shares this machine, so this folder and environment mean something to it.
    local: bool,
}

impl Context {
    async fn open(options: &Options, target: &Target) -> Result<Context> {
        Ok(Context {
            client: Client::connect_or_start(target, &std::env::current_exe()?).await?,
            session_id: options.session.clone().unwrap_or_default(),
            json: options.json,
            local: matches!(target, Target::Local(_)),
        })
    }

    fn base_env(&self) -> BTreeMap<String, String> {
        if self.local { sidework_client::local_env() } else { BTreeMap::new() }
    }

    fn folder(&self, given: Option<&PathBuf>) -> Result<String> {
        let folder = match given {
            _ if self.local => std::path::absolute(given.map_or(".".as_ref(), PathBuf::as_path))
                .context("cannot tell the current folder")?,
            given => given.cloned().unwrap_or_default(),
        };
        folder.into_os_string().into_string().ok().context("the folder's name is not valid UTF-8")
    }

    /// People pass an agent's id where a task's is meant, so that stands for its latest turn.
    async fn task_id(&self, given: String) -> String {
        let client = &self.client;
        if !given.starts_with("agent-") {
            return given;
        }
        let found = sidework_client::call!(
            client.agents.get_agent(GetAgentRequest { agent_id: given.clone(), ..Default::default() })
        )
        .await;
        found.ok().and_then(|found| found.agent).map_or(given, |agent| agent.task_id)
    }

    fn start_request(&self, spec: start_task_request::Spec, timeout: Option<Duration>) -> StartTaskRequest {
        StartTaskRequest {
            session_id: self.session_id.clone(),
            timeout: timeout.map(sidework_client::time::to_wire),
            base_env: self.base_env(),
            spec: Some(spec),
            ..Default::default()
        }
    }
}

/// `90`, `90s` or `1m 30s`.
fn duration(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

/// Returns the exit code.
pub async fn run(options: Options, command: Command) -> Result<u8> {
    let target = Target::from_env(options.state_dir());
    match command {
        Command::Shutdown { keep_tasks } => shut_down(&target, keep_tasks).await,
        Command::Doctor => doctor::run(&options, &target).await,
        Command::Token { action: Some(action) } => action.execute(&Context::open(&options, &target).await?).await,
        Command::Token { action: None } => {
            let path = options.state_dir().join("token");
            let token = std::fs::read_to_string(&path);
            print::line(
                token.with_context(|| format!("cannot read {}, which `sidework serve` makes", path.display()))?.trim(),
            )
        }
        Command::Call(call) => call.execute(options, target).await,
    }
}

impl Call {
    async fn execute(self, options: Options, target: Target) -> Result<u8> {
        let context = &Context::open(&options, &target).await?;
        match self {
            Call::Run(run) => run.execute(context).await,
            Call::Start(start) => start.execute(context).await,
            Call::Tasks(list) => list.execute(context).await,
            Call::Output(output) => output.execute(context).await,
            Call::Wait(wait) => wait.execute(context).await,
            Call::Stop(stop) => stop.execute(context).await,
            Call::Detach { task_id } => tasks::detach(context, context.task_id(task_id).await).await,
            Call::Attach { task_id } => attach::attach(context, &task_id).await,
            Call::Signal { task_id, signal } => tasks::signal(context, task_id, &signal).await,
            Call::Agents(agents) => agents.execute(context).await,
            Call::Questions(list) => list.execute(context).await,
            Call::Answer(respond) => respond.execute(context).await,
            Call::Workflow(workflow) => workflow.execute(context).await,
            Call::Runners { action } => admin::runners(context, action).await,
            Call::Audit(audit) => audit.execute(context).await,
            Call::Top => top::run(context).await,
            Call::Mcp { max_wait } => {
                let opening = OpenSessionRequest {
                    session_id: context.session_id.clone(),
                    workspace: context.folder(None)?,
                    base_env: context.base_env(),
                    ..Default::default()
                };
                sidework_mcp::serve(context.client.clone(), opening, max_wait).await.map(|()| 0)
            }
        }
    }
}

async fn shut_down(target: &Target, keep_tasks: bool) -> Result<u8> {
    let client = match (Client::connect(target).await, target) {
        (Err(_), Target::Local(_)) => {
            target.check_not_deployed()?;
            return print::line("No server is running.");
        }
        (client, _) => client?,
    };
    client
        .server()
        .shutdown(ShutdownRequest { keep_tasks, ..Default::default() })
        .await
        .map_err(sidework_client::Error::from)?;
    // Only once it has let go of its folder can another server be started there.
    if let Target::Local(state_dir) = target {
        for lock in ["coordinator.lock", "server.lock"] {
            let _ = std::fs::File::open(state_dir.join(lock)).and_then(|lock| lock.lock());
        }
    }
    Ok(0)
}
