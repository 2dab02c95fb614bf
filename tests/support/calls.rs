//! Short forms of the calls that most tests make.

use futures::TryStreamExt;
use sidework_proto::{
    Result, json,
    v1::{start_task_request::Spec, *},
};

use super::{eventually, server::Server};
use crate::rpc;

pub fn request(spec: Spec) -> StartTaskRequest {
    StartTaskRequest { spec: Some(spec), ..Default::default() }
}

pub fn process(command: &str) -> ProcessSpec {
    ProcessSpec { command: command.into(), ..Default::default() }
}

pub fn shell(command: &str) -> StartTaskRequest {
    request(Spec::Process(process(command)))
}

pub fn behind(request: StartTaskRequest) -> StartTaskRequest {
    StartTaskRequest { run_in_background: Some(true), ..request }
}

pub fn agent(subagent_type: &str, prompt: &str) -> StartTaskRequest {
    request(Spec::Agent(AgentSpec { subagent_type: subagent_type.into(), prompt: prompt.into(), ..Default::default() }))
}

/// A shell fragment that waits until the test makes the file `name`.
pub fn gate(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.02; done")
}

pub fn agent_id(task: &Task) -> String {
    task.agent().unwrap().agent_id.clone()
}

/// The value of a `key: value` line in a tool's result.
pub fn field(text: &str, key: &str) -> String {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(": "))
        .unwrap_or_else(|| panic!("no {key} in:\n{text}"))
        .into()
}

impl Server {
    pub async fn try_run(&self, request: StartTaskRequest) -> Result<(Task, Output)> {
        self.client.start(request).await.map(|started| (started.task.unwrap(), started.output.unwrap()))
    }

    pub async fn run(&self, request: StartTaskRequest) -> (Task, Output) {
        self.try_run(request).await.unwrap()
    }

    pub async fn spawn(&self, request: StartTaskRequest) -> Task {
        self.run(behind(request)).await.0
    }

    pub async fn get(&self, task_id: &str) -> Task {
        rpc!(self, tasks.get_task, GetTaskRequest { task_id: task_id.into() }).await.unwrap().task.unwrap()
    }

    pub async fn view(&self, task_id: &str) -> Output {
        rpc!(self, tasks.get_task_output, GetTaskOutputRequest { task_id: task_id.into() })
            .await
            .unwrap()
            .output
            .unwrap()
    }

    /// Waits without taking the notification.
    pub async fn ended(&self, task_id: &str) -> (Task, Output) {
        let waited = rpc!(
            self,
            tasks.wait_for,
            WaitForRequest { task_ids: vec![task_id.into()], peek: true, timeout: super::millis(60_000) }
        );
        let waited = waited.await.unwrap();
        let ended = waited.ended.first().cloned().unwrap_or_else(|| panic!("it did not end: {waited:?}"));
        (ended.task.unwrap(), ended.output.unwrap())
    }

    pub async fn printed(&self, task_id: &str, pattern: &str) -> WaitForResponse {
        let request = WaitForRequest {
            task_ids: vec![task_id.into()],
            pattern: pattern.into(),
            peek: true,
            timeout: super::millis(60_000),
            ..Default::default()
        };
        let waited = self.client.wait(request).await.unwrap();
        assert_eq!(waited.outcome(), WaitOutcome::Matched, "{pattern:?} is not in {:?}", self.view(task_id).await.text);
        waited
    }

    pub async fn stop(&self, task_id: &str) -> Task {
        rpc!(self, tasks.stop_task, StopTaskRequest { task_id: task_id.into() }).await.unwrap().task.unwrap()
    }

    /// The whole stored output, once the task has ended.
    pub async fn raw(&self, task_id: &str) -> Vec<u8> {
        self.client.follow(task_id, 0).map_ok(|chunk| chunk.data.to_vec()).try_concat().await.unwrap()
    }

    pub async fn active(&self) -> Vec<Task> {
        rpc!(self, tasks.list_tasks, ListTasksRequest { limit: 100, all_sessions: true }).await.unwrap().tasks
    }

    /// Waits for there to be an active task of this kind.
    pub async fn first_active(&self, kind: &str) -> Task {
        eventually(async || self.active().await.into_iter().rfind(|task| task.kind == kind), Option::is_some)
            .await
            .unwrap()
    }

    pub async fn notifications(&self) -> Vec<Notification> {
        rpc!(self, sessions.list_notifications, ListNotificationsRequest {}).await.unwrap().notifications
    }

    pub async fn notified(&self) -> Vec<String> {
        self.notifications().await.into_iter().map(|notification| notification.id).collect()
    }

    /// The result's text, and whether it is an error.
    pub async fn tool(&self, name: &str, arguments: serde_json::Value) -> (String, bool) {
        let arguments = arguments.as_object().cloned().map(json::to_struct);
        let response = self
            .client
            .call_tool(CallToolRequest { name: name.into(), arguments, ..Default::default() })
            .await
            .unwrap();
        (response.text, response.is_error)
    }

    pub async fn tool_ok(&self, name: &str, arguments: serde_json::Value) -> String {
        let (text, is_error) = self.tool(name, arguments).await;
        assert!(!is_error, "{text}");
        text
    }

    pub async fn tool_error(&self, name: &str, arguments: serde_json::Value) -> String {
        let (text, is_error) = self.tool(name, arguments).await;
        assert!(is_error, "{text}");
        text
    }

    pub async fn send(&self, agent_id: &str, message: &str) -> Result<SendMessageResponse> {
        let request_id = sidework_proto::id::unique();
        rpc!(
            self,
            agents.send_message,
            SendMessageRequest { agent_id: agent_id.into(), message: message.into(), request_id }
        )
        .await
    }

    /// Sends a message and waits for the turn that reads it.
    pub async fn converse(&self, agent_id: &str, message: &str) -> (Task, Output) {
        self.ended(&self.send(agent_id, message).await.unwrap().task.unwrap().task_id).await
    }

    pub async fn agent(&self, agent_id: &str) -> Agent {
        rpc!(self, agents.get_agent, GetAgentRequest { agent_id: agent_id.into() }).await.unwrap().agent.unwrap()
    }

    pub async fn agent_in_state(&self, agent_id: &str, state: AgentState) -> Agent {
        eventually(async || self.agent(agent_id).await, |agent| agent.state() == state).await
    }

    /// Writes a project definition with this front matter after its name.
    pub fn define(&self, name: &str, front_matter: &str) {
        self.write(
            &format!(".claude/agents/{name}.md"),
            format!("---\nname: {name}\ndescription: For tests.\n{front_matter}\n---\nYou are {name}.\n"),
        );
    }

    pub fn git(&self, script: &str) -> String {
        let mut command = self.environ(std::process::Command::new("bash"));
        let identity = "git config --global user.name test; git config --global user.email test@example.invalid";
        let output = command.arg("-ec").arg(format!("{identity}; {script}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}
