//! Every setting with its default. `docs/settings.md` explains each.

mod load;
mod units;

use std::{collections::BTreeMap, path::PathBuf};

pub use load::Source;
use serde::{Deserialize, Serialize};
pub use units::{Count, Size, Span};

/// The tenant of the socket and of the state folder's token.
pub const LOCAL_TENANT: &str = "local";

macro_rules! sections {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = $default:expr,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name { $(pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }
    )*};
}

sections! {
    Settings {
        server: Server = Server::default(),
        tasks: Tasks = Tasks::default(),
        agents: Agents = Agents::default(),
        tools: Tools = Tools::default(),
        output: Output = Output::default(),
        runner: Runner = Runner::default(),
        mcp_servers: BTreeMap<String, McpServer> = BTreeMap::new(),
        store: Store = Store::default(),
        providers: BTreeMap<String, Provider> = BTreeMap::new(),
        models: BTreeMap<String, Model> = BTreeMap::new(),
        subagents: Subagents = Subagents::default(),
        workflows: Workflows = Workflows::default(),
        cluster: Cluster = Cluster::default(),
        tenants: BTreeMap<String, Quotas> = BTreeMap::new(),
        audit: Audit = Audit::default(),
        metrics: Metrics = Metrics::default(),
        log: Log = Log::default(),
        traces: Traces = Traces::default(),
    }
    Server {
        listen: String = "127.0.0.1:7433".into(),
        tls_cert: String = String::new(),
        tls_key: String = String::new(),
        private_network: bool = false,
    }
    /// How services that run apart find and trust each other.
    Cluster {
        credentials: String = String::new(),
        listen: String = String::new(),
        coordinators: Vec<String> = Vec::new(),
        subagents: Vec<String> = Vec::new(),
        ping: Span = Span::secs(5),
        lease: Span = Span::secs(30),
        runner_lost_after: Span = Span::secs(600),
    }
    Quotas {
        max_tasks: Count = Count(1024),
        max_agents: Count = Count(128),
        max_sessions: Count = Count(10_000),
        max_daily_tokens: Count = Count(1_000_000_000),
    }
    Audit {
        retention: Span = Span::secs(90 * 86_400),
    }
    Metrics {
        listen: String = String::new(),
        private_network: bool = false,
    }
    Log {
        format: LogFormat = LogFormat::Text,
    }
    Traces {
        endpoint: String = String::new(),
    }
    Tasks {
        max_running: Count = Count(256),
        kill_grace: Span = Span::secs(5),
        auto_detach: bool = true,
        detach_after: Span = Span::secs(60),
        lost_caller_grace: Span = Span::secs(10),
        keep_alive_on_exit: bool = false,
        retention: Span = Span::secs(30 * 86_400),
    }
    /// The tree of agents, which the coordinator keeps.
    Agents {
        max_running: Count = Count(25),
        max_depth: Count = Count(3),
        max_per_tree: Count = Count(200),
        turn_timeout: Span = Span::secs(2 * 3600),
        release_foreground_after: Span = Span::secs(30 * 60),
        release_background_after: Span = Span::secs(2 * 3600),
    }
    Tools {
        disabled: Vec<String> = Vec::new(),
    }
    Output {
        max_per_task: Size = Size(256 << 20),
        max_total: Size = Size(10 << 30),
    }
    Runner {
        capacity: Count = Count(8192),
        tenant: String = LOCAL_TENANT.into(),
        labels: Vec<String> = Vec::new(),
        listen: String = "0.0.0.0:7435".into(),
        advertise: String = String::new(),
        user: String = String::new(),
        worktrees: String = String::new(),
        cgroup: String = String::new(),
        plugins: Vec<PathBuf> = Vec::new(),
    }
    McpServer {
        command: Vec<String> = Vec::new(),
        env: BTreeMap<String, String> = BTreeMap::new(),
    }
    Store {
        url: String = String::new(),
        connections: Count = Count(8),
    }
    /// The model loops, which the subagent service runs.
    Subagents {
        listen: String = "0.0.0.0:7436".into(),
        max_steps: Count = Count(200),
        max_tokens: Count = Count(20_000_000),
        max_tree_steps: Count = Count(5000),
        max_tree_tokens: Count = Count(100_000_000),
        max_repeats: Count = Count(20),
        max_attempts: Count = Count(8),
        retry_delay: Span = Span(std::time::Duration::from_millis(500)),
        max_retry_delay: Span = Span::secs(120),
        stall_timeout: Span = Span::secs(300),
        resume: Resume = Resume::default(),
    }
    Resume {
        on_unavailable_model: OnModelChange = OnModelChange::Block,
        on_workspace_changed: OnChange = OnChange::ResumeWithNotice,
        on_definition_changed: OnChange = OnChange::ResumeWithNotice,
    }
    Workflows {
        max_concurrent: Count = Count(16),
        max_agents: Count = Count(1000),
        max_memory: Size = Size(256 << 20),
        max_busy: Span = Span::secs(30),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnModelChange {
    Block,
    RouteCurrent,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnChange {
    ResumeWithNotice,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    Openai,
    OpenaiResponses,
    Anthropic,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    pub api: Api,
    pub base_url: Option<String>,
    pub api_key_env: Option<String>,
}

/// An alias. What it leaves out is inherited. In the file a bare string stands for `model`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub model: Option<String>,
    pub reasoning_effort: Option<String>,
    pub max_tokens: Option<Count>,
    pub context_window: Option<Count>,
}

pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// A named level, or a thinking budget in tokens.
pub fn is_effort(text: &str) -> bool {
    EFFORTS.contains(&text) || text.parse::<u32>().is_ok_and(|budget| budget > 0)
}

impl Settings {
    /// The server's owner has none unless it sets some.
    pub fn quotas(&self, tenant: &str) -> Option<Quotas> {
        self.tenants.get(tenant).cloned().or_else(|| (tenant != LOCAL_TENANT).then(Quotas::default))
    }

    /// The variables that hold provider keys.
    pub fn key_variables(&self) -> Vec<String> {
        let named = self.providers.values().filter_map(|provider| provider.api_key_env.clone());
        named.chain(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"].map(String::from)).collect()
    }
}

impl Runner {
    /// A bare word is a label with an empty value.
    pub fn label_map(&self) -> BTreeMap<String, String> {
        let pairs = self.labels.iter().map(|label| label.split_once('=').unwrap_or((label, "")));
        pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()
    }
}

impl Output {
    /// One task may not take so much of the total that no other log could be kept.
    pub fn task_cap(&self) -> u64 {
        self.max_per_task.0.min(self.max_total.0 / 2)
    }
}
