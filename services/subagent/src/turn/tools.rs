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
    /// The last results are left for `read_inbox` to store.
    pub(super) async fn run_calls(&mut self) -> Result<()> {
        let Some((step, _)) = transcript::open_step(&self.entries) else { return Ok(()) };
        let edits = |(_, call): &(usize, Call)| matches!(call.name.as_str(), "Write" | "Edit");
        let calls = transcript::unanswered(&self.entries);
        let mut unanswered = calls.len();
        for group in calls.chunk_by(|one, next| !edits(one) && !edits(next)) {
            let (claim, longest) = (self.claim, self.longest_result());
            let run = |(index, call): &(usize, Call)| {
                let checked = self
                    .structured
                    .as_ref()
                    .filter(|_| call.name == structured::TOOL)
                    .map(|structured| structured.check_call(call));
                let (index, call) = (*index, call.clone());
                async move {
                    let (text, is_error) = match checked {
                        Some(result) => result,
                        // After a crash the same id rejoins the command, or fetches the result, instead of repeating the call.
                        None => execute(claim, &call, format!("step-{step}-{index}")).await?,
                    };
                    Ok(Entry::ToolResult { index, tool: call.name, text: history::clip(&text, longest), is_error })
                }
            };
            let mut results =
                stream::iter(group.iter().map(run).collect::<Vec<_>>()).buffer_unordered(AT_ONCE).ready_chunks(AT_ONCE);
            let mut slow = std::pin::pin!(tokio::time::sleep(SLOW).fuse());
            loop {
                let done = tokio::select! {
                    biased;
                    done = results.next() => done,
                    () = &mut slow => {
                        self.report_waiting().await?;
                        continue;
                    }
                };
                let Some(done) = done else { break };
                unanswered -= done.len();
                self.entries.extend(done.into_iter().collect::<Result<Vec<_>>>()?);
                crash_point("subagent-before-result");
                if unanswered > 0 {
                    self.store().await?;
                }
            }
        }
        Ok(())
    }
}

/// The call's result, and whether it is an error.
async fn execute(claim: &Claim, call: &Call, request_id: String) -> Result<(String, bool)> {
    let refusal = match call.parsed().map(serde_json::Value::Object) {
        Err(error) => format!(
            "The arguments are not a JSON object ({error}), so nothing was run. You wrote: {}",
            prefix(&call.arguments, 500)
        ),
        Ok(arguments) if json::depth(&arguments) > json::MAX_DEPTH || call.arguments.len() > 16 << 20 => format!(
            "The arguments are larger than 16 MiB or nest more than {} levels deep, so nothing was run.",
            json::MAX_DEPTH
        ),
        Ok(arguments) => {
            let arguments = arguments.as_object().cloned().map(json::to_struct);
            let request = CallToolRequest { name: call.name.clone(), arguments, request_id, ..Default::default() };
            return claim.acting.call_tool(request).await.map(|response| (response.text, response.is_error));
        }
    };
    Ok((refusal, true))
}
