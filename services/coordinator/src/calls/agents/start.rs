//! Starting an agent: gather its files, have it pinned, then store it with its first turn and its prompt.

use std::collections::BTreeMap;

use prost::Message;
use sidework_output::prefix;
use sidework_proto::{
    Result, fail, id,
    runner::{AddWorktreeRequest, SurveyRequest},
    subagent::{Lineage, PrepareAgentRequest, PrepareAgentResponse},
    time,
    v1::{Agent, AgentSpec, PermissionMode},
};
use sidework_serving::crash_point;

use super::Prepared;
use crate::{
    caller::Caller,
    calls::{see_through, site::Site, start::Start, started::Started},
    checks, kinds,
    ledger::{Ledger, agents::AgentRow, task_row::Rights},
    peers::{LONG_WORK, PATIENCE, ask_runner, ask_subagents},
    tools::{mcp, permissions},
};

const DISABLE_BACKGROUND: &str = "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS";

/// What work that the caller starts begins with, before its own restrictions.
pub fn inherited_rights(caller: &Caller, workspace: String, base_env: BTreeMap<String, String>) -> Rights {
    Rights { workspace, base_env, ..caller.rights().cloned().unwrap_or_default() }
}

pub async fn start(caller: &Caller, start: Start, spec: AgentSpec) -> Result<Started> {
    check(caller, &spec)?;
    if let Some(started) = start.earlier(caller).await? {
        return Ok(started);
    }
    // On a task of its own, so that a caller who hangs up halfway leaves no pin or worktree without an agent.
    let caller = caller.clone();
    let launch = see_through(async move {
        let site = caller.site(&spec.cwd).await?;
        let prepared = Prepared::begin(&caller, id::draw(kinds::AGENT)).await?;
        let started = launch(&caller, site, start, spec, &prepared).await;
        prepared.discard_unless_stored(&started).await;
        started
    });
    launch.await
}

fn check(caller: &Caller, spec: &AgentSpec) -> Result<()> {
    checks::size("prompt", spec.prompt.len(), checks::PROMPT)?;
    checks::size("history", spec.history.iter().map(Message::encoded_len).sum(), checks::PROMPT)?;
    checks::size("definition", spec.definition.len(), checks::COMMAND)?;
    checks::size("output_schema", spec.output_schema.len(), checks::COMMAND)?;
    checks::text("subagent_type", &spec.subagent_type, checks::LINE).and(checks::label("model", &spec.model))?;
    checks::count("max_steps", spec.max_steps).and(checks::count("token_budget", spec.token_budget))?;
    if spec.prompt.trim().is_empty() {
        fail!(InvalidArgument, "prompt is empty");
    }
    let limit = caller.coordinator.settings.agents.max_depth.0;
    if caller.rights().is_some_and(|rights| i64::from(rights.depth) >= limit) {
        fail!(DepthLimit, "an agent at depth {limit} cannot start another (agents.max_depth); do this work yourself");
    }
    Ok(())
}

