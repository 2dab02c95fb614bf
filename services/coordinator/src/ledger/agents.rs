//! An agent's place in the tree, its current turn and its release. Its conversation is the subagent service's.

use prost::Message;
use sidework_proto::{
    Reason, Result,
    runner::Worktree,
    time::{self, Millis},
    v1::{Agent, AgentState},
};
use sidework_store::{Param, args};

use super::{
    Ledger, decode,
    sessions::SessionKey,
    stamp,
    task_row::{Rights, TaskRow},
};
use crate::{
    lifecycle::{Actor, Cause, Event},
    tools::permissions,
};

/// Only add fields, with new tags.
#[derive(Clone, PartialEq, prost::Message)]
pub struct AgentRow {
    #[prost(message, required, tag = "1")]
    pub agent: Agent,
    #[prost(string, tag = "2")]
    session: String,
    #[prost(int64, tag = "3")]
    pub seq: i64,
    #[prost(message, required, tag = "4")]
    pub rights: Rights,
    /// Remade for each turn if the last one left it untouched.
    #[prost(message, optional, tag = "5")]
    pub worktree: Option<Worktree>,
    /// Its definition's own window.
    #[prost(int64, optional, tag = "6")]
    pub auto_release: Option<Millis>,
    /// The window that its last turn earned; zero for none.
    #[prost(int64, tag = "7")]
    pub window: Millis,
    #[prost(bool, tag = "8")]
    pub has_turn: bool,
    #[prost(bool, tag = "9")]
    pub released: bool,
    /// Its timer came due while its session was closed.
    #[prost(bool, tag = "10")]
    paused: bool,
    /// It speaks ACP, so its worker must be able to cancel it before it is signalled.
    #[prost(bool, tag = "11")]
    pub is_program: bool,
}

impl AgentRow {
    pub fn new(session: &SessionKey, agent: Agent, rights: Rights) -> AgentRow {
        AgentRow { agent, rights, session: session.as_str().into(), seq: stamp(), ..AgentRow::default() }
    }

    pub fn id(&self) -> &str {
        &self.agent.agent_id
    }

    pub fn session(&self) -> SessionKey {
        SessionKey::stored(self.session.clone())
    }
}

pub fn not_found(agent_id: &str) -> sidework_proto::Error {
    Reason::AgentNotFound
        .error(format_args!("there is no agent {agent_id}; list the agents to find its id, which is not a task's"))
}

impl Ledger<'_, '_> {
    pub fn find_agent(&mut self, id: &str) -> Result<Option<AgentRow>> {
        let row: Option<AgentRow> = self
            .tx
            .first("SELECT body FROM agents WHERE id = $1", args![id])?
            .map(|row| decode(row.bytes(0)?))
            .transpose()?;
        match row {
            Some(row) if self.lock_session(&row.session())? => self.find_agent(id),
            row => Ok(row),
        }
    }

    pub fn agent(&mut self, id: &str) -> Result<AgentRow> {
        self.find_agent(id)?.ok_or_else(|| not_found(id))
    }

    /// Each is an agent, or the id of one whose row is damaged.
    fn agents_where(&mut self, condition: &str, params: &[Param]) -> Result<Vec<Result<AgentRow, String>>> {
        let rows = self.tx.query(&format!("SELECT id, body FROM agents WHERE {condition}"), params)?;
        rows.iter().map(|row| Ok(row.bytes(1).and_then(decode).or(Err(row.text(0)?)))).collect()
    }

    /// Newest first, without one-shots.
    pub fn list_agents(
        &mut self,
        session: &SessionKey,
        all_sessions: bool,
        before: i64,
        limit: i64,
    ) -> Result<Vec<AgentRow>> {
        let (column, scope) = session.scope(all_sessions);
        let condition = format!("{column} = $1 AND one_shot = 0 AND seq < $2 ORDER BY seq DESC LIMIT $3");
        Ok(self.agents_where(&condition, args![scope, before, limit])?.into_iter().flatten().collect())
    }

    /// Oldest first, without one-shots.
    pub fn child_agents(&mut self, session: &SessionKey, parent: &str) -> Result<Vec<Result<AgentRow, String>>> {
        self.agents_where("session = $1 AND parent = $2 AND one_shot = 0 ORDER BY seq", args![session.as_str(), parent])
    }

    pub fn save_agent(&mut self, row: &AgentRow) -> Result<()> {
        let (agent, session) = (&row.agent, row.session());
        let wake_at = agent.release_at.as_ref().filter(|_| !row.paused).map(time::instant);
        let sql = "INSERT INTO agents (id, tenant, session, seq, parent, one_shot, wake_at, body) VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
                   ON CONFLICT (id) DO UPDATE SET wake_at = $7, body = $8";
        let body = row.encode_to_vec();
        self.tx.execute(
            sql,
            args![
                row.id(),
                session.tenant(),
                session.as_str(),
                row.seq,
                &agent.parent_agent_id,
                agent.one_shot,
                wake_at,
                &body
            ],
        )?;
        self.set_alarm(wake_at);
        Ok(())
    }

