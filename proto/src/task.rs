//! Conveniences on the generated task types.

use crate::v1::{task::Details, *};

impl TaskStatus {
    /// As it is written for people and models.
    pub fn word(self) -> &'static str {
        match self {
            TaskStatus::Unspecified => "unknown",
            TaskStatus::Running => "running",
            TaskStatus::Completed => "completed",
            TaskStatus::Failed => "failed",
            TaskStatus::TimedOut => "timed_out",
            TaskStatus::Killed => "killed",
            TaskStatus::Lost => "lost",
        }
    }
}

impl AgentState {
    pub fn word(self) -> &'static str {
        match self {
            AgentState::Unspecified => "unknown",
            AgentState::Running => "running",
            AgentState::Idle => "idle",
            AgentState::Ready => "ready",
            AgentState::Released => "released",
        }
    }
}

impl Role {
    pub fn word(self) -> &'static str {
        match self {
            Role::Unspecified => "unknown",
            Role::Host => "host",
            Role::ReadOnly => "read-only",
            Role::Operator => "operator",
        }
    }
}

impl RunnerState {
    pub fn word(self) -> &'static str {
        match self {
            RunnerState::Unspecified => "unknown",
            RunnerState::Connected => "connected",
            RunnerState::Unreachable => "unreachable",
            RunnerState::Lost => "lost",
        }
    }
}

macro_rules! details {
    ($($get:ident, $get_mut:ident: $variant:ident($details:ty);)*) => {
        impl Task {$(
            pub fn $get(&self) -> Option<&$details> {
                if let Some(Details::$variant(details)) = &self.details { Some(details) } else { None }
            }

            pub fn $get_mut(&mut self) -> Option<&mut $details> {
                if let Some(Details::$variant(details)) = &mut self.details { Some(details) } else { None }
            }
        )*}
    };
}

details! {
    process, process_mut: Process(ProcessDetails);
    agent, agent_mut: Agent(AgentDetails);
    question, question_mut: Question(QuestionDetails);
    workflow, workflow_mut: Workflow(WorkflowDetails);
    external, external_mut: External(ExternalDetails);
}

impl Task {
    pub fn is_running(&self) -> bool {
        self.status() == TaskStatus::Running
    }
}

impl Usage {
    /// Adds `other` times `sign`.
    pub fn add(&mut self, other: &Usage, sign: i32) {
        self.input_tokens += other.input_tokens * i64::from(sign);
        self.output_tokens += other.output_tokens * i64::from(sign);
        self.cache_read_tokens += other.cache_read_tokens * i64::from(sign);
        self.cache_write_tokens += other.cache_write_tokens * i64::from(sign);
        self.steps += other.steps * sign;
    }

    /// What counts against a token budget: cache reads are nearly free, so they are left out.
    pub fn budgeted_tokens(&self) -> i64 {
        self.input_tokens - self.cache_read_tokens + self.output_tokens
    }
}

/// buf's rules want a request type for each call, so these two are alike field for field.
macro_rules! same_start {
    ($from:ident, $from_spec:ident => $to:ident, $to_spec:ident $(, $extra:ident)?) => {
        impl From<$from> for $to {
            fn from(request: $from) -> $to {
                $to {
                    session_id: request.session_id,
                    request_id: request.request_id,
                    description: request.description,
                    run_in_background: request.run_in_background,
                    timeout: request.timeout,
                    detach_after: request.detach_after,
                    base_env: request.base_env,
                    spec: request.spec.map(|spec| match spec {
                        $from_spec::Spec::Process(spec) => $to_spec::Spec::Process(spec),
                        $from_spec::Spec::Agent(spec) => $to_spec::Spec::Agent(spec),
                        $from_spec::Spec::Question(spec) => $to_spec::Spec::Question(spec),
                        $from_spec::Spec::Workflow(spec) => $to_spec::Spec::Workflow(spec),
                        $from_spec::Spec::External(spec) => $to_spec::Spec::External(spec),
                    }),
                    $($extra: 0,)?
                }
            }
        }
    };
}

same_start!(RunTaskRequest, run_task_request => StartTaskRequest, start_task_request);
same_start!(StartTaskRequest, start_task_request => RunTaskRequest, run_task_request, offset);

impl crate::subagent::ToolFilter {
    pub fn denies(&self, tool: &str) -> bool {
        self.deny.iter().any(|denied| denied.strip_suffix('*').map_or(denied == tool, |start| tool.starts_with(start)))
    }
}

/// An MCP tool's name in the only characters, and at most the length, that every provider allows.
pub fn plain_tool_name(name: &str) -> String {
    name.chars()
        .map(|character| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' })
        .take(64)
        .collect()
}
