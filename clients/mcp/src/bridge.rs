//! The MCP methods: tools, and saved workflows as prompts.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use rmcp::{ErrorData, RoleServer, ServerHandler, model, service::RequestContext};
use serde_json::{Value, json};
use sidework_client::{
    Client, Reason, Result, call, id, json as wire, time,
    v1::{stream_tool_response::Event, *},
};

use crate::questions;

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// More endings than this wait for the next result.
const RIDERS: usize = 20;

pub struct Session {
    pub client: Client,
    pub id: String,
    pub max_wait: Duration,
    /// The restore reminder's id and text, until it has been shown. Holding it keeps two results from carrying one ending.
    pub reminder: tokio::sync::Mutex<Option<(String, String)>>,
    /// Results that took an ending just as the host cancelled their call.
    pub unsent: tokio::sync::Mutex<Vec<String>>,
}

pub struct Bridge(pub Arc<Session>);

/// The protocol is specified as JSON, so its messages are written that way.
pub fn message<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, ErrorData> {
    serde_json::from_value(value).map_err(failed)
}

fn failed(error: impl ToString) -> ErrorData {
    ErrorData::internal_error(error.to_string(), None)
}

enum Outcome {
    Done(Box<CallToolResponse>),
    /// The call goes on, and the host rejoins it with the person's answers.
    Asking(model::InputRequiredResult),
    /// By the host, which also stops its task.
    Cancelled,
}

impl Session {
    async fn call(
        &self,
        request: model::CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<Outcome> {
        let takes_endings = ["WaitFor", "TaskOutput"].contains(&&*request.name);
        questions::take_responses(self, request.input_responses.unwrap_or_default()).await?;
        let request_id = request.request_state.unwrap_or_else(id::unique);
        let request = StreamToolRequest {
            session_id: self.id.clone(),
            name: request.name.into(),
            arguments: request.arguments.map(wire::to_struct),
            request_id: request_id.clone(),
            max_wait: Some(time::to_wire(self.max_wait)),
            no_wake: true,
            ..Default::default()
        };
        let (client, open) = (&self.client, async |client: Client, request| client.tools().stream_tool(request).await);
        let mut events = Box::pin(client.resume(request, open, |_, _| false));
        let (mut task, mut latest, mut ticks) = (None::<Task>, String::new(), 0.0);
        let mut clock = tokio::time::interval_at(tokio::time::Instant::now() + PROGRESS_EVERY, PROGRESS_EVERY);
        while task.is_none() || !context.ct.is_cancelled() {
            tokio::select! {
                event = events.try_next() => match event?.and_then(|message| message.event) {
                    Some(Event::Task(started)) => {
                        if task.insert(started).question().is_some() {
                            clock.reset_immediately();
                        }
                    }
                    Some(Event::Data(data)) => latest = String::from_utf8_lossy(&data[data.len().saturating_sub(200)..]).into(),
                    Some(Event::Result(result)) if !context.ct.is_cancelled() => return Ok(Outcome::Done(result.into())),
                    Some(Event::Result(result)) => {
                        self.unsent.lock().await.extend(takes_endings.then_some(result.text));
                        return Ok(Outcome::Cancelled);
                    }
                    None => return Err(Reason::Internal.error("the server ended the call early")),
                },
                () = context.ct.cancelled(), if task.is_some() || takes_endings => break,
                _ = clock.tick() => {
                    // By now a call that starts a task has said so, and one that has not can simply be dropped.
                    if context.ct.is_cancelled() {
                        break;
                    }
                    if questions::asks_in_results(context) && let Some(forms) = questions::interim_result(self, &request_id).await {
                        return Ok(Outcome::Asking(forms));
                    }
                    ticks += 1.0;
                    if let Some(token) = context.meta.get_progress_token() {
                        let mut progress = model::ProgressNotificationParam::new(token, ticks);
                        progress.message = latest.lines().last().map(|line| line.replace(char::is_control, ""));
                        let _ = context.peer.notify_progress(progress).await;
                    }
                }
            }
        }
        if let Some(task) = task {
            let reason = "the host cancelled the call".into();
            call!(client.tasks.stop_task(StopTaskRequest {
                task_id: task.task_id,
                reason,
                suppress_notification: true,
                ..Default::default()
            }))
            .await?;
        }
        Ok(Outcome::Cancelled)
    }

    /// What the model has not yet been told. MCP cannot wake it, so these ride on a tool's result.
    async fn take_news(&self) -> Result<Vec<String>> {
        let (client, mut reminder) = (&self.client, self.reminder.lock().await);
        if let Some((id, text)) = reminder.clone() {
            call!(
                client
                    .sessions
                    .ack_notifications(AckNotificationsRequest { session_id: self.id.clone(), ids: vec![id] })
            )
            .await?;
            *reminder = None;
            return Ok(vec![text]);
        }
        let unsent = std::mem::take(&mut *self.unsent.lock().await);
        if !unsent.is_empty() {
            return Ok(unsent);
        }
        let listed = call!(
            client
                .sessions
                .list_notifications(ListNotificationsRequest { session_id: self.id.clone(), limit: RIDERS as i32 })
        )
        .await?;
        let (ids, texts): (Vec<_>, Vec<_>) = listed.notifications.into_iter().map(|told| (told.id, told.text)).unzip();
        if !ids.is_empty() {
            call!(client.sessions.ack_notifications(AckNotificationsRequest { session_id: self.id.clone(), ids }))
                .await?;
        }
        Ok(texts)
    }

    async fn workflows(&self) -> Result<Vec<SavedWorkflow>, ErrorData> {
        let client = &self.client;
        let listed = call!(
            client.workflows.list_workflows(ListWorkflowsRequest { session_id: self.id.clone(), cwd: String::new() })
        )
        .await;
        Ok(listed.map_err(failed)?.workflows)
    }
}

impl ServerHandler for Bridge {
    fn get_info(&self) -> model::ServerConfig {
        let mut info =
            model::ServerConfig::new(model::ServerCapabilities::builder().enable_tools().enable_prompts().build());
        info.server_info = model::Implementation::new("sidework", env!("CARGO_PKG_VERSION"));
        info
    }

