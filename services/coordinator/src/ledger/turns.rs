//! The rules of an agent's turn: when one may begin, what it has used, and when it may end.

use sidework_proto::{
    Result, fail,
    v1::{AgentDetails, Usage, task::Details},
};

use super::{
    Ledger,
    admission::{Draft, Timing},
    agents::AgentRow,
    inbox::Sort,
    task_row::{Facts, TaskRow},
    tasks::Listing,
};
use crate::{
    caller::Caller,
    kinds::{self, Executor},
    notices,
};

impl AgentRow {
    pub fn draft_turn(&self, id: String, timing: Timing, notices: Vec<String>) -> Draft {
        let agent = &self.agent;
        let details = AgentDetails {
            agent_id: agent.agent_id.clone(),
            subagent_type: agent.subagent_type.clone(),
            model: agent.model.clone(),
            reasoning_effort: agent.reasoning_effort.clone(),
            one_shot: agent.one_shot,
            notices,
            ..AgentDetails::default()
        };
        let (rights, worktree) = (Some(self.rights.clone()), self.worktree.clone());
        let facts = Facts { rights, worktree, stays_in_front: agent.one_shot, has_children: true, ..Facts::default() };
        Draft {
            id,
            kind: kinds::AGENT.into(),
            description: agent.label.clone(),
            details: Details::Agent(details),
            facts,
            timing,
        }
    }
}

impl Ledger<'_, '_> {
    /// A workflow's agents answer to its own caps instead.
    pub fn check_capacity(&mut self, caller: &Caller) -> Result<()> {
        if caller.is_workflow() {
            return Ok(());
        }
        let limit = self.settings.agents.max_running.0;
        let turns =
            self.list(&Listing { kind: kinds::AGENT.into(), ..Listing::active(&caller.session, caller.owner()) })?;
        let running = turns.iter().filter(|turn| turn.task.owner == caller.owner() && !turn.facts.claim.idle);
        if running.count() as i64 >= limit {
            fail!(
                AgentLimit,
                "{limit} children are already running (agents.max_running); release one, or wait for one to finish"
            );
        }
        Ok(())
    }

    /// `first` and the tasks above it.
    fn lineage(&mut self, first: Option<TaskRow>) -> Result<Vec<TaskRow>> {
        let (mut rows, mut next) = (Vec::new(), first);
        while let Some(row) = next {
            next = self.find_task(&row.task.parent_task_id)?;
            rows.push(row);
        }
        Ok(rows)
    }

    /// Counts a new agent against the topmost turn of the caller's tree. A workflow counts its own.
    pub fn count_in_tree(&mut self, caller: &Caller) -> Result<()> {
        let parent = self.acting_task(caller)?;
        let Some(mut root) = self.lineage(parent)?.into_iter().take_while(|row| row.task.agent().is_some()).last()
        else {
            return Ok(());
        };
        root.facts.descendants += 1;
        let limit = self.settings.agents.max_per_tree.0;
        if root.facts.descendants >= limit {
            fail!(
                AgentLimit,
                "this tree already has {limit} agents (agents.max_per_tree); do the rest of the work yourself"
            );
        }
        self.save_task(&root)
    }

    /// Makes `turn` the agent's current one, over whatever work its last turn left running.
    pub fn begin_turn(&mut self, mut agent: AgentRow, turn: &TaskRow) -> Result<()> {
        (agent.has_turn, agent.agent.task_id) = (true, turn.id().into());
        (agent.agent.release_at, agent.agent.cut_short) = (None, false);
        for mut row in self.owned_by(&turn.session, agent.id())? {
            let former = std::mem::replace(&mut row.task.parent_task_id, turn.id().into());
            self.save_task(&row)?;
            self.child_gone(&former)?;
        }
        self.save_agent(&agent)
    }

    /// Records a turn's running total, and returns that of its whole tree. The caller saves `turn`.
    pub fn record_usage(&mut self, turn: &mut TaskRow, usage: Usage) -> Result<Usage> {
        let Some(details) = turn.task.agent_mut() else { return Ok(usage) };
        let mut step = usage;
        step.add(&details.usage.replace(usage).unwrap_or_default(), -1);
        self.spend(turn.session.tenant(), step.budgeted_tokens())?;
        let session = turn.session.clone();
        self.announce(move |_| crate::observe::tokens_used(session.tenant(), step));
        let parent = self.find_task(&turn.task.parent_task_id)?;
        let mut total = self.add_to_tree(turn, &step, true)?;
        for mut ancestor in self.lineage(parent)?.into_iter().filter(|row| row.task.agent().is_some()) {
            total = self.add_to_tree(&mut ancestor, &step, false)?;
            if step != Usage::default() {
                self.save_task(&ancestor)?;
            }
        }
        Ok(total)
    }

