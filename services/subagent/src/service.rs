//! `SubagentService`.

use std::sync::Arc;

use sidework_proto::{
    subagent::{subagent_service_server::SubagentService, *},
    v1::{EntryKind, TranscriptEntry},
};
use sidework_serving::{Reply, Streamed, blocking, reply, reply_stream};
use tonic::Request;

use crate::{Service, definitions::Library, gate, pin, records::Update, routes::Models, transcript::Entry, workflow};

#[tonic::async_trait]
impl SubagentService for Service {
    type ReadTranscriptStream = Streamed<ReadTranscriptResponse>;
    type ReadJournalStream = Streamed<ReadJournalResponse>;

    async fn prepare_agent(self: Arc<Self>, request: Request<PrepareAgentRequest>) -> Reply<PrepareAgentResponse> {
        reply(pin::prepare(&self, request.into_inner()).await)
    }

    async fn judge_resume(self: Arc<Self>, request: Request<JudgeResumeRequest>) -> Reply<JudgeResumeResponse> {
        reply(gate::judge(&self, request.into_inner()).await)
    }

    async fn parse_definitions(
        self: Arc<Self>,
        request: Request<ParseDefinitionsRequest>,
    ) -> Reply<ParseDefinitionsResponse> {
        let request = request.into_inner();
        let listing = Library::read(request.files).await?.listing(&request.tools);
        reply(Ok(ParseDefinitionsResponse {
            listing: Some(listing),
            has_provider: Models::new(&self.settings.load()?).has_provider(),
        }))
    }

    async fn read_transcript(
        self: Arc<Self>,
        request: Request<ReadTranscriptRequest>,
    ) -> Reply<Self::ReadTranscriptStream> {
        let request = request.into_inner();
        reply_stream(async_stream::try_stream! {
            for await update in self.records.read::<Entry>(&request.agent_id, request.position, request.follow) {
                let entries = match update? {
                    Update::Entry(position, entry) => entry.shown(position),
                    Update::Draft(text) => vec![TranscriptEntry { kind: EntryKind::Delta.into(), text, ..Default::default() }],
                };
                yield ReadTranscriptResponse { entries };
            }
        })
    }

    async fn prepare_run(self: Arc<Self>, request: Request<PrepareRunRequest>) -> Reply<PrepareRunResponse> {
        reply(workflow::prepare(&self, request.into_inner()).await)
    }

    async fn parse_workflows(
        self: Arc<Self>,
        request: Request<ParseWorkflowsRequest>,
    ) -> Reply<ParseWorkflowsResponse> {
        let listing = blocking(move || Ok(workflow::listing(request.into_inner().files))).await?;
        reply(Ok(ParseWorkflowsResponse { listing: Some(listing) }))
    }

    async fn read_journal(self: Arc<Self>, request: Request<ReadJournalRequest>) -> Reply<Self::ReadJournalStream> {
        let request = request.into_inner();
        reply_stream(async_stream::try_stream! {
            for await update in self.records.read::<workflow::Line>(&request.run_id, request.position, request.follow) {
                let Update::Entry(position, line) = update? else { continue };
                if let Some(event) = line.shown(position) {
                    yield ReadJournalResponse { event: Some(event) };
                }
            }
        })
    }

    async fn check_models(self: Arc<Self>, _: Request<CheckModelsRequest>) -> Reply<CheckModelsResponse> {
        reply(Ok(CheckModelsResponse { checks: crate::checks::models(&self).await }))
    }

    async fn forget(self: Arc<Self>, request: Request<ForgetRequest>) -> Reply<ForgetResponse> {
        reply(self.records.forget(request.into_inner().id).await.map(|()| ForgetResponse {}))
    }
}
