//! The resume gate: whether a settled agent can still be what it was. The first failure wins.
//! The coordinator has already refused a released agent.

use sidework_proto::{
    Reason, Result, fail,
    subagent::{JudgeResumeRequest, JudgeResumeResponse},
};
use sidework_settings::{OnChange, OnModelChange, Settings};

use crate::{
    Service,
    definitions::Library,
    pin::{self, Pin, Verdict},
    routes::{Models, Route},
    transcript::Entry,
};

pub async fn judge(service: &Service, request: JudgeResumeRequest) -> Result<JudgeResumeResponse> {
    let _turn = service.gate.lock().await;
    let settings = service.settings.load()?;
    let mut pin = Pin::load(service, &request.agent_id).await?;
    let mut notices = Vec::new();
    let outcome = examine(service, &settings, &pin, request, &mut notices).await;
    let blocked = outcome.as_ref().err().map(|refusal| refusal.reason.as_str().to_owned());
    pin.resume =
        Verdict { blocked, overlay: outcome.clone().unwrap_or(pin.resume.overlay), count: pin.resume.count + 1 };
    let saved = service.records.save(&pin.agent_id, &pin).await;
    // A refusal stands even if it could not be saved.
    outcome?;
    if let Err(error) = saved {
        // A database that is restarting needs no mending, and the coordinator asks again.
        if error.is_transient() && !settings.store.url.is_empty() {
            return Err(error);
        }
        fail!(
            StoreWriteFailure,
            "the verdict could not be saved ({}), and no setting overrides that; mend the store and send again",
            error.message
        );
    }
    Ok(JudgeResumeResponse { route: Some(pin.route().to_wire()), notices })
}

/// A pass gives the route to use in place of the pinned one, if any.
async fn examine(
    service: &Service,
    settings: &Settings,
    pin: &Pin,
    request: JudgeResumeRequest,
    notices: &mut Vec<String>,
) -> Result<Option<Route>> {
    let (id, policy, pinned) = (&pin.agent_id, &settings.subagents.resume, &pin.workspace);
    if service.records.entries::<Entry>(id, 0, 1).await?.is_empty() {
        fail!(
            PinOrphaned,
            "{id} has a pin but no stored conversation, and no setting overrides that; start a new agent"
        );
    }
    let Some(survey) = request.survey else {
        fail!(
            WorkspaceMissing,
            "its workspace {} is gone, and no setting overrides that; bring the folder back, or start a new agent",
            pinned.cwd
        )
    };
    let mut changed = |reason: Reason, knob: &str, policy: OnChange, what: String, mend: &str| match policy {
        OnChange::ResumeWithNotice => {
            notices.push(format!("{}: {what}.", reason.as_str()));
            Ok(())
        }
        OnChange::Block => {
            Err(reason.error(format_args!("{what}; {mend}, or set subagents.resume.{knob} = \"resume-with-notice\"")))
        }
    };

    let now = survey.workspace.unwrap_or_default();
    let moved = (&now.git_dir, &now.git_common_dir) != (&pinned.git_dir, &pinned.git_common_dir);
    if moved {
        let what = format!("its workspace had the git directory {} and now has {}", pinned.git_dir, now.git_dir);
        changed(
            Reason::WorkspaceChanged,
            "on_workspace_changed",
            policy.on_workspace_changed,
            what,
            "put the old repository back",
        )?;
    } else if now.branch != pinned.branch {
        let what = format!("its workspace was on the branch {} and is now on {}", pinned.branch, now.branch);
        changed(Reason::WorkspaceChanged, "", OnChange::ResumeWithNotice, what, "")?;
    }

    if let Some(named) = &pin.definition
        && !Library::read(survey.definitions).await?.still_has(&named.agent_type, &named.fingerprint)
    {
        let what = format!(
            "the definition of {} ({}) has changed or is gone; the agent keeps the prompt and tools that it started with",
            named.agent_type, named.path
        );
        changed(
            Reason::DefinitionChanged,
            "on_definition_changed",
            policy.on_definition_changed,
            what,
            "restore the file",
        )?;
    }

    if let Some(tool) = pin.tool_names.iter().find(|tool| !request.tools.contains(tool)) {
        fail!(
            PinnedToolUnavailable,
            "its tool list names {tool}, which this server no longer has; take it out of tools.disabled, or start a new agent"
        );
    }

    if pin.acp.is_some() {
        if let Some((_, false)) = crate::acp::link(&crate::transcript::load(&service.records, id).await?) {
            fail!(
                AcpSessionUnavailable,
                "its program cannot load a session, and no setting overrides that; start a new agent with the whole task"
            );
        }
        return Ok(None);
    }
    let models = Models::new(settings);
    let Some(fault) = route_fault(&models, pin) else { return Ok(None) };
    let knob = "subagents.resume.on_unavailable_model";
    if policy.on_unavailable_model == OnModelChange::Block {
        fail!(
            ModelUnavailable,
            "it is pinned to {}, but {fault}. Restore that, or set {knob} = \"route-current\"",
            pin.effective.name()
        );
    }
    let mut selector = pin.model_selector.clone();
    if pin.via_alias && !models.is_alias(&selector) {
        // What was an alias must not be sent to a provider as a model's id.
        selector.raw.clear();
    }
    let route =
        models.resolve(&selector, pin::inherited_route(service, &models, &request.lineage.unwrap_or_default()).await?);
    if let Err(error) = models.endpoint(&route) {
        fail!(
            ModelUnavailable,
            "it is pinned to {}, but {fault}. {knob} is \"route-current\", but {}",
            pin.effective.name(),
            error.message
        );
    }
    notices.push(format!(
        "{}: it was pinned to {}, but {fault}; it now runs on {}.",
        Reason::ModelUnavailable.as_str(),
        pin.effective.name(),
        route.name()
    ));
    Ok(Some(route))
}

fn route_fault(models: &Models, pin: &Pin) -> Option<String> {
    if let Err(error) = models.endpoint(&pin.effective) {
        return Some(error.message);
    }
    let (alias, route) = (&pin.model_selector.raw, models.resolve(&pin.model_selector, pin.inherited.clone()));
    if !pin.via_alias {
        None
    } else if !models.is_alias(&pin.model_selector) {
        Some(format!("its alias {alias:?} is gone from [models]"))
    } else if route.name() != pin.effective.name() {
        Some(format!("its alias {alias:?} now points to {}", route.name()))
    } else {
        let same =
            (&route.reasoning_effort, route.max_tokens) == (&pin.effective.reasoning_effort, pin.effective.max_tokens);
        (!same).then(|| format!("its alias {alias:?} now has another effort or token cap"))
    }
}
