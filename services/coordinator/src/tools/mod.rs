//! `ToolService`. Hosts and subagents call the same tools, and restrictions and approvals are enforced here.

mod agents;
mod catalog;
mod files;
pub mod mcp;
mod once;
pub mod permissions;
pub mod records;
mod tasks;

use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt};
use serde_json::Value;
use sidework_proto::{
    Reason, Result, fail, json,
    v1::{start_task_request::Spec, stream_tool_response::Event, *},
};
use sidework_settings::Settings;
use tokio::sync::mpsc;

use self::catalog::CATALOG;
use crate::{
    caller::Caller,
    calls::{self, LONGEST_CALL, started::Started},
    ledger::replies::Key,
    peers::PATIENCE,
};

/// One call of a tool, with arguments that have passed its schema.
pub struct Call<'a> {
    caller: &'a Caller,
    name: &'a str,
    arguments: Value,
    request_id: String,
    key: Option<Key>,
    history: Vec<HistoryMessage>,
    /// Where a streaming call's task and live output go.
    observer: Option<mpsc::Sender<Event>>,
    began: tokio::time::Instant,
    no_wake: bool,
    max_wait: Option<Duration>,
}

pub fn check_disabled(settings: &Settings) -> Result<()> {
    match settings.tools.disabled.iter().find(|name| !CATALOG.iter().any(|tool| tool.name == **name)) {
        Some(name) => fail!(BadSettings, "tools.disabled: there is no tool {name:?}"),
        None => Ok(()),
    }
}

/// How the model hears of a background task's ending.
fn told(no_wake: bool) -> &'static str {
    match no_wake {
        false => "You are notified when it ends.",
        true => {
            "Nothing wakes you when it ends: WaitFor waits for it, and else its ending is added to a later tool result."
        }
    }
}

pub async fn list_tools(caller: &Caller, request: ListToolsRequest) -> Result<ListToolsResponse> {
    let (rights, mut listing) = (caller.rights(), ListToolsResponse::default());
    for entry in permissions::offered(&caller.coordinator.settings, rights) {
        let mut description =
            entry.description.replace("{told}", told(request.no_wake)) + &permissions::explain(rights, &entry.name);
        if entry.name == "Agent" {
            let types;
            (types, listing.has_provider) =
                tokio::time::timeout(PATIENCE, agents::types(caller)).await.unwrap_or_default();
            description += &types;
        }
        let (input_schema, needs) =
            (entry.schema().as_object().cloned().map(json::to_struct), ToolNeed::from_str_name(&entry.needs));
        listing.tools.push(Tool {
            name: entry.name.clone(),
            description,
            input_schema,
            needs: needs.unwrap_or_default().into(),
        });
    }
    if let Some(rights) = rights {
        let external = mcp::list(&caller.coordinator, &caller.glance("").await?).await?.tools;
        listing.tools.extend(external.into_iter().filter(|tool| permissions::is_granted(Some(rights), &tool.name)));
    }
    Ok(listing)
}

pub async fn call_tool(caller: &Caller, request: CallToolRequest) -> Result<CallToolResponse> {
    call(caller, request, None).await
}

pub fn stream_tool(caller: Caller, request: StreamToolRequest) -> impl Stream<Item = Result<StreamToolResponse>> {
    let StreamToolRequest { session_id, name, arguments, request_id, history, no_wake, max_wait } = request;
    let (observer, events) = mpsc::channel(1);
    // The result goes through the same channel, so that it comes last.
    let work = async move {
        let result = call(
            &caller,
            CallToolRequest { session_id, name, arguments, request_id, history, no_wake, max_wait },
            Some(observer.clone()),
        )
        .await?;
        let _ = observer.send(Event::Result(result)).await;
        Ok(None)
    };
    let events = tokio_stream::wrappers::ReceiverStream::new(events).map(|event| Ok(Some(event)));
    futures::stream::select(events, futures::stream::once(work))
        .try_filter_map(async |event| Ok(event.map(|event| StreamToolResponse { event: Some(event) })))
}

async fn call(
    caller: &Caller,
    mut request: CallToolRequest,
    observer: Option<mpsc::Sender<Event>>,
) -> Result<CallToolResponse> {
    request.session_id.clear();
    let history = std::mem::take(&mut request.history);
    let max_wait = sidework_proto::time::from_wire("max_wait", request.max_wait.take())?.filter(|span| !span.is_zero());
    let key = Key::new(caller, &request.request_id, &request)?;
    let arguments = json::from_struct(request.arguments.unwrap_or_default());
    let began = tokio::time::Instant::now();
    match (Call {
        caller,
        name: &request.name,
        arguments,
        request_id: request.request_id,
        key,
        history,
        observer,
        began,
        no_wake: request.no_wake,
        max_wait,
    })
    .run()
    .await
    {
        // These are for whoever drives the model; anything else is for the model to act on.
        Err(error) if error.is_transient() || matches!(error.reason, Reason::RequestConflict | Reason::ClaimLost) => {
            Err(error)
        }
        Err(error) => Ok(failure(error.to_string())),
        response => response,
    }
}

fn success(text: String) -> CallToolResponse {
    CallToolResponse { text, ..Default::default() }
}

fn failure(text: String) -> CallToolResponse {
    CallToolResponse { text, is_error: true, ..Default::default() }
}

