//! One running MCP server: its process, its tools, and their results as text.

use std::{
    collections::HashSet,
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{sys::signal::Signal, unistd::Pid};
use rmcp::{
    ClientHandler, RoleClient,
    model::ProtocolVersion,
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, NotificationContext, RunningService},
};
use serde_json::{Value, json};
use sidework_output::{VIEW_BYTES, prefix};
use sidework_proto::{json as wire, runner::CallMcpToolResponse, v1::Tool};
use tokio::{
    process::{Child, Command},
    time::timeout,
};

const LONGEST_CALL: Duration = Duration::from_secs(300);
/// A server that is busy with a call must not hold up other agents' turns, so its last list then stands.
const RELISTING: Duration = Duration::from_secs(2);
/// After its input is closed, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

pub struct Connection {
    name: String,
    peer: RunningService<RoleClient, ListChanges>,
    /// It has no handshake, and so tells of no change unasked.
    stateless: bool,
    /// Each as subagents see it, and its name on the server.
    tools: parking_lot::Mutex<Vec<(Tool, String)>>,
    _process: Process,
}

#[derive(Default)]
struct ListChanges(AtomicBool);

impl ClientHandler for ListChanges {
    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Process(Option<Child>);

impl Drop for Process {
    fn drop(&mut self) {
        let Some((pid, child)) = self.0.take().and_then(|child| Some((child.id()? as i32, child))) else { return };
        // Once it has left, its children can no longer be found through it.
        let mut family = sidework_proctree::descendants(pid);
        tokio::spawn(async move {
            for signal in [Signal::SIGTERM, Signal::SIGKILL] {
                tokio::time::sleep(GRACE).await;
                family.extend(sidework_proctree::descendants(pid));
                family.iter().filter(|process| process.group != pid).for_each(|process| process.signal(signal as i32));
                let _ = nix::sys::signal::killpg(Pid::from_raw(pid), signal);
            }
            // Until it is reaped, its group's number is still its own.
            drop(child);
        });
    }
}

impl Connection {
    /// The handshake is tried first, since some older servers crash on any other opening.
    pub async fn open(name: &str, mut command: Command) -> Result<Connection> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        // SAFETY: prctl is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        match Connection::open_by(ClientLifecycleMode::Initialize, name, &mut command).await {
            Err(refusal) if matches!(refusal.downcast_ref(), Some(ClientInitializeError::JsonRpcError(_))) => {
                let discovery =
                    ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] };
                Connection::open_by(discovery, name, &mut command).await.context(refusal)
            }
            opened => opened,
        }
    }

    async fn open_by(lifecycle: ClientLifecycleMode, name: &str, command: &mut Command) -> Result<Connection> {
        let spawned = command.spawn();
        let mut child = spawned.with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        let (pipes, _process) = (child.stdout.take().zip(child.stdin.take()), Process(Some(child)));
        let stateless = lifecycle != ClientLifecycleMode::Initialize;
        let peer = ListChanges::default().serve_with_lifecycle(pipes.context("it has no pipes")?, lifecycle).await?;
        let connection = Connection { name: name.into(), peer, stateless, tools: Default::default(), _process };
        connection.list().await.map(|()| connection)
    }

    pub fn is_open(&self) -> bool {
        !self.peer.is_transport_closed()
    }

    pub async fn tools(&self) -> Vec<Tool> {
        let changed = &self.peer.service().0;
        if (changed.swap(false, Ordering::Relaxed) || self.stateless)
            && !matches!(timeout(RELISTING, self.list()).await, Ok(Ok(())))
        {
            changed.store(true, Ordering::Relaxed);
        }
        self.tools.lock().iter().map(|(tool, _)| tool.clone()).collect()
    }

    async fn list(&self) -> Result<()> {
        let describe = |tool: rmcp::model::Tool| {
            let name = sidework_proto::plain_tool_name(&format!("mcp__{}__{}", self.name, tool.name));
            let (description, input_schema) =
                (tool.description.unwrap_or_default().into(), Some(wire::to_struct((*tool.input_schema).clone())));
            (Tool { name, description, input_schema, needs: 0 }, tool.name.into())
        };
        let fits =
            |tool: &rmcp::model::Tool| tool.input_schema.values().all(|part| wire::depth(part) < wire::MAX_DEPTH - 2);
        let mut tools: Vec<(Tool, String)> =
            self.peer.list_all_tools().await?.into_iter().filter(fits).map(describe).collect();
        // Renaming one of two that share a name would let it slip past a denial, so only the first is offered.
        let mut names = HashSet::new();
        tools.retain(|(tool, _)| names.insert(tool.name.clone()));
        *self.tools.lock() = tools;
        Ok(())
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Result<CallMcpToolResponse> {
        let name = self.tools.lock().iter().find(|(offered, _)| offered.name == tool).map(|(_, name)| name.clone());
        let call = json!({ "name": name.context("its server has no such tool")?, "arguments": arguments });
        let result = timeout(LONGEST_CALL, self.peer.call_tool(serde_json::from_value(call)?)).await;
        let result = serde_json::to_value(result.context("it gave no result within 300 s")??)?;
        let text = text_of(&result);
        let cut = if text.len() > 2 * VIEW_BYTES { "\n[the rest is cut]" } else { "" };
        Ok(CallMcpToolResponse {
            text: format!("{}{cut}", prefix(&text, 2 * VIEW_BYTES)),
            is_error: result["isError"] == true,
        })
    }
}

fn text_of(result: &Value) -> String {
    let part = |part: &Value| {
        // A link may be the only word of where the tool put its work.
        if part["type"] == "resource_link" {
            return format!("[a link to {}: {}]", part["name"], part["uri"].as_str().unwrap_or_default());
        }
        part["text"]
            .as_str()
            .or(part["resource"]["text"].as_str())
            .map_or_else(|| format!("[{} content is not shown]", part["type"]), String::from)
    };
    let mut parts: Vec<_> = result["content"].as_array().into_iter().flatten().map(part).collect();
    // Most servers repeat it as text, and Python's wrap a bare value in an object. Others give only a summary.
    let is_said = |structured: &Value| {
        parts.iter().any(|text| {
            let said = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text.as_str()));
            *structured == said || *structured == json!({ "result": said })
        })
    };
    let unsaid = result.get("structuredContent").filter(|structured| !is_said(structured));
    parts.extend(unsaid.map(Value::to_string));
    parts.join("\n")
}
