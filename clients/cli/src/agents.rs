//! `agents` and its subcommands.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use futures::TryStreamExt;
use sidework_client::{
    Client, call, id,
    v1::{start_task_request::Spec, *},
};
use sidework_output::{one_line, prefix};

use crate::{Context, duration, print, run};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Agents {
    /// Show this one in full
    agent_id: Option<String>,
    /// Look in every session
    #[arg(long, short = 'A')]
    all_sessions: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Start an agent and print its answer, or in the background its id
    Start(Start),
    /// Send a message, which continues a settled agent, and print the id of the turn that reads it
    Send { agent_id: String, message: String },
    /// Interrupt its current turn; it can be continued
    Stop { agent_id: String },
    /// Stop it with all under it, for good
    Release { agent_id: String },
    /// Remove a settled agent and its transcript
    Delete { agent_id: String },
    /// Replay its transcript, then follow it live
    Attach { agent_id: String },
    /// List the types that can be started from this folder, and any faults in their files
    Types,
}

#[derive(Args)]
struct Start {
    /// Its type [default: general-purpose]
    #[arg(long = "type", short = 't', value_name = "NAME")]
    subagent_type: Option<String>,
    /// An alias or a model id
    #[arg(long, short)]
    model: Option<String>,
    /// A label of a few words
    #[arg(long, short)]
    description: Option<String>,
    /// Print its id at once
    #[arg(long, short)]
    background: bool,
    /// Wait for it even if its definition says `background: true`
    #[arg(long, conflicts_with = "background")]
    foreground: bool,
    /// Give it a git worktree of its own
    #[arg(long)]
    worktree: bool,
    /// Its workspace [default: this folder]
    #[arg(long, short = 'C', value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Stop its turn after this long; 0 for never [default: 2h]
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    prompt: String,
}

impl Agents {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let client = &context.client;
        let state = |agent: &Option<Agent>| {
            agent.as_ref().map(|agent| format!("{} {}", agent.agent_id, agent.state().word())).unwrap_or_default()
        };
        match (self.action, self.agent_id) {
            (None, None) => list(context, self.all_sessions).await,
            (None, Some(agent_id)) => show(context, agent_id).await,
            (Some(Action::Start(start)), _) => start.execute(context).await,
            (Some(Action::Send { agent_id, message }), _) => {
                let request = SendMessageRequest { agent_id, message, request_id: id::unique(), ..Default::default() };
                let sent = call!(client.agents.send_message(request)).await?;
                sent.notices.iter().for_each(|notice| print::note(one_line(notice)));
                context.show(&sent, |sent| sent.task.clone().unwrap_or_default().task_id)
            }
            (Some(Action::Stop { agent_id }), _) => {
                let stopped =
                    call!(client.agents.interrupt_agent(InterruptAgentRequest { agent_id, ..Default::default() }))
                        .await?;
                context.show(&stopped, |_| "Its turn is interrupted, if it had one.".into())
            }
            (Some(Action::Release { agent_id }), _) => {
                let released =
                    call!(client.agents.release_agent(ReleaseAgentRequest { agent_id, ..Default::default() })).await?;
                context.show(&released, |released| state(&released.agent))
            }
            (Some(Action::Delete { agent_id }), _) => {
                let deleted =
                    call!(client.agents.delete_agent(DeleteAgentRequest { agent_id, ..Default::default() })).await?;
                context.show(&deleted, |_| "Deleted.".into())
            }
            (Some(Action::Attach { agent_id }), _) => attach(context, agent_id).await,
            (Some(Action::Types), _) => types(context).await,
        }
    }
}

impl Start {
    async fn execute(self, context: &Context) -> Result<u8> {
        let spec = AgentSpec {
            prompt: self.prompt,
            subagent_type: self.subagent_type.unwrap_or_default(),
            model: self.model.unwrap_or_default(),
            cwd: context.folder(self.cwd.as_ref())?,
            isolation: if self.worktree { "worktree".into() } else { String::new() },
            ..Default::default()
        };
        let request = StartTaskRequest {
            description: self.description.unwrap_or_default(),
            run_in_background: (self.background || self.foreground).then_some(self.background),
            ..context.start_request(Spec::Agent(spec), self.timeout)
        };
        if !self.background {
            return run::in_front(context, request).await;
        }
        let started = context.client.start(request).await?;
        let turn = started.task.as_ref().and_then(Task::agent).cloned().unwrap_or_default();
        turn.notices.iter().for_each(|notice| print::note(one_line(notice)));
        context.show(&started, |_| turn.agent_id)
    }
}

async fn list(context: &Context, all_sessions: bool) -> Result<u8> {
    let (client, mut found) = (&context.client, ListAgentsResponse::default());
    loop {
        let request = ListAgentsRequest {
            session_id: context.session_id.clone(),
            all_sessions,
            page_token: found.next_page_token,
            limit: 0,
        };
        let page = call!(client.agents.list_agents(request)).await?;
        found.agents.extend(page.agents);
        found.next_page_token = page.next_page_token;
        if found.next_page_token.is_empty() {
            break;
        }
    }
    found.agents.sort_by_cached_key(|agent| (agent.state, agent.label.clone(), agent.agent_id.clone()));
    let row = |agent: &Agent| {
        let tokens = agent.tree_usage.map_or(0, |usage| usage.input_tokens + usage.output_tokens);
        vec![
            agent.agent_id.clone(),
            agent.state().word().into(),
            agent.subagent_type.clone(),
            tokens.to_string(),
            agent.label.clone(),
        ]
    };
    context.show(&found, |found| {
        print::table(&["ID", "STATE", "TYPE", "TOKENS", "LABEL"], found.agents.iter().map(row), "No agents.")
    })
}

