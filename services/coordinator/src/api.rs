//! The gRPC services: each call is matched with the access that it needs and with its handler.

use std::{
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures::{FutureExt, Stream, StreamExt};
use sidework_proto::{Reason, Result, transport::MAX_MESSAGE, v1::*};
use sidework_serving::{Reply, Streamed, reply, reply_stream};
use tonic::{Request, metadata::MetadataMap, service::Routes};

use crate::{
    Coordinator,
    access::{Identity, Need},
    caller::Caller,
    calls::{
        admin, agents, control, diagnose, notifications, output, questions, sessions, shutdown, start, wait, workers,
        workflows,
    },
    observe, tools,
};

fn answer<T>(call: &'static str, began: Instant, result: Result<T>) -> Result<T> {
    observe::call_answered(call, began, result.as_ref().err());
    result
}

/// tonic holds a call to its deadline only until the answer begins, which for a stream is at once.
fn time_allowed(metadata: &MetadataMap) -> Option<Duration> {
    let timeout = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (amount, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let units = [
        ("H", 3_600_000_000_000),
        ("M", 60_000_000_000),
        ("S", 1_000_000_000),
        ("m", 1_000_000),
        ("u", 1000),
        ("n", 1),
    ];
    Duration::from_nanos(units.iter().find(|(name, _)| *name == unit)?.1).checked_mul(amount.parse().ok()?)
}

/// Ends a stream when its token is revoked or its deadline has passed.
fn while_valid<T>(
    identity: Arc<Identity>,
    allowed: Option<Duration>,
    items: impl Stream<Item = Result<T>>,
) -> impl Stream<Item = Result<T>> {
    let ended = async move {
        let Some(allowed) = allowed else { return identity.ended().await };
        let late = |_| Reason::TimedOut.error("the call's deadline has passed");
        tokio::time::timeout(allowed, identity.ended()).await.unwrap_or_else(late)
    };
    let (mut items, mut ended) = (Box::pin(items), Box::pin(ended).fuse());
    futures::stream::poll_fn(move |context| match ended.poll_unpin(context) {
        Poll::Ready(error) => Poll::Ready(Some(Err(error))),
        Poll::Pending => items.poll_next_unpin(context),
    })
}

macro_rules! services {
    ($($module:ident::{$service:ident, $server:ident} {
        $($need:ident $call:ident($request:ty) -> $response:ty = $handler:path;)*
    } streams {
        $($stream_need:ident $stream_call:ident($stream_request:ty) -> $stream:ident<$item:ty> = $stream_handler:path;)*
    })*) => {
        pub const SERVICES: &[&str] = &[$($module::SERVICE_NAME),*];

        pub fn routes(coordinator: &Arc<Coordinator>) -> Routes {
            Routes::default()
                $(.add_service($module::$server::from_arc(coordinator.clone()).max_decoding_message_size(MAX_MESSAGE)))*
        }

        $(#[tonic::async_trait]
        impl $module::$service for Coordinator {
            $(async fn $call(self: Arc<Self>, request: Request<$request>) -> Reply<$response> {
                let (began, (metadata, call, request)) = (Instant::now(), request.into_parts());
                let handled = async move {
                    let caller = Caller::of(self, Need::$need, call, metadata, &request.session_id).await?;
                    tokio::select! {
                        biased;
                        response = $handler(&caller, request) => response,
                        ended = caller.identity.ended() => Err(ended),
                    }
                };
                reply(answer(stringify!($call), began, handled.await))
            })*

            $(type $stream = Streamed<$item>;

            async fn $stream_call(self: Arc<Self>, request: Request<$stream_request>) -> Reply<Self::$stream> {
                let (began, (metadata, call, request)) = (Instant::now(), request.into_parts());
                let allowed = time_allowed(&metadata);
                let caller = Caller::of(self, Need::$stream_need, call, metadata, &request.session_id).await;
                let caller = answer(stringify!($stream_call), began, caller)?;
                reply_stream(while_valid(caller.identity.clone(), allowed, $stream_handler(caller, request)))
            })*
        })*
    };
}

services! {
    task_service_server::{TaskService, TaskServiceServer} {
        Act start_task(StartTaskRequest) -> StartTaskResponse = start::start_task;
        Look get_task(GetTaskRequest) -> GetTaskResponse = control::get_task;
        Look get_task_output(GetTaskOutputRequest) -> GetTaskOutputResponse = output::get_task_output;
        Look list_tasks(ListTasksRequest) -> ListTasksResponse = control::list_tasks;
        Look read_output(ReadOutputRequest) -> ReadOutputResponse = output::read_output;
        Look wait_for(WaitForRequest) -> WaitForResponse = wait::wait_for;
        Act stop_task(StopTaskRequest) -> StopTaskResponse = control::stop_task;
        Act detach_task(DetachTaskRequest) -> DetachTaskResponse = control::detach_task;
        Act write_input(WriteInputRequest) -> WriteInputResponse = control::write_input;
        Act resize_terminal(ResizeTerminalRequest) -> ResizeTerminalResponse = control::resize_terminal;
        Look get_screen(GetScreenRequest) -> GetScreenResponse = output::get_screen;
        Act signal_task(SignalTaskRequest) -> SignalTaskResponse = control::signal_task;
        Act delete_task(DeleteTaskRequest) -> DeleteTaskResponse = control::delete_task;
    } streams {
        Act run_task(RunTaskRequest) -> RunTaskStream<RunTaskResponse> = start::run_task;
        Look follow_output(FollowOutputRequest) -> FollowOutputStream<FollowOutputResponse> = output::follow_output;
        Look watch_tasks(WatchTasksRequest) -> WatchTasksStream<WatchTasksResponse> = control::watch_tasks;
    }
    session_service_server::{SessionService, SessionServiceServer} {
        Act open_session(OpenSessionRequest) -> OpenSessionResponse = sessions::open_session;
        Act close_session(CloseSessionRequest) -> CloseSessionResponse = sessions::close_session;
        Look list_sessions(ListSessionsRequest) -> ListSessionsResponse = sessions::list_sessions;
        Look get_reminder(GetReminderRequest) -> GetReminderResponse = sessions::get_reminder;
        Look list_notifications(ListNotificationsRequest) -> ListNotificationsResponse = notifications::list_notifications;
        Receive ack_notifications(AckNotificationsRequest) -> AckNotificationsResponse = notifications::ack_notifications;
    } streams {
        Look watch_notifications(WatchNotificationsRequest) -> WatchNotificationsStream<WatchNotificationsResponse> = notifications::watch_notifications;
    }
    tool_service_server::{ToolService, ToolServiceServer} {
        Look list_tools(ListToolsRequest) -> ListToolsResponse = tools::list_tools;
        Act call_tool(CallToolRequest) -> CallToolResponse = tools::call_tool;
    } streams {
        Act stream_tool(StreamToolRequest) -> StreamToolStream<StreamToolResponse> = tools::stream_tool;
    }
    agent_service_server::{AgentService, AgentServiceServer} {
        Act send_message(SendMessageRequest) -> SendMessageResponse = agents::send_message;
        Act interrupt_agent(InterruptAgentRequest) -> InterruptAgentResponse = agents::interrupt_agent;
        Act release_agent(ReleaseAgentRequest) -> ReleaseAgentResponse = agents::release_agent;
        Act delete_agent(DeleteAgentRequest) -> DeleteAgentResponse = agents::delete_agent;
        Look get_agent(GetAgentRequest) -> GetAgentResponse = agents::get_agent;
        Look list_agents(ListAgentsRequest) -> ListAgentsResponse = agents::list_agents;
        Act list_definitions(ListDefinitionsRequest) -> ListDefinitionsResponse = agents::list_definitions;
    } streams {
        Look attach_agent(AttachAgentRequest) -> AttachAgentStream<AttachAgentResponse> = agents::attach_agent;
    }
    question_service_server::{QuestionService, QuestionServiceServer} {
        Look list_questions(ListQuestionsRequest) -> ListQuestionsResponse = questions::list_questions;
        Act answer_question(AnswerQuestionRequest) -> AnswerQuestionResponse = questions::answer_question;
        Act dismiss_question(DismissQuestionRequest) -> DismissQuestionResponse = questions::dismiss_question;
    } streams {
        Look watch_questions(WatchQuestionsRequest) -> WatchQuestionsStream<WatchQuestionsResponse> = questions::watch_questions;
    }
    workflow_service_server::{WorkflowService, WorkflowServiceServer} {
        Look list_workflows(ListWorkflowsRequest) -> ListWorkflowsResponse = workflows::list_workflows;
        Act get_workflow(GetWorkflowRequest) -> GetWorkflowResponse = workflows::get_workflow;
    } streams {
        Look watch_run(WatchRunRequest) -> WatchRunStream<WatchRunResponse> = workflows::watch_run;
    }
    worker_service_server::{WorkerService, WorkerServiceServer} {
        Work renew_claim(RenewClaimRequest) -> RenewClaimResponse = workers::renew_claim;
        Work append_output(AppendOutputRequest) -> AppendOutputResponse = workers::append_output;
        Work settle_task(SettleTaskRequest) -> SettleTaskResponse = workers::settle_task;
    } streams {
        Work claim_tasks(ClaimTasksRequest) -> ClaimTasksStream<ClaimTasksResponse> = workers::claim_tasks;
        Work watch_claim(WatchClaimRequest) -> WatchClaimStream<WatchClaimResponse> = workers::watch_claim;
    }
    server_service_server::{ServerService, ServerServiceServer} {
        Own shutdown(ShutdownRequest) -> ShutdownResponse = shutdown::shutdown;
        Operate diagnose(DiagnoseRequest) -> DiagnoseResponse = diagnose::diagnose;
    } streams {}
    admin_service_server::{AdminService, AdminServiceServer} {
        Operate issue_token(IssueTokenRequest) -> IssueTokenResponse = admin::issue_token;
        Operate list_tokens(ListTokensRequest) -> ListTokensResponse = admin::list_tokens;
        Operate revoke_token(RevokeTokenRequest) -> RevokeTokenResponse = admin::revoke_token;
        Operate list_runners(ListRunnersRequest) -> ListRunnersResponse = admin::list_runners;
        Operate drain_runner(DrainRunnerRequest) -> DrainRunnerResponse = admin::drain_runner;
        Operate remove_runner(RemoveRunnerRequest) -> RemoveRunnerResponse = admin::remove_runner;
        Operate list_audit(ListAuditRequest) -> ListAuditResponse = admin::list_audit;
    } streams {}
}
