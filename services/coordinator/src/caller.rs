//! Who is making a call, and what they may see.

use std::sync::Arc;

use sidework_proto::{CLAIM_HEADER, Reason, Result, fail, id};
use sidework_serving::traces::Place;
use tonic::{Extensions, metadata::MetadataMap};

use crate::{
    Coordinator,
    access::{Identity, Need, Role},
    kinds,
    ledger::{
        Ledger, agents,
        agents::AgentRow,
        claims,
        sessions::SessionKey,
        task_row::{self, Rights, TaskRow},
    },
    lifecycle::Actor,
};

#[derive(Clone)]
pub struct Caller {
    pub coordinator: Arc<Coordinator>,
    pub identity: Arc<Identity>,
    pub role: Role,
    pub session: SessionKey,
    /// The turn or the run in whose name the subagent service calls, as it was when the call began.
    pub acting: Option<Arc<TaskRow>>,
    traceparent: Option<Arc<str>>,
    _presence: Option<Arc<Presence>>,
}

/// Keeps a session from counting as idle.
pub struct Presence(Arc<Coordinator>, SessionKey);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.hub.activity.call_closed(&self.1);
    }
}

impl Caller {
    pub async fn of(
        coordinator: Arc<Coordinator>,
        need: Need,
        mut call: Extensions,
        metadata: MetadataMap,
        session_id: &str,
    ) -> Result<Caller> {
        let Some(identity) = call.remove::<Arc<Identity>>() else { fail!(Unauthenticated, "the caller is unknown") };
        let claim = metadata.get(CLAIM_HEADER).filter(|_| identity.role == Role::Service);
        let role = if claim.is_some() { Role::Agent } else { identity.role };
        role.check(need)?;
        let session = SessionKey::new(&identity.tenant, session_id)?;
        let traceparent = metadata.get("traceparent").and_then(|header| header.to_str().ok()).map(Arc::from);
        let mut caller = Caller { coordinator, identity, role, session, acting: None, traceparent, _presence: None };
        if let Some(claim) = claim {
            let claim = claim.to_str().ok().and_then(|claim| claim.split_once(':'));
            let claim = claim.and_then(|(task_id, epoch)| Some((task_id.to_owned(), epoch.parse().ok()?)));
            let (task_id, epoch) =
                claim.ok_or_else(|| Reason::InvalidArgument.error("the claim header is malformed"))?;
            let task = caller
                .coordinator
                .transact(move |ledger| claims::held(ledger.peek_task(&task_id)?, &task_id, epoch))
                .await?;
            (caller.session, caller.acting) = (task.session.clone(), Some(Arc::new(task)));
        }
        caller._presence = caller.be_present(&caller.session).map(Arc::new);
        Ok(caller)
    }

    /// Only a host's calls count: a session is idle when its host has gone, however busy its agents are.
    pub fn be_present(&self, session: &SessionKey) -> Option<Presence> {
        self.role.is_host().then(|| {
            self.coordinator.hub.activity.call_opened(session);
            Presence(self.coordinator.clone(), session.clone())
        })
    }

    pub fn in_session(&self, session: SessionKey) -> Caller {
        Caller { session, ..self.clone() }
    }

    /// Empty for the host.
    pub fn owner(&self) -> &str {
        self.acting.as_ref().map_or("", |acting| acting.actor())
    }

    pub fn actor(&self) -> Actor {
        self.acting.as_ref().map_or(Actor::Host, |_| Actor::Agent(self.owner().into()))
    }

    pub fn rights(&self) -> Option<&Rights> {
        self.acting.as_ref()?.facts.rights.as_ref()
    }

    pub fn is_workflow(&self) -> bool {
        self.acting.as_ref().is_some_and(|acting| acting.task.kind == kinds::WORKFLOW)
    }

    /// Whether the task's ending is this caller's to take. An operator only looks on.
    pub fn owns(&self, row: &TaskRow) -> bool {
        (self.role.is_host() || self.role == Role::Agent) && row.task.owner == self.owner()
    }

    /// Where the span of a task that it starts goes.
    pub fn trace(&self) -> Place {
        match &self.acting {
            Some(acting) => Place::under_task(&acting.task.trace_id, acting.id()),
            None => Place::of_call(self.traceparent.as_deref()),
        }
    }

    pub fn sees(&self, row: &TaskRow) -> bool {
        self.role == Role::Service
            || (row.session.tenant() == self.session.tenant() && (self.acting.is_none() || self.owns(row)))
    }

    /// Runs a transaction that needs to know the caller.
    pub fn transact<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Ledger, &Caller) -> Result<T> + Send + 'static,
    {
        let caller = self.clone();
        self.coordinator.transact(move |ledger| {
            ledger.who =
                Some(caller.acting.as_ref().map_or_else(|| caller.identity.who.clone(), |_| caller.owner().into()));
            work(ledger, &caller)
        })
    }

    /// A task that the caller may not see is not there.
    pub fn task_in(&self, ledger: &mut Ledger, task_id: &str) -> Result<TaskRow> {
        let row = self.peek_in(ledger, task_id)?;
        ledger.lock_task(row)?.ok_or_else(|| task_row::not_found(task_id))
    }

    fn peek_in(&self, ledger: &mut Ledger, task_id: &str) -> Result<TaskRow> {
        id::check("task_id", task_id)?;
        if let Some(row) = ledger.peek_task(task_id)?.filter(|row| self.sees(row)) {
            return Ok(row);
        }
        match self.agent_in(ledger, task_id) {
            Ok(row) => {
                fail!(TaskNotFound, "{task_id} is an agent, not a task; its latest turn is {}", row.agent.task_id)
            }
            Err(_) => Err(task_row::not_found(task_id)),
        }
    }

    pub async fn task(&self, task_id: String) -> Result<TaskRow> {
        self.transact(move |ledger, caller| caller.peek_in(ledger, &task_id)).await
    }

    /// An agent sees its descendants.
    pub fn agent_in(&self, ledger: &mut Ledger, agent_id: &str) -> Result<AgentRow> {
        id::check("agent_id", agent_id)?;
        let row = ledger.agent(agent_id)?;
        let mut ancestor = Some(row.agent.parent_agent_id.clone());
        while let Some(id) = ancestor.take_if(|id| self.acting.is_some() && id != self.owner()) {
            ancestor = ledger.find_agent(&id)?.map(|row| row.agent.parent_agent_id);
        }
        let visible = ancestor.is_some() && row.session().tenant() == self.session.tenant();
        if visible { Ok(row) } else { Err(agents::not_found(agent_id)) }
    }

    /// The folder that `cwd` names from the caller's workspace. Relative if that is the runner's own folder.
    pub fn folder(&self, session_workspace: &str, cwd: &str) -> String {
        let workspace = self.rights().map_or(session_workspace, |rights| &rights.workspace);
        if cwd.is_empty() {
            workspace.into()
        } else {
            std::path::Path::new(workspace).join(cwd).to_string_lossy().into()
        }
    }
}
