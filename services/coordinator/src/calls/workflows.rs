//! Starting a workflow's run, and `WorkflowService`. The script itself runs in the subagent service.

use futures::Stream;
use prost::Message;
use sidework_output::prefix;
use sidework_proto::{
    Result, fail, id,
    runner::{FindScriptRequest, SurveyRequest},
    subagent::{ParseWorkflowsRequest, PrepareRunRequest, ReadJournalRequest, ToolFilter},
    v1::{task::Details, *},
};

use super::{
    agents::{Prepared, inherited_rights, relay},
    see_through,
    start::Start,
    started::Started,
    watch::Watch,
};
use crate::{
    caller::Caller,
    checks, kinds,
    ledger::{Ledger, admission::Draft, task_row::Facts, tasks::Listing},
    peers::{PATIENCE, ask_runner, ask_subagents},
};

pub async fn start(caller: &Caller, start: Start, mut spec: WorkflowSpec) -> Result<Started> {
    checks::size("script", spec.script.len(), checks::PROMPT)?;
    checks::size("args", spec.args.as_ref().map_or(0, Message::encoded_len) + spec.args_json.len(), checks::PROMPT)?;
    checks::count("token_budget", spec.token_budget)?;
    if let Some(started) = start.earlier(caller).await? {
        return Ok(started);
    }
    let resumed = spec.resume_from_run_id.clone();
    caller.transact(move |ledger, caller| check_may_run(ledger, caller, &resumed)).await?;
    let coordinator = &caller.coordinator;
    let site = caller.site(&spec.cwd).await?;
    let survey = SurveyRequest { folder: site.folder, ..Default::default() };
    let workspace =
        ask_runner!(coordinator, &site.runner, workspace.survey(survey), PATIENCE)?.workspace.unwrap_or_default().cwd;
    let saved = spec.script_path.is_empty() && spec.script.is_empty();
    let mut source = "inline".to_owned();
    if !spec.script_path.is_empty() || saved {
        let request = GetWorkflowRequest {
            cwd: workspace.clone(),
            script_path: spec.script_path.clone(),
            name: spec.name.clone(),
            ..Default::default()
        };
        GetWorkflowResponse { path: source, script: spec.script } = get_workflow(caller, request).await?;
    }
    // On a task of its own, so that a caller who hangs up halfway leaves no script without a run.
    let caller = caller.clone();
    let launch = see_through(async move {
        let prepared = Prepared::begin(&caller, id::draw(kinds::WORKFLOW)).await?;
        let started = launch(&caller, start, spec, Origin { workspace, source, saved }, &prepared).await;
        prepared.discard_unless_stored(&started).await;
        started
    });
    launch.await
}

/// Where a run's script was found.
struct Origin {
    workspace: String,
    source: String,
    /// By its saved name.
    saved: bool,
}

async fn launch(
    caller: &Caller,
    mut start: Start,
    spec: WorkflowSpec,
    origin: Origin,
    prepared: &Prepared,
) -> Result<Started> {
    let Origin { workspace, source, saved } = origin;
    let (run_id, file_name, resume_of) = (&prepared.id, spec.name.clone(), spec.resume_from_run_id.clone());
    let meta = ask_subagents!(
        caller.coordinator,
        prepare_run(PrepareRunRequest { run_id: run_id.clone(), spec: Some(spec), source: source.clone() })
    )?;
    let name = prefix(&meta.name, 256).to_owned();
    let summary = prefix(&meta.description, checks::LINE).to_owned();
    let warning = if saved && name != file_name {
        format!("the file is called {file_name:?}, but its meta.name is {name:?}")
    } else {
        String::new()
    };
    let mut rights = inherited_rights(caller, workspace, std::mem::take(&mut start.base_env));
    rights.filters.push(ToolFilter { deny: vec!["workflow".into()], ..Default::default() });
    start.background = Some(true);
    let draft = Draft {
        id: run_id.clone(),
        kind: kinds::WORKFLOW.into(),
        description: if start.description.trim().is_empty() { summary.clone() } else { start.describe("") },
        details: Details::Workflow(WorkflowDetails {
            run_id: run_id.clone(),
            name,
            summary,
            source,
            resume_of: resume_of.clone(),
            warning,
            progress: Some(Default::default()),
        }),
        facts: Facts { rights: Some(rights), ..Facts::default() },
        timing: start.timing(true, 0, 0),
    };
    let admit = move |ledger: &mut Ledger, caller: &Caller| {
        ledger.admit(caller, start.key.as_ref(), |ledger, _| check_may_run(ledger, caller, &resume_of).map(|()| draft))
    };
    prepared.admit(run_id, admit).await
}

