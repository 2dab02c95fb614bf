//! `McpService`: runs the MCP servers that subagents may use.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{sys::signal::Signal, unistd::Pid};
use rmcp::{RoleClient, ServiceExt, service::RunningService};
use serde_json::json;
use sidework_output::{VIEW_BYTES, prefix};
use sidework_proto::{
    json as wire,
    runner::{mcp_service_server::McpService, *},
    v1::Tool,
};
use sidework_serving::{Reply, reply};
use sidework_settings::{McpServer, Settings};
use tokio::{process::Child, sync::Mutex, time::timeout};
use tonic::Request;

const STARTUP: Duration = Duration::from_secs(30);
const LONGEST_CALL: Duration = Duration::from_secs(300);
/// A server that nobody has used for between one and two of these is ended.
const IDLE: Duration = Duration::from_secs(600);

/// How long a server that did not answer is left alone, so that it does not hold up every agent's start.
const REST: Duration = Duration::from_secs(60);
const NO_ANSWER: &str = "it did not answer within 30 s";

type Slot = Arc<Mutex<State>>;

#[derive(Default)]
enum State {
    #[default]
    Unstarted,
    Connected(Arc<Connection>),
    Hung(std::time::Instant),
}

pub struct McpServers {
    own_folder: PathBuf,
    servers: BTreeMap<String, McpServer>,
    withheld: Vec<String>,
    user: crate::user::WorkUser,
    /// By workspace and name, each with whether it has been used lately.
    running: parking_lot::Mutex<HashMap<(String, String), (Slot, bool)>>,
}

struct Connection {
    peer: RunningService<RoleClient, ()>,
    /// Each as subagents see it, and its name on the server.
    tools: Vec<(Tool, String)>,
    _process: Process,
}

struct Process(Child);

impl Drop for Process {
    /// The child has not been reaped, so its group's number is still its own.
    fn drop(&mut self) {
        let Some(pid) = self.0.id() else { return };
        sidework_proctree::descendants(pid as i32).iter().for_each(|process| process.signal(Signal::SIGKILL as i32));
        let _ = nix::sys::signal::killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
    }
}

impl McpServers {
    pub fn new(own_folder: PathBuf, settings: &Settings, user: crate::user::WorkUser) -> McpServers {
        McpServers {
            own_folder,
            servers: settings.mcp_servers.clone(),
            withheld: settings.key_variables(),
            user,
            running: Default::default(),
        }
    }

    async fn connect(self: &Arc<Self>, workspace: &str, name: &str) -> Result<Arc<Connection>> {
        let key = (workspace.to_owned(), name.to_owned());
        let slot = {
            let mut running = self.running.lock();
            let (slot, used) = running.entry(key.clone()).or_insert_with(|| {
                tokio::spawn(self.clone().end_when_idle(key));
                Default::default()
            });
            *used = true;
            slot.clone()
        };
        let mut slot = slot.lock().await;
        match &*slot {
            State::Connected(connection) if !connection.peer.is_transport_closed() => return Ok(connection.clone()),
            State::Hung(since) if since.elapsed() < REST => anyhow::bail!(NO_ANSWER),
            _ => {}
        }
        let Ok(started) = timeout(STARTUP, self.start(workspace, name)).await else {
            *slot = State::Hung(std::time::Instant::now());
            anyhow::bail!(NO_ANSWER)
        };
        let connection = Arc::new(started?);
        *slot = State::Connected(connection.clone());
        Ok(connection)
    }

    async fn end_when_idle(self: Arc<Self>, key: (String, String)) {
        loop {
            tokio::time::sleep(IDLE).await;
            let mut running = self.running.lock();
            if !running.get_mut(&key).is_some_and(|(_, used)| std::mem::take(used)) {
                running.remove(&key);
                return;
            }
        }
    }