    async fn list_tools(
        &self,
        _: Option<model::PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<model::ListToolsResult, ErrorData> {
        let client = &self.0.client;
        let listed = call!(client.tools.list_tools(ListToolsRequest { session_id: self.0.id.clone(), no_wake: true }))
            .await
            .map_err(failed)?;
        let works = |tool: &Tool| match tool.needs() {
            ToolNeed::Unspecified => true,
            ToolNeed::Provider => listed.has_provider,
            ToolNeed::Person => questions::can_ask(&context),
        };
        let describe = |tool: Tool| {
            message(
                json!({ "name": tool.name, "description": tool.description, "inputSchema": tool.input_schema.map(wire::from_struct) }),
            )
        };
        listed
            .tools
            .iter()
            .filter(|tool| works(tool))
            .cloned()
            .map(describe)
            .collect::<Result<_, _>>()
            .map(model::ListToolsResult::with_all_items)
    }

    async fn call_tool(
        &self,
        request: model::CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<model::CallToolResponse, ErrorData> {
        let result = match self.0.call(request, &context).await.map_err(failed)? {
            Outcome::Done(result) => *result,
            Outcome::Asking(forms) => return Ok(forms.into()),
            Outcome::Cancelled => return Err(failed("cancelled")),
        };
        // Endings that cannot be fetched now stay for the next result.
        let texts = [result.text].into_iter().chain(self.0.take_news().await.unwrap_or_default());
        let content = texts.map(model::ContentBlock::text).collect();
        Ok(if result.is_error {
            model::CallToolResult::error(content)
        } else {
            model::CallToolResult::success(content)
        }
        .into())
    }

    async fn list_prompts(
        &self,
        _: Option<model::PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<model::ListPromptsResult, ErrorData> {
        let describe = |saved: SavedWorkflow| {
            let arguments = json!([{ "name": "args", "description": "What to give the workflow.", "required": false }]);
            message(
                json!({ "name": saved.name, "description": format!("{} {}", saved.description, saved.when_to_use).trim(), "arguments": arguments }),
            )
        };
        self.0
            .workflows()
            .await?
            .into_iter()
            .map(describe)
            .collect::<Result<_, _>>()
            .map(model::ListPromptsResult::with_all_items)
    }

    async fn get_prompt(
        &self,
        request: model::GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<model::GetPromptResponse, ErrorData> {
        if !self.0.workflows().await?.iter().any(|saved| saved.name == request.name) {
            return Err(ErrorData::invalid_params(format!("there is no saved workflow {:?}", request.name), None));
        }
        let args = request.arguments.and_then(|mut given| given.remove("args")).filter(|args| args != "");
        let args = args.map(|args| format!(" and `args` made from this: {args}")).unwrap_or_default();
        let text = format!(
            "Call sidework's `workflow` tool with the name {:?}{args}. Then wait for the run with `WaitFor`, and report its result.",
            request.name
        );
        Ok(model::GetPromptResult::new(vec![model::PromptMessage::new_text(model::Role::User, text)]).into())
    }
}