fn check_may_run(ledger: &mut Ledger, caller: &Caller, resume_of: &str) -> Result<()> {
    if let Some(active) =
        ledger.list(&Listing { kind: kinds::WORKFLOW.into(), ..Listing::active(&caller.session, "") })?.first()
    {
        fail!(WorkflowActive, "the run {} is still active in this session; wait for it, or stop it", active.id());
    }
    if !resume_of.is_empty() {
        id::check("resume_from_run_id", resume_of)?;
        match ledger.peek_task(resume_of)?.filter(|row| caller.sees(row) && row.task.workflow().is_some()) {
            None => fail!(
                WorkflowNotFound,
                "there is no run {resume_of} to resume; leave resume_from_run_id out to start afresh"
            ),
            Some(row) if row.life.is_running() => {
                fail!(WorkflowActive, "the run {resume_of} is still active, so it cannot be resumed")
            }
            Some(_) => {}
        }
    }
    Ok(())
}

pub async fn get_workflow(caller: &Caller, request: GetWorkflowRequest) -> Result<GetWorkflowResponse> {
    checks::text("script_path", &request.script_path, checks::PATH).and(checks::label("name", &request.name))?;
    if request.script_path.is_empty() && request.name.is_empty() {
        fail!(InvalidArgument, "a workflow needs a script's path, an inline script or a saved name");
    }
    let site = caller.glance(&request.cwd).await?;
    let find = FindScriptRequest { folder: site.folder, script_path: request.script_path, name: request.name };
    let file = ask_runner!(caller.coordinator, &site.runner, workspace.find_script(find), PATIENCE)?
        .script
        .unwrap_or_default();
    Ok(GetWorkflowResponse { path: file.path, script: file.text })
}

pub async fn list_workflows(caller: &Caller, request: ListWorkflowsRequest) -> Result<ListWorkflowsResponse> {
    let site = caller.glance(&request.cwd).await?;
    let survey = SurveyRequest { folder: site.folder, workflows: true, ..Default::default() };
    let files = ask_runner!(caller.coordinator, &site.runner, workspace.survey(survey), PATIENCE)?.workflows;
    Ok(ask_subagents!(caller.coordinator, parse_workflows(ParseWorkflowsRequest { files }))?
        .listing
        .unwrap_or_default())
}

pub fn watch_run(caller: Caller, request: WatchRunRequest) -> impl Stream<Item = Result<WatchRunResponse>> {
    async_stream::try_stream! {
        let mut watch = Watch::open(&caller, &request.run_id).await?;
        if watch.row.task.workflow().is_none() {
            Err(sidework_proto::Reason::WrongState.error(format!("{} is not a workflow's run", request.run_id)))?;
        }
        yield WatchRunResponse { event: None, task: Some(watch.row.to_task()) };
        let read = |position, follow| {
            let (mut client, run_id) = (caller.coordinator.subagents.client.clone(), request.run_id.clone());
            async move { client.read_journal(ReadJournalRequest { run_id, position, follow }).await }
        };
        let ended = watch.until(|row| !row.life.is_running());
        for await response in relay(request.position, ended, read, |response| response.event.as_ref().map_or(0, |event| event.position)) {
            yield WatchRunResponse { event: response?.event, task: None };
        }
        yield WatchRunResponse { event: None, task: Some(watch.row.to_task()) };
    }
}