impl Call<'_> {
    async fn run(mut self) -> Result<CallToolResponse> {
        if self.name.starts_with(mcp::PREFIX)
            && self.caller.rights().is_some_and(|rights| permissions::is_granted(Some(rights), self.name))
        {
            return match Box::pin(permissions::authorize(&self)).await? {
                Some(pending) => Ok(pending),
                None => Box::pin(self.once(self.use_mcp())).await,
            };
        }
        let offered = || permissions::offered(&self.caller.coordinator.settings, self.caller.rights());
        let Some(entry) = offered().find(|entry| entry.name == self.name) else {
            let names: Vec<&str> = offered().map(|entry| entry.name.as_str()).collect();
            fail!(
                NotPermitted,
                "you have no tool {:?}; yours are: {}",
                sidework_output::prefix(self.name, 100),
                names.join(", ")
            )
        };
        entry.check(&mut self.arguments)?;
        if let Some(pending) = Box::pin(permissions::authorize(&self)).await? {
            return Ok(pending);
        }
        match self.name {
            "Bash" => self.bash().await,
            "TaskList" => self.task_list().await,
            "TaskOutput" => Box::pin(self.task_output()).await,
            "TaskStop" => Box::pin(self.task_stop()).await,
            "TaskInput" => Box::pin(self.once(self.task_input())).await,
            "WaitFor" => Box::pin(self.wait_for()).await,
            "AskUserQuestion" => Box::pin(self.ask_user()).await,
            "Agent" => Box::pin(self.agent()).await,
            "send_message" => Box::pin(self.send_message()).await,
            "interrupt_agent" => Box::pin(self.once(self.interrupt_agent())).await,
            "list_agents" => self.list_agents().await,
            "release_agent" => Box::pin(self.release_agent()).await,
            "workflow" => Box::pin(self.workflow()).await,
            "Write" | "Edit" => Box::pin(self.once(self.use_files())).await,
            _ => Box::pin(self.use_files()).await,
        }
    }

    /// Empty if it was left out.
    fn text(&self, name: &str) -> String {
        self.arguments[name].as_str().unwrap_or_default().into()
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.arguments[name].as_bool()
    }

    fn number(&self, name: &str) -> Option<i64> {
        self.arguments[name].as_f64().map(|number| number as i64)
    }

    fn has_tool(&self, name: &str) -> bool {
        permissions::offered(&self.caller.coordinator.settings, self.caller.rights()).any(|entry| entry.name == name)
    }

    /// Starts the task that this call stands for, or rejoins it.
    async fn start(&self, spec: Spec, mut request: StartTaskRequest) -> Result<Started> {
        // Without auto-detach the same field would end the command instead.
        if let Some(max_wait) = self.max_wait.filter(|_| self.caller.coordinator.settings.tasks.auto_detach) {
            let asked = sidework_proto::time::from_wire("timeout", request.detach_after)?;
            request.detach_after =
                Some(sidework_proto::time::to_wire(asked.map_or(max_wait, |asked| asked.min(max_wait))));
        }
        let request = StartTaskRequest { request_id: self.request_id.clone(), spec: Some(spec), ..request };
        calls::start::start(self.caller, request).await
    }

    /// Waits as `StartTask` does, or for a streaming call as `RunTask` does.
    async fn attend(&self, started: Started) -> Result<(Task, Output)> {
        let Some(observer) = &self.observer else { return started.finish(self.time_left()).await };
        let (mut latest, mut events) = (started.task(), Box::pin(started.stream(0)));
        loop {
            let Ok(event) = tokio::time::timeout(self.time_left(), events.try_next()).await else {
                return Ok((latest, Output::default()));
            };
            let Some(event) = event? else { fail!(Internal, "the task's stream ended early") };
            latest = event.task.clone().unwrap_or(latest);
            let _ = match (event.task, event.output) {
                (Some(task), Some(output)) => return Ok((task, output)),
                (Some(task), None) => observer.send(Event::Task(task)).await,
                (None, _) => observer.send(Event::Data(event.data)).await,
            };
        }
    }

    fn time_left(&self) -> Duration {
        // The margin lets a task that can be detached get there first.
        let limit = self.max_wait.map_or(Duration::MAX, |max_wait| max_wait + Duration::from_secs(1));
        if self.observer.is_some() { limit } else { limit.min(LONGEST_CALL) }.saturating_sub(self.began.elapsed())
    }

    /// Attends `started` and words the result: `ended` for a task that has, `detached` for one in the background.
    async fn conclude(
        &self,
        started: Started,
        ended: impl FnOnce(&Task, &Output) -> String,
        detached: impl FnOnce(&Task, &Output) -> String,
    ) -> Result<CallToolResponse> {
        let held = started.watch.row.facts.stays_in_front;
        let (task, output) = self.attend(started).await?;
        // A background task may already have ended, but its notification is what tells of that.
        let response = if task.background_reason() == BackgroundReason::Requested
            || (task.is_running() && task.background && !held)
        {
            success(detached(&task, &output))
        } else if task.is_running() {
            CallToolResponse {
                text: format!("{} is still running. WaitFor waits for it.", task.task_id),
                pending: true,
                ..Default::default()
            }
        } else {
            CallToolResponse {
                text: ended(&task, &output),
                is_error: task.status() != TaskStatus::Completed,
                ..Default::default()
            }
        };
        Ok(CallToolResponse { task: Some(task), ..response })
    }
}
