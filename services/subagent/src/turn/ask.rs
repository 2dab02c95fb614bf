//! Getting one reply from the model, through whatever faults retrying can cure.

use std::collections::HashSet;

use sidework_proto::{Result, v1::RenewClaimRequest};
use sidework_serving::crash_point;

use super::{Turn, history};
use crate::{
    claim::Outcome,
    providers::{Failure, Message, Prompt, Remedy},
    transcript::{Block, Entry, Reply},
};

/// How often one step may shorten the history because the provider found it too long.
const SHORTENINGS: usize = 3;

impl Turn<'_> {
    /// Stores the model's next reply, or gives the outcome of a turn that cannot get one.
    pub(super) async fn step(&mut self) -> Result<Result<(), Outcome>> {
        if self.is_crowded() {
            self.compact().await?;
        }
        let (mut shortenings, mut reasoning_dropped) = (0, false);
        loop {
            match self.ask(None).await? {
                Ok(mut reply) => {
                    self.mend_calls(&mut reply);
                    self.append(vec![Entry::Assistant(reply)]).await?;
                    crash_point("subagent-after-reply");
                    return Ok(Ok(()));
                }
                Err(Failure { cause, remedy: Remedy::Shorten }) => {
                    self.window = self.window.min(history::estimate(&self.entries, self.overhead())) * 3 / 4;
                    shortenings += 1;
                    if shortenings > SHORTENINGS || !self.compact().await? {
                        return Ok(Err(Outcome::failed(
                            "overflow",
                            format_args!("the history cannot be shortened to fit the model; {cause}"),
                        )));
                    }
                }
                Err(Failure { remedy: Remedy::DropReasoning, .. }) if !reasoning_dropped => {
                    (self.setting, reasoning_dropped) = (sidework_proto::id::unique(), true);
                }
                Err(failure) => return Ok(Err(Outcome::error(failure))),
            }
        }
    }

    /// Asks with the history, or with `aside`: a system prompt and one message that stand alone.
    pub(super) async fn ask(&mut self, aside: Option<(&str, &str)>) -> Result<Result<Reply, Failure>> {
        let (service, attempts) = (&self.claim.service, self.settings.max_attempts.0);
        let mut attempt = 1;
        loop {
            let route = self.pin.route();
            let prompt = match aside {
                Some((system, text)) => {
                    Prompt { route, system, messages: vec![Message::User(text)], tools: &[], context: String::new() }
                }
                None => Prompt {
                    route,
                    system: &self.pin.persona,
                    messages: history::messages(&self.entries),
                    tools: &self.tools,
                    context: format!("{}@{}", self.setting, history::base(&self.entries).1),
                },
            };
            let show = |text: &str| {
                if aside.is_none() {
                    service.records.extend_draft(&self.pin.agent_id, text)
                }
            };
            let began = std::time::SystemTime::now();
            let replied = service.http.complete(&self.endpoint, prompt, self.settings.stall_timeout.0, show).await;
            self.claim.trace("ask model", began, ("gen_ai.request.model", &route.name()), replied.is_err());
            let (cause, asked) = match replied {
                Err(Failure { cause, remedy: Remedy::Retry(asked) }) => (cause, asked),
                settled => return Ok(settled),
            };
            let longest = self.settings.max_retry_delay.0;
            if let Some(asked) = asked.filter(|asked| *asked > longest) {
                let seconds = asked.as_secs();
                return Ok(Err(Failure::fatal(format!(
                    "{cause} (it asks for a wait of {seconds} s, more than subagents.max_retry_delay)"
                ))));
            }
            if attempt >= attempts {
                return Ok(Err(Failure::fatal(format!("{cause} (after {attempts} attempts)"))));
            }
            // The jitter keeps agents that failed together from returning together.
            let backoff = self
                .settings
                .retry_delay
                .0
                .saturating_mul(1 << (attempt - 1).min(20))
                .min(longest)
                .mul_f64(1.0 - fastrand::f64() / 4.0);
            let delay = asked.unwrap_or(backoff);
            attempt += 1;
            let activity =
                format!("Retrying in {:.1} s (attempt {attempt} of {attempts}): {cause}", delay.as_secs_f64());
            self.append(vec![Entry::Note { text: activity.clone() }]).await?;
            self.claim.renew(RenewClaimRequest { activity: Some(activity), ..Default::default() }).await?;
            tokio::time::sleep(delay).await;
            self.claim.renew(RenewClaimRequest { activity: Some(String::new()), ..Default::default() }).await?;
        }
    }

    /// Providers refuse a history in which a call's id is missing or repeated, or a name is oddly spelled.
    fn mend_calls(&self, reply: &mut Reply) {
        let plain = |text: &str| {
            (1..=64).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        let mut used: HashSet<String> =
            self.entries.iter().filter_map(Entry::reply).flat_map(Reply::calls).map(|call| call.id.clone()).collect();
        for (index, block) in reply.blocks.iter_mut().enumerate() {
            let Block::Call(call) = block else { continue };
            if call.id.is_empty() || !used.insert(call.id.clone()) {
                call.id = format!("call_{}_{index}", self.entries.len());
            }
            if !plain(&call.name) {
                call.name =
                    call.name.chars().filter(char::is_ascii_alphanumeric).take(50).chain("_invalid".chars()).collect();
            }
        }
    }
}