    fn add_to_tree(&mut self, turn: &mut TaskRow, step: &Usage, own: bool) -> Result<Usage> {
        if *step != Usage::default() {
            let mut row = self.agent(turn.actor())?;
            row.agent.tree_usage.get_or_insert_default().add(step, 1);
            row.agent.usage.get_or_insert_default().add(step, own.into());
            self.save_agent(&row)?;
        }
        let mut unused = None;
        let tree = turn.task.agent_mut().map_or(&mut unused, |details| &mut details.tree_usage).get_or_insert_default();
        tree.add(step, 1);
        Ok(*tree)
    }

    /// Whether a turn that has read its inbox up to `position` may end. No result may be left without a reader,
    /// so it stays open for unread mail and for children. The caller saves `turn`.
    pub fn may_end(&mut self, turn: &mut TaskRow, position: Option<i64>, succeeded: bool) -> Result<bool> {
        let (session, agent_id) = (turn.session.clone(), turn.actor().to_owned());
        let Some(position) = position else { return Ok(true) };
        self.acknowledge_through(&session, &agent_id, position)?;
        if !turn.life.is_working() {
            return Ok(true);
        }
        let mut unread = self.inbox_tasks(&session, &agent_id, Sort::Message)?;
        if succeeded {
            unread.extend(self.inbox_tasks(&session, &agent_id, Sort::Ending)?);
        }
        let children = self.children(turn)?;
        let own: Vec<_> = children.iter().filter(|child| child.task.owner == agent_id).collect();
        turn.facts.claim.idle = false;
        if !unread.is_empty() {
            return Ok(false);
        } else if !succeeded {
            let stopped: Vec<_> = own.iter().map(|child| child.id()).collect();
            add_notice(turn, &stopped, |ids| format!("Its unfinished tasks were stopped: {ids}."));
            return Ok(true);
        } else if own.iter().any(|child| child.executor() != Executor::Runner || child.life.stop.is_some()) {
            turn.facts.claim.idle = true;
        } else if !own.is_empty() && !std::mem::replace(&mut turn.facts.reminded, true) {
            self.post_message(&session, &agent_id, &notices::commands_still_running(&own))?;
        } else {
            return self.pass_on(turn, children).map(|()| true);
        }
        Ok(false)
    }

    /// Gives a finished turn's commands to its owner, and moves all that still runs under it up a level.
    fn pass_on(&mut self, turn: &mut TaskRow, children: Vec<TaskRow>) -> Result<()> {
        let mut passed = Vec::new();
        for mut child in children {
            child.task.parent_task_id = turn.task.parent_task_id.clone();
            if child.task.owner == turn.actor() {
                child.task.owner = turn.task.owner.clone();
                passed.push(child.id().to_owned());
            }
            self.save_task(&child)?;
        }
        add_notice(turn, &passed, |ids| {
            format!("It left commands running, which are now yours to wait for or stop: {ids}.")
        });
        Ok(())
    }

    /// Ends a drained turn, now that its worktree has been removed or found to be in use.
    pub fn worktree_settled(&mut self, task_id: &str, removed: bool) -> Result<()> {
        let mut turn = self.task(task_id)?;
        let Some(worktree) = turn.facts.worktree.take() else { return Ok(()) };
        if !removed {
            add_notice(&mut turn, &[&worktree.root], |root| {
                format!("Its worktree was kept at {root}, on the branch {}.", worktree.branch)
            });
        }
        self.end_if_drained(turn)
    }

    /// Whether a stopping turn's children are left alone until its worker settles or the grace is over.
    pub(super) fn spares_children(&mut self, turn: &TaskRow) -> Result<bool> {
        Ok(turn.is_claimed() && self.find_agent(turn.actor())?.is_some_and(|agent| agent.is_program))
    }

    /// Called for every task that ends.
    pub(super) fn turn_ended(&mut self, turn: &mut TaskRow) -> Result<()> {
        let (Some(_), Some(ending)) = (turn.task.agent(), turn.life.ending()) else { return Ok(()) };
        let Some(mut row) = self.find_agent(turn.actor())? else { return Ok(()) };
        let tiers = &self.settings.agents;
        let tier =
            if turn.life.is_background() { tiers.release_background_after } else { tiers.release_foreground_after };
        (row.has_turn, row.agent.cut_short) = (false, ending.cause.by.cuts_short());
        row.window =
            if row.agent.cut_short || row.agent.one_shot { 0 } else { row.auto_release.unwrap_or(tier.millis()) };
        row.agent.last_stop_reason = match ending.cause.reason.as_str() {
            "" => turn.status().word().into(),
            reason => format!("{}: {reason}", turn.status().word()),
        };
        self.start_release_timer(&mut row);
        self.save_agent(&row)
    }
}

fn add_notice(turn: &mut TaskRow, about: &[impl AsRef<str>], notice: impl FnOnce(&str) -> String) {
    if let Some(details) = turn.task.agent_mut().filter(|_| !about.is_empty()) {
        details.notices.push(notice(&about.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(", ")));
    }
}
