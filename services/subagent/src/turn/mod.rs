//! One turn of an agent: read the inbox, ask the model, run its calls, and store each step as it completes.

mod ask;
mod caps;
mod compaction;
mod history;
mod structured;
mod tools;

use sha2::{Digest, Sha256};
use sidework_client::call;
use sidework_proto::{Result, json, v1::*};
use sidework_serving::crash_point;
use sidework_settings::Subagents;

use self::structured::Structured;
use crate::{
    claim::{Claim, Outcome},
    pin::Pin,
    providers::Tool,
    routes::{Endpoint, Models},
    transcript::{self, Entry, Finish},
};

const CUT_OFF: &str = "This call was cut off when the turn ended, and may have been partly carried out.";

struct Turn<'a> {
    claim: &'a Claim,
    pin: &'a Pin,
    settings: Subagents,
    endpoint: Endpoint,
    tools: Vec<Tool>,
    /// A digest of the model, the system prompt and the tools.
    setting: String,
    structured: Option<Structured>,
    /// The whole transcript. An entry's position is its index plus one.
    entries: Vec<Entry>,
    /// How many of them are stored. The rest are stored while the inbox is next read.
    stored: usize,
    /// The model's window in tokens, lowered if the provider shows it to be smaller.
    window: i64,
}

/// The output of a turn that was stopped.
pub async fn partial_work(claim: &Claim, agent_id: &str) -> Result<String> {
    let entries = transcript::load(&claim.service.records, agent_id).await?;
    Ok(history::digest(transcript::of_turn(&entries, &claim.task.task_id)))
}

/// Returns once the turn has settled.
pub async fn run(claim: &Claim, pin: &Pin) -> Result<()> {
    let mut turn = Turn::open(claim, pin).await?;
    loop {
        turn.run_calls().await?;
        let tree = turn.read_inbox().await?;
        let outcome = match turn.conclusion().await?.or_else(|| turn.cap_reached(&tree)) {
            Some(outcome) => outcome,
            None => match turn.step().await? {
                Ok(()) => continue,
                Err(failure) => failure,
            },
        };
        let failed = outcome.outcome == WorkOutcome::Failed;
        let result = if failed { history::digest(turn.own()) } else { outcome.result };
        crash_point("subagent-before-settle");
        if claim.settle(Outcome { result, ..outcome }, Some(transcript::inbox_position(&turn.entries))).await? {
            return Ok(());
        }
        if failed {
            // A message has come, which is owed a real try, so the caps begin again.
            turn.append(vec![Entry::Turn { task_id: claim.task.task_id.clone() }]).await?;
        }
    }
}