async fn launch(
    caller: &Caller,
    site: Site,
    mut start: Start,
    mut spec: AgentSpec,
    prepared: &Prepared,
) -> Result<Started> {
    let (coordinator, agent_id) = (&caller.coordinator, prepared.id.as_str());
    let tools = mcp::all_names(coordinator, &site).await?;
    let Site { runner, folder, session, .. } = site;
    let session_mode = session.session.permission_mode();
    let survey = SurveyRequest {
        folder,
        git: true,
        definitions: spec.definition.is_empty(),
        instructions: true,
        workflows: false,
    };
    let prompt = std::mem::take(&mut spec.prompt);
    let one_shot = caller.is_workflow() || spec.subagent_type.trim() == "fork";
    let mut request = PrepareAgentRequest {
        agent_id: agent_id.into(),
        session_id: caller.session.id().into(),
        label: start.describe(&prompt),
        spec: Some(spec),
        lineage: Some(Lineage {
            parent_agent_id: caller.rights().map(|rights| rights.agent_id.clone()).unwrap_or_default(),
            session_model: session.session.model,
        }),
        survey: Some(ask_runner!(coordinator, &runner, workspace.survey(survey), PATIENCE)?),
        tools,
        one_shot,
    };
    let plan = ask_subagents!(coordinator, prepare_agent(request.clone()))?;
    permissions::check_agent_type(caller, &plan.subagent_type)?;
    if plan.is_program {
        permissions::check_may_start_program(caller, session_mode)?;
    }
    check_background(&start, &plan, one_shot)?;
    let one_shot = one_shot || plan.ephemeral_ttl_ms.is_some();
    let timeout = plan.ephemeral_ttl_ms.unwrap_or(coordinator.settings.agents.turn_timeout.millis());
    let mut timing = start.timing(plan.background && !one_shot && !background_disabled(&session.env), timeout, 0);
    timing.detach_after.take_if(|_| one_shot);

    let mut workspace = request.survey.get_or_insert_default().workspace.get_or_insert_default().cwd.clone();
    let mut worktree = None;
    if plan.worktree {
        prepared.expect_worktree(runner.clone(), workspace.clone()).await?;
        let add = AddWorktreeRequest { folder: workspace, name: agent_id.into() };
        let added =
            ask_runner!(coordinator, &runner, workspace.add_worktree(add), LONG_WORK)?.worktree.unwrap_or_default();
        let survey = SurveyRequest { folder: added.cwd.clone(), git: true, ..Default::default() };
        worktree = Some(added);
        let place =
            ask_runner!(coordinator, &runner, workspace.survey(survey), PATIENCE)?.workspace.unwrap_or_default();
        workspace = place.cwd.clone();
        // The pin must name the worktree, and only the first answer said that there would be one.
        request.survey.get_or_insert_default().workspace = Some(place);
        ask_subagents!(coordinator, prepare_agent(request.clone()))?;
    }
    crash_point("coordinator-after-pin");

    let mut rights = inherited_rights(caller, workspace.clone(), std::mem::take(&mut start.base_env));
    restrict(&mut rights, agent_id, &plan);
    let route = plan.route.unwrap_or_default();
    let agent = Agent {
        agent_id: agent_id.into(),
        session_id: request.session_id,
        parent_agent_id: caller.owner().into(),
        depth: rights.depth,
        label: request.label,
        subagent_type: plan.subagent_type,
        model: route.model,
        reasoning_effort: route.reasoning_effort,
        workspace,
        created_at: Some(time::timestamp(time::now())),
        one_shot,
        prompt_excerpt: prefix(prompt.trim(), 200).into(),
        definition_path: plan.definition_path,
        ..Agent::default()
    };
    let mut row = AgentRow::new(&caller.session, agent, rights);
    (row.worktree, row.auto_release) = (worktree, plan.auto_release_ms);
    row.is_program = plan.is_program;
    let task_id = id::draw(kinds::AGENT);
    let draft = row.draft_turn(task_id.clone(), timing, plan.notices);
    let admit = move |ledger: &mut Ledger, caller: &Caller| {
        let turn = ledger.admit(caller, start.key.as_ref(), |ledger, _| {
            ledger.check_capacity(caller)?;
            ledger.count_in_tree(caller).map(|()| draft)
        })?;
        if turn.actor() == row.id() {
            ledger.post_message(&caller.session, row.id(), &prompt)?;
            ledger.begin_turn(row, &turn)?;
        }
        Ok(turn)
    };
    prepared.admit(&task_id, admit).await
}

fn background_disabled(session_env: &BTreeMap<String, String>) -> bool {
    let mut values = session_env.get(DISABLE_BACKGROUND).cloned().into_iter().chain(std::env::var(DISABLE_BACKGROUND));
    values.any(|value| !matches!(value.to_ascii_lowercase().as_str(), "" | "0" | "false"))
}

fn check_background(start: &Start, plan: &PrepareAgentResponse, one_shot: bool) -> Result<()> {
    match (start.background, plan.ephemeral_ttl_ms) {
        (Some(true), _) if one_shot => {
            fail!(InvalidArgument, "a fork runs once, in the foreground; leave run_in_background out")
        }
        (Some(true), Some(_)) => fail!(
            InvalidArgument,
            "{} is a one-shot, which runs in the foreground; leave run_in_background out, or put `ephemeral: false` in its definition",
            plan.subagent_type
        ),
        _ => Ok(()),
    }
}

fn restrict(rights: &mut Rights, agent_id: &str, plan: &PrepareAgentResponse) {
    let mode = match plan.permission_mode.as_str() {
        "plan" => PermissionMode::Plan,
        "default" | "manual" | "auto" | "dontAsk" => PermissionMode::Ask,
        "acceptEdits" => PermissionMode::AcceptEdits,
        _ => PermissionMode::Unspecified,
    };
    rights.mode = rights.mode.max(mode.into());
    rights.never_ask |= plan.permission_mode == "dontAsk";
    rights.filters.extend(plan.filter.clone());
    (rights.depth, rights.agent_id) = (rights.depth + 1, agent_id.into());
}
