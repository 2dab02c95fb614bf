//! Agent, its control tools, and workflow.

use serde_json::json;
use sidework_output::{one_line, prefix};
use sidework_proto::{
    Result, fail, time,
    v1::{start_task_request::Spec, *},
};

use super::{
    Call, permissions,
    records::{self, Record},
    success,
    tasks::receipt,
};
use crate::{
    caller::Caller,
    calls::{
        agents::{self, Delivery},
        started::Started,
    },
    ledger::Ledger,
    notices,
};

/// The end of Agent's description, with the types that the caller may start, and whether there is a provider.
pub async fn types(caller: &Caller) -> (String, bool) {
    let parsed = agents::definitions(caller, "", false).await.unwrap_or_default();
    let listing = parsed.listing.unwrap_or_default();
    let allowed =
        listing.definitions.iter().filter(|definition| permissions::check_agent_type(caller, &definition.name).is_ok());
    let line = |definition: &Definition| {
        let one_shot = if definition.one_shot { " (runs once, in the foreground)" } else { "" };
        format!("\n- {}{one_shot}: {}", one_line(&definition.name), one_line(prefix(&definition.description, 400)))
    };
    (format!("\n\nTypes:{}", allowed.take(200).map(line).collect::<String>()), parsed.has_provider)
}

fn identify(task: &Task) -> Record {
    let turn = task.agent().cloned().unwrap_or_default();
    let agent_id = (!turn.one_shot).then_some(&turn.agent_id);
    Record::default()
        .with("task_id", &task.task_id)
        .maybe("agent_id", agent_id)
        .with("actual_subagent_type", &turn.subagent_type)
        .each("notice", &turn.notices)
}

fn agent_detached(task: &Task, no_wake: bool) -> String {
    let by_user = (task.background_reason() == BackgroundReason::Detached).then_some(true);
    let record = identify(task)
        .with("status", "async_launched")
        .maybe("backgroundedByUser", by_user)
        .with("description", &task.description);
    let hint = task
        .agent()
        .map(|turn| format!("send_message with agent_id {} reaches it, now or after it has answered.", turn.agent_id));
    receipt(record, task, no_wake).maybe("resume_hint", hint).to_string()
}

fn agent_ended(task: &Task, output: &Output, agent: Option<&Agent>) -> String {
    let continuable = agent.filter(|agent| !agent.one_shot && agent.state() != AgentState::Released);
    let window = continuable.and_then(|agent| agent.release_at).zip(task.ended_at).map(|(until, ended)| {
        let span = humantime::format_duration(time::span(time::instant(&until) - time::instant(&ended)));
        format!("after {span} without a message, at {until}")
    });
    let record = match task.status() {
        TaskStatus::Completed => identify(task).with("status", "completed"),
        status => identify(task)
            .with("status", "failed")
            .with(
                "stop_reason",
                task.agent()
                    .map(|turn| turn.failure.as_str())
                    .filter(|code| !code.is_empty())
                    .unwrap_or(if status == TaskStatus::Killed { "aborted" } else { status.word() }),
            )
            .with("cause", format_args!("The subagent {}.", notices::outcome(task)))
            .maybe("resume_hint", continuable.map(|agent| notices::resume_hint(&agent.agent_id))),
    };
    let record =
        record.maybe("auto_release", window).maybe("next_step", output.truncated.then(|| records::paging_hint(task)));
    record.section("[summary]", records::or_placeholder(&output.text)).to_string()
}

