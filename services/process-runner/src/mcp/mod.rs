//! `McpService`: runs the MCP servers that subagents may use.

mod connection;

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use sidework_proto::runner::{mcp_service_server::McpService, *};
use sidework_serving::{Reply, reply};
use sidework_settings::{McpServer, Settings};
use tokio::{sync::Mutex, time::timeout};
use tonic::Request;

use self::connection::Connection;

const STARTUP: Duration = Duration::from_secs(30);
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
            State::Connected(connection) if connection.is_open() => return Ok(connection.clone()),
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
        Connection::open(name, command).await
    }

    async fn call(self: &Arc<Self>, request: CallMcpToolRequest) -> Result<CallMcpToolResponse> {
        let server = self
            .servers
            .keys()
            .rfind(|server| request.name.starts_with(&format!("mcp__{server}__")))
            .context("there is no such MCP server")?;
        let connection = self.connect(&request.workspace, server).await?;
        connection.call(&request.name, serde_json::from_str(&request.arguments_json)?).await
    }
}

#[tonic::async_trait]
impl McpService for McpServers {
    async fn list_mcp_tools(self: Arc<Self>, request: Request<ListMcpToolsRequest>) -> Reply<ListMcpToolsResponse> {
        let tools_of =
            async |name: &str| anyhow::Ok(self.connect(&request.get_ref().workspace, name).await?.tools().await);
        let listed =
            futures::future::join_all(self.servers.keys().map(|name| tools_of(name)).collect::<Vec<_>>()).await;
        let mut listing = ListMcpToolsResponse::default();
        for (name, tools) in self.servers.keys().zip(listed) {
            match tools {
                Ok(tools) => listing.tools.extend(tools),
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