    pub fn delete_agent(&mut self, row: &AgentRow) -> Result<()> {
        self.acknowledge_through(&row.session(), row.id(), i64::MAX)?;
        self.tx.execute("DELETE FROM agents WHERE id = $1", args![row.id()]).map(drop)
    }

    /// `None` also for an owner that is no agent.
    pub fn current_turn(&mut self, agent_id: &str) -> Result<Option<TaskRow>> {
        self.find_agent(agent_id)?.filter(|row| row.has_turn).map(|row| self.task(&row.agent.task_id)).transpose()
    }

    pub fn describe_agent(&mut self, row: &AgentRow) -> Result<Agent> {
        let turn = if row.has_turn { self.peek_task(&row.agent.task_id)? } else { None };
        let state = match turn {
            _ if row.released => AgentState::Released,
            Some(turn) if !turn.facts.claim.idle => AgentState::Running,
            None if !self.has_work(row)? => AgentState::Ready,
            _ => AgentState::Idle,
        };
        let tools = permissions::offered(self.settings, Some(&row.rights)).map(|tool| tool.name.clone()).collect();
        Ok(Agent { state: state.into(), tools, ..row.agent.clone() })
    }

    fn has_work(&mut self, row: &AgentRow) -> Result<bool> {
        let sql = "SELECT id FROM tasks WHERE session = $1 AND shelf = 0 AND owner = $2 LIMIT 1";
        Ok(self.tx.first(sql, args![&row.session, row.id()])?.is_some())
    }

    /// Stops the turn and its foreground work. The rest moves up a level, to wait for the agent's next turn.
    pub fn interrupt(&mut self, agent_id: &str, cause: Cause) -> Result<()> {
        let Some(turn) = self.current_turn(agent_id)?.filter(|turn| turn.life.is_working()) else { return Ok(()) };
        for mut child in self.children(&turn)? {
            // A one-shot has no next turn.
            if !turn.facts.stays_in_front && (child.life.is_background() || !child.life.is_running()) {
                child.task.parent_task_id = turn.task.parent_task_id.clone();
                self.save_task(&child)?;
            }
        }
        self.apply(turn, Event::Stop { cause, grace: self.settings.tasks.kill_grace.millis() }).map(drop)
    }

    /// Returns the tasks that it asked to stop.
    pub fn release(&mut self, mut row: AgentRow, cause: Cause) -> Result<Vec<TaskRow>> {
        if !std::mem::replace(&mut row.released, true) {
            (row.agent.auto_released, row.agent.release_at) = (cause.by == Actor::AutoRelease, None);
            row.rights.base_env.clear();
            self.save_agent(&row)?;
        }
        let mut doomed: Vec<_> = self.current_turn(row.id())?.into_iter().collect();
        let mut family = vec![row.id().to_owned()];
        // An interrupted agent's work has no turn over it, so the tree of tasks alone would miss it.
        while let Some(agent_id) = family.pop() {
            if !self.find_agent(&agent_id)?.is_some_and(|agent| agent.is_program && agent.has_turn) {
                doomed.extend(self.owned_by(&row.session(), &agent_id)?);
            }
            family.extend(
                self.child_agents(&row.session(), &agent_id)?.into_iter().flatten().map(|child| child.agent.agent_id),
            );
        }
        self.stop_each(&doomed, &cause, self.settings.tasks.kill_grace.millis())?;
        Ok(doomed)
    }

    pub(super) fn start_release_timer(&self, row: &mut AgentRow) {
        row.agent.release_at = (row.window > 0 && !row.released).then(|| time::timestamp(self.now + row.window));
    }

    pub fn release_if_due(&mut self, agent_id: &str) -> Result<()> {
        let Some(mut row) = self.find_agent(agent_id)? else { return Ok(()) };
        if row.agent.release_at.as_ref().is_none_or(|at| time::instant(at) > self.now) {
            return Ok(());
        }
        if !self.session_or_default(&row.session())?.is_open() {
            row.paused = true;
        } else if self.has_work(&row)? {
            self.start_release_timer(&mut row);
        } else {
            let cause =
                Cause { by: Actor::AutoRelease, reason: "its agent was released for being unused".into(), quiet: true };
            return self.release(row, cause).map(drop);
        }
        self.save_agent(&row)
    }

    /// The time that a session was closed does not count against its agents.
    pub(super) fn resume_release_timers(&mut self, session: &SessionKey, closed_at: Millis) -> Result<()> {
        for mut row in self.list_agents(session, false, i64::MAX, i64::MAX)? {
            if let Some(at) = &row.agent.release_at {
                let remaining = (time::instant(at) - closed_at).min(row.window);
                (row.agent.release_at, row.paused) = (Some(time::timestamp(self.now + remaining)), false);
                self.save_agent(&row)?;
            }
        }
        Ok(())
    }
}
