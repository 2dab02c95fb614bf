//! The file tools, which run on the runner.

use sidework_proto::{Result, runner::UseFilesRequest, v1::CallToolResponse};

use super::{Call, failure, once::UNKNOWN};
use crate::{
    checks,
    peers::{LONG_WORK, ask_runner},
};

impl Call<'_> {
    pub(super) async fn use_files(&self) -> Result<CallToolResponse> {
        let arguments_json = self.arguments.to_string();
        checks::size("arguments", arguments_json.len(), checks::PROMPT)?;
        let site = self.caller.site("").await?;
        let request = UseFilesRequest { workspace: site.folder, tool: self.name.into(), arguments_json };
        let coordinator = &self.caller.coordinator;
        let used = if matches!(self.name, "Write" | "Edit") {
            let mut workspace = coordinator.runners.reach(&site.runner).await?.workspace.clone();
            let sent = tokio::time::timeout(LONG_WORK, workspace.use_files(request)).await;
            let Ok(used) = sent else { return Ok(failure(UNKNOWN.into())) };
            used?.into_inner()
        } else {
            ask_runner!(coordinator, &site.runner, workspace.use_files(request), LONG_WORK)?
        };
        Ok(CallToolResponse { text: used.text, is_error: used.is_error, ..Default::default() })
    }
}