impl Call<'_> {
    async fn describe(&self, agent_id: String) -> Result<Agent> {
        Ok(agents::get_agent(self.caller, GetAgentRequest { agent_id, ..Default::default() })
            .await?
            .agent
            .unwrap_or_default())
    }

    async fn own_child(&self, agent_id: String) -> Result<Agent> {
        let agent = self.describe(agent_id).await?;
        if agent.parent_agent_id != self.caller.owner() || agent.session_id != self.caller.session.id() {
            fail!(
                NotPermitted,
                "{} is not your direct child (not-direct-child); list_agents shows yours",
                agent.agent_id
            );
        }
        Ok(agent)
    }

    async fn deliver(&self, agent_id: String, message: String, delivery: Delivery) -> Result<SendMessageResponse> {
        let agent_id = self.own_child(agent_id).await?.agent_id;
        agents::deliver(
            self.caller,
            SendMessageRequest { agent_id, message, request_id: self.request_id.clone(), ..Default::default() },
            delivery,
        )
        .await
    }

    pub(super) async fn agent(&self) -> Result<CallToolResponse> {
        let (resume, subagent_type, background) =
            (self.text("resume"), self.text("subagent_type"), self.flag("run_in_background"));
        let started = if resume.is_empty() {
            let history = if subagent_type.trim() == "fork" { self.history.clone() } else { Vec::new() };
            let spec = AgentSpec {
                prompt: self.text("prompt"),
                subagent_type,
                model: self.text("model"),
                history,
                ..Default::default()
            };
            self.start(
                Spec::Agent(spec),
                StartTaskRequest {
                    description: self.text("description"),
                    run_in_background: background,
                    ..Default::default()
                },
            )
            .await?
        } else if subagent_type.trim().is_empty() {
            let sent = self
                .deliver(resume, self.text("prompt"), Delivery::Resume { background: background == Some(true) })
                .await?;
            Started::rejoin(self.caller, &sent.task.unwrap_or_default().task_id).await?
        } else {
            fail!(InvalidArgument, "resume continues an agent as it is, so leave subagent_type out")
        };
        let mut ending = None;
        let keep = |_: &Task, output: &Output| {
            ending = Some(output.clone());
            String::new()
        };
        let mut response = self.conclude(started, keep, |task, _| agent_detached(task, self.no_wake)).await?;
        if let (Some(task), Some(output)) = (&response.task, ending) {
            let agent = self.describe(task.agent().map(|turn| turn.agent_id.clone()).unwrap_or_default()).await.ok();
            response.text = agent_ended(task, &output, agent.as_ref());
        }
        Ok(response)
    }

    pub(super) async fn send_message(&self) -> Result<CallToolResponse> {
        let sent = self.deliver(self.text("agent_id"), self.text("message"), Delivery::Message).await?;
        let task_id = sent.task.as_ref().map(|task| &task.task_id);
        let next_step = match sent.task.as_ref().is_some_and(|turn| turn.owner == self.caller.owner()) {
            true => "It will be read. The answer comes with that task's ending.",
            false => {
                "It will be read, but somebody else began that turn and gets its answer. To get one yourself, send again once list_agents shows it ready."
            }
        };
        let record = Record::default()
            .with("messageId", &sent.message_id)
            .maybe("task_id", task_id)
            .each("notice", &sent.notices);
        Ok(CallToolResponse {
            text: record.with("next_step", next_step).to_string(),
            task: sent.task,
            ..Default::default()
        })
    }

    pub(super) async fn interrupt_agent(&self) -> Result<CallToolResponse> {
        let request = InterruptAgentRequest {
            agent_id: self.text("agent_id"),
            suppress_notification: true,
            ..Default::default()
        };
        agents::interrupt_agent(self.caller, request).await?;
        Ok(success("accepted: true".into()))
    }

    pub(super) async fn release_agent(&self) -> Result<CallToolResponse> {
        let agent = self.own_child(self.text("agent_id")).await?;
        let agent_id = agent.agent_id.clone();
        if !agent.one_shot && matches!(agent.state(), AgentState::Ready | AgentState::Released) {
            return Ok(success(format!(
                "{agent_id} is {} and holds no slot, so nothing was done.",
                agent.state().word()
            )));
        }
        agents::release_agent(
            self.caller,
            ReleaseAgentRequest { agent_id, suppress_notification: true, ..Default::default() },
        )
        .await?;
        Ok(success(format!("{} is released. Its transcript is kept.", agent.agent_id)))
    }

    pub(super) async fn list_agents(&self) -> Result<CallToolResponse> {
        fn walk(ledger: &mut Ledger, caller: &Caller, parent: &str, deep: bool, rows: &mut Vec<Record>) -> Result<()> {
            for child in ledger.child_agents(&caller.session, parent)? {
                let agent = match child {
                    Ok(row) => ledger.describe_agent(&row)?,
                    Err(id) => {
                        rows.push(
                            Record::default().with("kind", "diagnostic").with("id", id).with("reason", "corrupt"),
                        );
                        continue;
                    }
                };
                let row = Record::default()
                    .with("kind", "child")
                    .with("id", &agent.agent_id)
                    .with("label", &agent.label)
                    .with("status", agent.state().word());
                rows.push(if deep {
                    row.with("parent", if parent.is_empty() { "host" } else { parent }).with("depth", agent.depth)
                } else {
                    row
                });
                if deep {
                    walk(ledger, caller, &agent.agent_id, deep, rows)?;
                }
            }
            Ok(())
        }
        let deep = self.text("scope") == "descendants";
        let listed = self.caller.transact(move |ledger, caller| {
            let mut rows = Vec::new();
            walk(ledger, caller, caller.owner(), deep, &mut rows)?;
            let (count, older) = (rows.len(), rows.len().saturating_sub(500));
            let note = if older > 0 { format!("[The first {older} are not shown.]\n") } else { String::new() };
            Ok(format!("agents: {count}\n{note}{}", records::join(rows.into_iter().skip(older))).trim_end().into())
        });
        listed.await.map(success)
    }

    pub(super) async fn workflow(&self) -> Result<CallToolResponse> {
        let spec = WorkflowSpec {
            script_path: self.text("scriptPath"),
            script: self.text("script"),
            name: self.text("name"),
            args: self.arguments.get("args").cloned().map(sidework_proto::json::to_value),
            resume_from_run_id: self.text("resumeFromRunId"),
            token_budget: self.number("tokenBudget").unwrap_or(0),
            ..Default::default()
        };
        let word = |task: &Task, _: &Output| {
            let run = task.workflow().cloned().unwrap_or_default();
            let mut receipt = json!({
                "status": "async_launched", "taskId": task.task_id, "taskType": "local_workflow",
                "workflowName": run.name, "runId": run.run_id, "summary": run.summary,
            });
            if !run.warning.is_empty() {
                receipt["warning"] = run.warning.into();
            }
            receipt.to_string()
        };
        self.conclude(self.start(Spec::Workflow(spec), StartTaskRequest::default()).await?, word, word).await
    }
}