    async fn start(&self, workspace: &str, name: &str) -> Result<Connection> {
        let server = &self.servers[name];
        let (program, arguments) = server.command.split_first().context("its command is empty")?;
        let mut command = self.user.command(program);
        for name in &self.withheld {
            command.env_remove(name);
        }
        command.args(arguments).envs(&server.env).current_dir(self.own_folder.join(workspace));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        // SAFETY: prctl is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let mut process = Process(command.spawn().with_context(|| format!("cannot run {program:?}"))?);
        let peer = ().serve(process.0.stdout.take().zip(process.0.stdin.take()).context("it has no pipes")?).await?;
        let describe = |tool: rmcp::model::Tool| {
            let name = sidework_proto::plain_tool_name(&format!("mcp__{name}__{}", tool.name));
            let (description, input_schema) =
                (tool.description.unwrap_or_default().into(), Some(wire::to_struct((*tool.input_schema).clone())));
            (Tool { name, description, input_schema, needs: 0 }, tool.name.into())
        };
        let fits =
            |tool: &rmcp::model::Tool| tool.input_schema.values().all(|part| wire::depth(part) < wire::MAX_DEPTH - 2);
        let mut tools: Vec<(Tool, String)> =
            peer.list_all_tools().await?.into_iter().filter(fits).map(describe).collect();
        // Renaming one of two that share a name would let it slip past a denial, so only the first is offered.
        let mut names = std::collections::HashSet::new();
        tools.retain(|(tool, _)| names.insert(tool.name.clone()));
        Ok(Connection { tools, peer, _process: process })
    }

    async fn call(self: &Arc<Self>, request: CallMcpToolRequest) -> Result<CallMcpToolResponse> {
        let server = self
            .servers
            .keys()
            .rfind(|server| request.name.starts_with(&format!("mcp__{server}__")))
            .context("there is no such MCP server")?;
        let connection = self.connect(&request.workspace, server).await?;
        let (_, name) = connection
            .tools
            .iter()
            .find(|(tool, _)| tool.name == request.name)
            .context("its server has no such tool")?;
        let call = serde_json::from_value(
            json!({ "name": name, "arguments": serde_json::from_str::<serde_json::Value>(&request.arguments_json)? }),
        )?;
        let result = serde_json::to_value(
            timeout(LONGEST_CALL, connection.peer.call_tool(call))
                .await
                .context("it gave no result within 300 s")??,
        )?;
        let part = |part: &serde_json::Value| {
            // A link may be the only word of where the tool put its work.
            if part["type"] == "resource_link" {
                return format!("[a link to {}: {}]", part["name"], part["uri"].as_str().unwrap_or_default());
            }
            part["text"]
                .as_str()
                .or(part["resource"]["text"].as_str())
                .map_or_else(|| format!("[{} content is not shown]", part["type"]), String::from)
        };
        let parts: Vec<_> = result["content"].as_array().into_iter().flatten().map(part).collect();
        let structured = result.get("structuredContent").filter(|_| parts.is_empty());
        let text = structured.map_or_else(|| parts.join("\n"), serde_json::Value::to_string);
        let cut = if text.len() > 2 * VIEW_BYTES { "\n[the rest is cut]" } else { "" };
        Ok(CallMcpToolResponse {
            text: format!("{}{cut}", prefix(&text, 2 * VIEW_BYTES)),
            is_error: result["isError"] == true,
        })
    }
}

#[tonic::async_trait]
impl McpService for McpServers {
    async fn list_mcp_tools(self: Arc<Self>, request: Request<ListMcpToolsRequest>) -> Reply<ListMcpToolsResponse> {
        let connecting: Vec<_> =
            self.servers.keys().map(|name| self.connect(&request.get_ref().workspace, name)).collect();
        let mut listing = ListMcpToolsResponse::default();
        for (name, connection) in self.servers.keys().zip(futures::future::join_all(connecting).await) {
            match connection {
                Ok(connection) => listing.tools.extend(connection.tools.iter().map(|(tool, _)| tool.clone())),
                Err(error) => drop(listing.faults.insert(name.clone(), format!("{error:#}"))),
            }
        }
        reply(Ok(listing))
    }

    async fn call_mcp_tool(self: Arc<Self>, request: Request<CallMcpToolRequest>) -> Reply<CallMcpToolResponse> {
        let failed = |error| CallMcpToolResponse { text: format!("The MCP tool failed: {error:#}"), is_error: true };
        reply(Ok(self.call(request.into_inner()).await.unwrap_or_else(failed)))
    }
}
