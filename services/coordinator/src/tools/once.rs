//! The guard for any tool that must not act twice.

use sidework_proto::{Result, v1::CallToolResponse};
use sidework_serving::crash_point;

use super::{Call, failure};

pub const UNKNOWN: &str =
    "This call was cut off by a restart, so it may or may not have taken effect. Check before you repeat it.";

impl Call<'_> {
    /// Notes the call before it acts, so that a repeat gets its result or learns that the outcome is unknown.
    pub(super) async fn once(&self, act: impl Future<Output = Result<CallToolResponse>>) -> Result<CallToolResponse> {
        // Waiting for a runner afterwards would turn a call that never began into one whose outcome is unknown.
        if self.name != "interrupt_agent" {
            self.caller.await_runner().await?;
        }
        let key = self.key.clone();
        let earlier = self.caller.transact(move |ledger, caller| {
            ledger.acting_task(caller)?;
            ledger.begin_once(&caller.session, key.as_ref(), &failure(UNKNOWN.into()))
        });
        if let Some(earlier) = earlier.await? {
            return Ok(earlier);
        }
        let response = act
            .await
            .unwrap_or_else(|error| failure(if error.is_transient() { UNKNOWN.into() } else { error.to_string() }));
        crash_point("coordinator-after-tool");
        let (key, stored) = (self.key.clone(), response.clone());
        self.caller
            .transact(move |ledger, caller| ledger.remember_reply(&caller.session, key.as_ref(), &stored))
            .await?;
        Ok(response)
    }
}
