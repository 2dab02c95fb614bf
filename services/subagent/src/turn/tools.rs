//! Running the calls of the model's last reply, each exactly once.

use futures::{FutureExt, StreamExt, stream};
use sidework_output::prefix;
use sidework_proto::{
    Result, json,
    v1::{CallToolRequest, RenewClaimRequest},
};
use sidework_serving::crash_point;

use super::{Turn, history, structured};
use crate::{
    claim::Claim,
    transcript::{self, Call, Entry},
};

const AT_ONCE: usize = 32;
/// Usage is reported at each step, and besides when its calls take longer than this.
const SLOW: std::time::Duration = std::time::Duration::from_millis(200);

impl Turn<'_> {
    async fn report_waiting(&self) -> Result<()> {
        let tools: std::collections::BTreeSet<_> =
            transcript::unanswered(&self.entries).into_iter().map(|(_, call)| call.name).collect();
        let activity = Some(format!("Waiting for {}", Vec::from_iter(tools).join(", ")));
        self.claim
            .renew(RenewClaimRequest { usage: Some(transcript::usage(self.own())), activity, ..Default::default() })
            .await
            .map(drop)
    }

    /// Calls run together, except that an edit runs alone and in its place, since what follows may depend on it.
    pub(super) async fn run_calls(&mut self) -> Result<()> {
        let Some((step, _)) = transcript::open_step(&self.entries) else { return Ok(()) };
        let edits = |(_, call): &(usize, Call)| matches!(call.name.as_str(), "Write" | "Edit");
        let calls = transcript::unanswered(&self.entries);
        for group in calls.chunk_by(|one, next| !edits(one) && !edits(next)) {
            let run = |(index, call): &(usize, Call)| {
                let local = self
                    .structured
                    .as_ref()
                    .filter(|_| call.name == structured::TOOL)
                    .map(|structured| structured.check_call(call));
                // After a crash the same id rejoins the command, or fetches the result, instead of repeating the call.
                execute(self.claim, *index, call.clone(), format!("step-{step}-{index}"), local)
            };
            let mut results =
                stream::iter(group.iter().map(run).collect::<Vec<_>>()).buffer_unordered(AT_ONCE).ready_chunks(AT_ONCE);
            let mut slow = std::pin::pin!(tokio::time::sleep(SLOW).fuse());
            loop {
                let done = tokio::select! {
                    done = results.next() => done,
                    () = &mut slow => {
                        self.report_waiting().await?;
                        continue;
                    }
                };
                let Some(done) = done else { break };
                let longest = self.longest_result();
                let entry = |(index, tool, text, is_error): (usize, String, String, bool)| Entry::ToolResult {
                    index,
                    tool,
                    text: history::clip(&text, longest),
                    is_error,
                };
                let entries = done.into_iter().map(|result| result.map(entry)).collect::<Result<_>>()?;
                crash_point("subagent-before-result");
                self.append(entries).await?;
            }
        }
        Ok(())
    }
}

/// `local` is the result of a tool that this service answers itself.
async fn execute(
    claim: &Claim,
    index: usize,
    call: Call,
    request_id: String,
    local: Option<(String, bool)>,
) -> Result<(usize, String, String, bool)> {
    let (text, is_error) = match (local, call.parsed().map(serde_json::Value::Object)) {
        (Some(result), _) => result,
        (None, Err(error)) => (
            format!(
                "The arguments are not a JSON object ({error}), so nothing was run. You wrote: {}",
                prefix(&call.arguments, 500)
            ),
            true,
        ),
        (None, Ok(arguments)) if json::depth(&arguments) > json::MAX_DEPTH || call.arguments.len() > 16 << 20 => (
            format!(
                "The arguments are larger than 16 MiB or nest more than {} levels deep, so nothing was run.",
                json::MAX_DEPTH
            ),
            true,
        ),
        (None, Ok(arguments)) => {
            let arguments = arguments.as_object().cloned().map(json::to_struct);
            let response = claim
                .acting
                .call_tool(CallToolRequest { name: call.name.clone(), arguments, request_id, ..Default::default() })
                .await?;
            (response.text, response.is_error)
        }
    };
    Ok((index, call.name, text, is_error))
}