async fn show(context: &Context, agent_id: String) -> Result<u8> {
    let client = &context.client;
    let found = call!(client.agents.get_agent(GetAgentRequest { agent_id, ..Default::default() })).await?;
    let agent = found.agent.clone().unwrap_or_default();
    let turn = call!(client.tasks.get_task(GetTaskRequest { task_id: agent.task_id.clone(), ..Default::default() }))
        .await
        .ok()
        .and_then(|found| found.task);
    let remark = if agent.cut_short {
        " (its last turn was cut short)"
    } else if agent.auto_released {
        " (by its timer)"
    } else {
        ""
    };
    let fields = [
        ("state", format!("{}{remark}", agent.state().word())),
        ("id", agent.agent_id),
        ("label", agent.label),
        ("activity", turn.as_ref().and_then(Task::agent).map(|turn| turn.activity.clone()).unwrap_or_default()),
        ("session", agent.session_id),
        ("parent", agent.parent_agent_id),
        ("type", agent.subagent_type),
        ("definition", agent.definition_path),
        ("model", agent.model),
        ("effort", agent.reasoning_effort),
        ("workspace", agent.workspace),
        ("prompt", agent.prompt_excerpt),
        ("turn", agent.task_id),
        ("last ending", agent.last_stop_reason),
        ("last gate", agent.last_gate_verdict),
        ("release at", agent.release_at.map(|at| at.to_string()).unwrap_or_default()),
        ("tokens", print::usage(agent.usage)),
        ("with tree", print::usage(agent.tree_usage)),
    ];
    context.show(&found, |_| print::fields(fields))
}

async fn attach(context: &Context, agent_id: String) -> Result<u8> {
    let open = async |client: Client, request| client.agents().attach_agent(request).await;
    let advance = |request: &mut AttachAgentRequest, seen: &AttachAgentResponse| {
        request.position = request.position.max(seen.entry.as_ref().map_or(0, |entry| entry.position));
        false
    };
    let mut steps =
        Box::pin(context.client.resume(AttachAgentRequest { agent_id, ..Default::default() }, open, advance));
    // What has been shown of the reply that is being written.
    let mut draft = String::new();
    while let Some(step) = steps.try_next().await? {
        if context.json {
            print::json("AttachAgentResponse", &step)?;
            continue;
        }
        let entry = step.entry.unwrap_or_default();
        let shown = if entry.kind() == EntryKind::Delta { String::new() } else { std::mem::take(&mut draft) };
        let (text, tool) = (entry.text.as_str(), &entry.tool);
        let break_off = if shown.is_empty() { "" } else { "\n" };
        let lines = match entry.kind() {
            EntryKind::Delta => {
                draft.push_str(text);
                text.into()
            }
            EntryKind::Assistant => {
                format!("{}\n", text.strip_prefix(&shown).map_or_else(|| format!("\n{text}"), String::from))
            }
            EntryKind::Turn => format!("{break_off}--- turn {text} ---\n"),
            EntryKind::User => format!("{break_off}> {}\n", text.trim_end().replace('\n', "\n> ")),
            EntryKind::ToolCall => format!("{break_off}* {tool} {}\n", prefix(text, 500)),
            EntryKind::ToolResult => {
                let more = if text.lines().count() > 6 { "\n  …" } else { "" };
                let start: Vec<_> = text.lines().take(6).map(|line| prefix(line, 200)).collect();
                format!("  {}{}{more}\n", if entry.is_error { "error: " } else { "" }, start.join("\n  "))
            }
            EntryKind::Note | EntryKind::Unspecified => format!("{break_off}[{text}]\n"),
        };
        print::raw(print::text(&lines).as_bytes(), OutputStream::Stdout)?;
    }
    Ok(0)
}

async fn types(context: &Context) -> Result<u8> {
    let client = &context.client;
    let found = call!(client.agents.list_definitions(ListDefinitionsRequest {
        session_id: context.session_id.clone(),
        cwd: context.folder(None)?
    }))
    .await?;
    let row = |definition: &Definition| {
        let runs = if definition.one_shot {
            "once"
        } else if definition.background {
            "background"
        } else {
            "foreground"
        };
        vec![
            definition.name.clone(),
            definition.source.clone(),
            definition.model.clone(),
            runs.into(),
            prefix(&definition.description, 200).into(),
        ]
    };
    context.show(&found, |found| {
        print::problems(&found.problems);
        print::table(
            &["NAME", "SOURCE", "MODEL", "RUNS", "DESCRIPTION"],
            found.definitions.iter().map(row),
            "No types.",
        )
    })
}
