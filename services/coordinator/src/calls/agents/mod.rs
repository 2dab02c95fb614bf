//! `AgentService`.

mod prepared;
mod relay;
mod send;
mod start;

use futures::Stream;
pub use prepared::Prepared;
pub use relay::relay;
pub use send::{Delivery, deliver, send_message};
use sidework_proto::{
    Result, fail,
    runner::SurveyRequest,
    subagent::{ForgetRequest, ParseDefinitionsRequest, ParseDefinitionsResponse, ReadTranscriptRequest},
    v1::*,
};
pub use start::{inherited_rights, start};

use super::watch::await_gone;
use crate::{
    caller::Caller,
    checks,
    ledger::{Ledger, agents::AgentRow},
    lifecycle::Cause,
    peers::{PATIENCE, ask_runner, ask_subagents},
    tools::mcp,
};

async fn describe(caller: &Caller, agent_id: String) -> Result<Option<Agent>> {
    caller
        .transact(move |ledger, caller| caller.agent_in(ledger, &agent_id).and_then(|row| ledger.describe_agent(&row)))
        .await
        .map(Some)
}

pub async fn get_agent(caller: &Caller, request: GetAgentRequest) -> Result<GetAgentResponse> {
    Ok(GetAgentResponse { agent: describe(caller, request.agent_id).await? })
}

pub async fn list_agents(caller: &Caller, request: ListAgentsRequest) -> Result<ListAgentsResponse> {
    let (limit, before) = (checks::page_size(request.limit, 100)?, checks::page_start(&request.page_token)?);
    let listed = caller.transact(move |ledger, caller| {
        let mut rows = ledger.list_agents(&caller.session, request.all_sessions, before, limit + 1)?;
        let next_page_token = super::end_page(&mut rows, limit, |last| last.seq.to_string());
        let agents = rows.iter().map(|row| ledger.describe_agent(row)).collect::<Result<_>>()?;
        Ok(ListAgentsResponse { agents, next_page_token })
    });
    listed.await
}

/// Only the owner of the turn can waive its notification.
fn cause(ledger: &mut Ledger, caller: &Caller, row: &AgentRow, reason: &str, quiet: bool) -> Result<Cause> {
    let quiet = quiet && ledger.current_turn(row.id())?.is_some_and(|turn| caller.owns(&turn));
    Ok(Cause { by: caller.actor(), reason: reason.into(), quiet })
}

pub async fn interrupt_agent(caller: &Caller, request: InterruptAgentRequest) -> Result<InterruptAgentResponse> {
    let interrupted = caller.transact(move |ledger, caller| {
        let row = caller.agent_in(ledger, &request.agent_id)?;
        let cause = cause(ledger, caller, &row, "its turn was interrupted", request.suppress_notification)?;
        ledger.interrupt(row.id(), cause)?;
        let row = ledger.agent(row.id())?;
        Ok(InterruptAgentResponse { agent: Some(ledger.describe_agent(&row)?) })
    });
    interrupted.await
}

pub async fn release_agent(caller: &Caller, request: ReleaseAgentRequest) -> Result<ReleaseAgentResponse> {
    let agent_id = request.agent_id.clone();
    let doomed = caller.transact(move |ledger, caller| {
        let row = caller.agent_in(ledger, &agent_id)?;
        send::check_continuable(&row)?;
        let cause = cause(ledger, caller, &row, "the agent was released", request.suppress_notification)?;
        ledger.release(row, cause)
    });
    await_gone(&caller.coordinator, &doomed.await?, caller.coordinator.settings.tasks.kill_grace.millis()).await;
    Ok(ReleaseAgentResponse { agent: describe(caller, request.agent_id).await? })
}

pub async fn delete_agent(caller: &Caller, request: DeleteAgentRequest) -> Result<DeleteAgentResponse> {
    // Releasing it first keeps a message from starting a turn while its transcript is being removed.
    let released = caller.transact(move |ledger, caller| {
        let mut row = caller.agent_in(ledger, &request.agent_id)?;
        if row.has_turn || ledger.describe_agent(&row)?.state() == AgentState::Idle {
            fail!(WrongState, "{} is still at work; release it first", row.id());
        }
        row.released = true;
        ledger.save_agent(&row)?;
        Ok((ledger.describe_agent(&row)?, row))
    });
    let (agent, row) = released.await?;
    ask_subagents!(caller.coordinator, forget(ForgetRequest { id: row.id().into() }))?;
    caller
        .transact(move |ledger, _| {
            ledger.delete_agent(&row).and_then(|()| ledger.audit(&row.session(), "delete", row.id(), ""))
        })
        .await?;
    Ok(DeleteAgentResponse { agent: Some(agent) })
}

/// Without `with_tools` no MCP server has to start, and the definitions list no tools.
pub async fn definitions(caller: &Caller, cwd: &str, with_tools: bool) -> Result<ParseDefinitionsResponse> {
    let coordinator = &caller.coordinator;
    let site = caller.glance(cwd).await?;
    let tools = if with_tools { mcp::all_names(coordinator, &site).await? } else { Vec::new() };
    let survey = SurveyRequest { folder: site.folder, definitions: true, ..Default::default() };
    let files = ask_runner!(coordinator, &site.runner, workspace.survey(survey), PATIENCE)?.definitions;
    ask_subagents!(coordinator, parse_definitions(ParseDefinitionsRequest { files, tools }))
}

pub async fn list_definitions(caller: &Caller, request: ListDefinitionsRequest) -> Result<ListDefinitionsResponse> {
    Ok(definitions(caller, &request.cwd, true).await?.listing.unwrap_or_default())
}

pub fn attach_agent(caller: Caller, request: AttachAgentRequest) -> impl Stream<Item = Result<AttachAgentResponse>> {
    async_stream::try_stream! {
        let agent_id = &request.agent_id;
        describe(&caller, agent_id.clone()).await?;
        let current_turn = || {
            let agent_id = agent_id.clone();
            caller.coordinator.transact(move |ledger| ledger.current_turn(&agent_id))
        };
        let settled = async {
            while let Some(turn) = current_turn().await? {
                super::watch::Watch::open(&caller, turn.id()).await?.until(|row| !row.life.is_running()).await?;
            }
            Ok(())
        };
        let read = |position, follow| {
            let (mut client, agent_id) = (caller.coordinator.subagents.client.clone(), agent_id.clone());
            async move { client.read_transcript(ReadTranscriptRequest { agent_id, position, follow }).await }
        };
        for await step in relay(request.position, settled, read, |step| step.entries.first().map_or(0, |entry| entry.position)) {
            for entry in step?.entries {
                yield AttachAgentResponse { entry: Some(entry) };
            }
        }
    }
}
