//! The gRPC services: each call is matched with its handler, and nothing is decided here.

use std::sync::Arc;

use sidework_proto::{transport::MAX_MESSAGE, v1::*};
use sidework_serving::{Reply, Streamed, reply, reply_stream};
use tonic::{Request, service::Routes};

use crate::{
    Coordinator,
    caller::Caller,
    calls::{agents, control, diagnose, output, questions, sessions, start, wait, workers, workflows},
    tools,
};

macro_rules! services {
    ($($module:ident::{$service:ident, $server:ident} {
        $($call:ident($request:ty) -> $response:ty = $handler:path;)*
    } streams {
        $($stream_call:ident($stream_request:ty) -> $stream:ident<$item:ty> = $stream_handler:path;)*
    })*) => {
        pub const SERVICES: &[&str] = &[$($module::SERVICE_NAME),*];

        pub fn routes(coordinator: &Arc<Coordinator>) -> Routes {
            Routes::default()
                $(.add_service($module::$server::from_arc(coordinator.clone()).max_decoding_message_size(MAX_MESSAGE)))*
        }

        $(#[tonic::async_trait]
        impl $module::$service for Coordinator {
            $(async fn $call(self: Arc<Self>, request: Request<$request>) -> Reply<$response> {
                let caller = Caller::of(self, request.extensions(), request.metadata(), &request.get_ref().session_id).await?;
                reply($handler(&caller, request.into_inner()).await)
            })*

            $(type $stream = Streamed<$item>;

            async fn $stream_call(self: Arc<Self>, request: Request<$stream_request>) -> Reply<Self::$stream> {
                let caller = Caller::of(self, request.extensions(), request.metadata(), &request.get_ref().session_id).await?;
                reply_stream($stream_handler(caller, request.into_inner()))
            })*
        })*
    };
}

services! {
    task_service_server::{TaskService, TaskServiceServer} {
        start_task(StartTaskRequest) -> StartTaskResponse = start::start_task;
        get_task(GetTaskRequest) -> GetTaskResponse = control::get_task;
        get_task_output(GetTaskOutputRequest) -> GetTaskOutputResponse = output::get_task_output;
        list_tasks(ListTasksRequest) -> ListTasksResponse = control::list_tasks;
        read_output(ReadOutputRequest) -> ReadOutputResponse = output::read_output;
        wait_for(WaitForRequest) -> WaitForResponse = wait::wait_for;
        stop_task(StopTaskRequest) -> StopTaskResponse = control::stop_task;
        detach_task(DetachTaskRequest) -> DetachTaskResponse = control::detach_task;
        write_input(WriteInputRequest) -> WriteInputResponse = control::write_input;
        resize_terminal(ResizeTerminalRequest) -> ResizeTerminalResponse = control::resize_terminal;
        get_screen(GetScreenRequest) -> GetScreenResponse = output::get_screen;
        signal_task(SignalTaskRequest) -> SignalTaskResponse = control::signal_task;
        delete_task(DeleteTaskRequest) -> DeleteTaskResponse = control::delete_task;
    } streams {
        run_task(RunTaskRequest) -> RunTaskStream<RunTaskResponse> = start::run_task;
        follow_output(FollowOutputRequest) -> FollowOutputStream<FollowOutputResponse> = output::follow_output;
        watch_tasks(WatchTasksRequest) -> WatchTasksStream<WatchTasksResponse> = control::watch_tasks;
    }
    session_service_server::{SessionService, SessionServiceServer} {
        open_session(OpenSessionRequest) -> OpenSessionResponse = sessions::open_session;
        close_session(CloseSessionRequest) -> CloseSessionResponse = sessions::close_session;
        list_sessions(ListSessionsRequest) -> ListSessionsResponse = sessions::list_sessions;
        get_reminder(GetReminderRequest) -> GetReminderResponse = sessions::get_reminder;
        list_notifications(ListNotificationsRequest) -> ListNotificationsResponse = sessions::list_notifications;
        ack_notifications(AckNotificationsRequest) -> AckNotificationsResponse = sessions::ack_notifications;
    } streams {
        watch_notifications(WatchNotificationsRequest) -> WatchNotificationsStream<WatchNotificationsResponse> = sessions::watch_notifications;
    }
    tool_service_server::{ToolService, ToolServiceServer} {
        list_tools(ListToolsRequest) -> ListToolsResponse = tools::list_tools;
        call_tool(CallToolRequest) -> CallToolResponse = tools::call_tool;
    } streams {
        stream_tool(StreamToolRequest) -> StreamToolStream<StreamToolResponse> = tools::stream_tool;
    }
    agent_service_server::{AgentService, AgentServiceServer} {
        send_message(SendMessageRequest) -> SendMessageResponse = agents::send_message;
        interrupt_agent(InterruptAgentRequest) -> InterruptAgentResponse = agents::interrupt_agent;
        release_agent(ReleaseAgentRequest) -> ReleaseAgentResponse = agents::release_agent;
        delete_agent(DeleteAgentRequest) -> DeleteAgentResponse = agents::delete_agent;
        get_agent(GetAgentRequest) -> GetAgentResponse = agents::get_agent;
        list_agents(ListAgentsRequest) -> ListAgentsResponse = agents::list_agents;
        list_definitions(ListDefinitionsRequest) -> ListDefinitionsResponse = agents::list_definitions;
    } streams {
        attach_agent(AttachAgentRequest) -> AttachAgentStream<AttachAgentResponse> = agents::attach_agent;
    }
    question_service_server::{QuestionService, QuestionServiceServer} {
        list_questions(ListQuestionsRequest) -> ListQuestionsResponse = questions::list_questions;
        answer_question(AnswerQuestionRequest) -> AnswerQuestionResponse = questions::answer_question;
        dismiss_question(DismissQuestionRequest) -> DismissQuestionResponse = questions::dismiss_question;
    } streams {
        watch_questions(WatchQuestionsRequest) -> WatchQuestionsStream<WatchQuestionsResponse> = questions::watch_questions;
    }
    workflow_service_server::{WorkflowService, WorkflowServiceServer} {
        list_workflows(ListWorkflowsRequest) -> ListWorkflowsResponse = workflows::list_workflows;
        get_workflow(GetWorkflowRequest) -> GetWorkflowResponse = workflows::get_workflow;
    } streams {
        watch_run(WatchRunRequest) -> WatchRunStream<WatchRunResponse> = workflows::watch_run;
    }
    worker_service_server::{WorkerService, WorkerServiceServer} {
        renew_claim(RenewClaimRequest) -> RenewClaimResponse = workers::renew_claim;
        append_output(AppendOutputRequest) -> AppendOutputResponse = workers::append_output;
        settle_task(SettleTaskRequest) -> SettleTaskResponse = workers::settle_task;
    } streams {
        claim_tasks(ClaimTasksRequest) -> ClaimTasksStream<ClaimTasksResponse> = workers::claim_tasks;
        watch_claim(WatchClaimRequest) -> WatchClaimStream<WatchClaimResponse> = workers::watch_claim;
    }
    server_service_server::{ServerService, ServerServiceServer} {
        shutdown(ShutdownRequest) -> ShutdownResponse = sessions::shutdown;
        diagnose(DiagnoseRequest) -> DiagnoseResponse = diagnose::diagnose;
    } streams {}
}