impl<'a> Turn<'a> {
    async fn open(claim: &'a Claim, pin: &'a Pin) -> Result<Turn<'a>> {
        let (service, acting) = (&claim.service, &claim.acting);
        let settings = service.settings.load()?;
        let (entries, listed) = tokio::try_join!(
            transcript::load(&service.records, &pin.agent_id),
            call!(acting.tools.list_tools(ListToolsRequest::default())),
        )?;
        let structured = pin.output_schema.as_ref().map(Structured::new).transpose()?;
        let tools = listed.tools.into_iter().map(|tool| {
            Tool::new(tool.name, tool.description, &json::from_struct(tool.input_schema.unwrap_or_default()))
        });
        let endpoint = Models::new(&settings).endpoint(pin.route())?;
        let tools: Vec<Tool> = tools.chain(pin.output_schema.as_ref().map(structured::tool)).collect();
        let mut digest = Sha256::new().chain_update(pin.route().name()).chain_update(&pin.persona);
        tools
            .iter()
            .flat_map(|tool| [&tool.name, &tool.description, tool.schema.get()])
            .for_each(|part| digest.update(part));
        let mut turn = Turn {
            claim,
            tools,
            setting: hex::encode(&digest.finalize()[..8]),
            window: pin.route().context_window.unwrap_or_else(|| compaction::usual_window(endpoint.api)),
            endpoint,
            structured,
            settings: settings.subagents,
            pin,
            stored: entries.len(),
            entries,
        };
        if turn.own().is_empty() {
            let unanswered = transcript::unanswered(&turn.entries).into_iter();
            let closed = unanswered.map(|(index, call)| Entry::ToolResult {
                index,
                tool: call.name,
                text: CUT_OFF.into(),
                is_error: true,
            });
            turn.entries.extend(closed.chain([Entry::Turn { task_id: claim.task.task_id.clone() }]));
        }
        Ok(turn)
    }

    fn own(&self) -> &[Entry] {
        transcript::of_turn(&self.entries, &self.claim.task.task_id)
    }

    /// The entries that caps count.
    fn stint(&self) -> &[Entry] {
        &self.entries[self.entries.iter().rposition(|entry| matches!(entry, Entry::Turn { .. })).unwrap_or(0)..]
    }

    async fn append(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.entries.extend(entries);
        self.store().await
    }

    async fn store(&mut self) -> Result<()> {
        if self.stored < self.entries.len() {
            let records = &self.claim.service.records;
            records.append(&self.pin.agent_id, self.stored as i64, &self.entries[self.stored..]).await?;
            self.stored = self.entries.len();
        }
        Ok(())
    }

    /// Moves the inbox into the transcript and reports the usage. Returns the whole tree's.
    async fn read_inbox(&mut self) -> Result<Usage> {
        let claim = self.claim;
        loop {
            let (usage, inbox_position) =
                (Some(transcript::usage(self.own())), Some(transcript::inbox_position(&self.entries)));
            let request =
                RenewClaimRequest { usage, inbox_position, activity: Some(String::new()), ..Default::default() };
            // Replies and messages are stored at once, so neither commit depends on the other.
            let (stored, renewed) = tokio::join!(self.store(), claim.renew(request));
            let renewed = stored.and(renewed)?;
            if renewed.inbox.is_empty() {
                return Ok(renewed.tree_usage.unwrap_or_default());
            }
            self.append(
                renewed
                    .inbox
                    .into_iter()
                    .map(|item| Entry::User { text: item.text, inbox_position: item.position })
                    .collect(),
            )
            .await?;
            crash_point("subagent-after-inbox");
        }
    }

    async fn remind(&mut self, text: String) -> Result<Option<Outcome>> {
        self.append(vec![Entry::User { text: format!("<system-reminder>{text}</system-reminder>"), inbox_position: 0 }])
            .await
            .map(|()| None)
    }

    /// The turn's outcome, if the model has had its last word.
    async fn conclusion(&mut self) -> Result<Option<Outcome>> {
        let Some((_, reply)) = transcript::open_step(&self.entries) else { return Ok(None) };
        match (reply.finish, &self.structured) {
            (Finish::MaxTokens, _) => Ok(Some(Outcome::failed(
                "max-tokens",
                "the model's reply reached its token cap; raise the alias's max_tokens, or ask it to go on",
            ))),
            (Finish::Refusal, _) => {
                let why = reply.refusal.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
                let advice = "it may decline the same history again, which a new agent would be free of";
                Ok(Some(Outcome::failed(
                    "refusal",
                    format_args!("the model or its provider declined to go on{why}; {advice}"),
                )))
            }
            (Finish::Done, None) if reply.is_empty() => {
                // Models do this after a tool's result, and asking the same again gets the same.
                if self.stint().iter().filter_map(Entry::reply).filter(|reply| reply.is_empty()).count() > 2 {
                    return Ok(Some(Outcome::error("the model's replies were empty, even when it was asked again")));
                }
                self.remind("Your reply was empty. Go on, or give your final answer.".into()).await
            }
            (Finish::Done, None) => Ok(reply.calls().next().is_none().then(|| Outcome::succeeded(reply.text()))),
            (Finish::Done, Some(structured)) => match structured.judge(reply, self.stint()) {
                structured::Verdict::Over(outcome) => Ok(Some(outcome)),
                structured::Verdict::Continue => Ok(None),
                structured::Verdict::Remind(text) => self.remind(text).await,
            },
        }
    }
}
