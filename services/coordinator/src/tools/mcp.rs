//! The tools of MCP servers, which subagents have beside the built-in ones.

use sidework_proto::{
    Result,
    runner::{CallMcpToolRequest, ListMcpToolsRequest, ListMcpToolsResponse},
    v1::CallToolResponse,
};

use super::{Call, permissions};
use crate::{
    Coordinator,
    calls::site::Site,
    peers::{LONG_WORK, ask_runner},
};

pub const PREFIX: &str = "mcp__";

pub async fn list(coordinator: &Coordinator, site: &Site) -> Result<ListMcpToolsResponse> {
    if site.mcp_servers.is_empty() {
        return Ok(ListMcpToolsResponse::default());
    }
    ask_runner!(
        coordinator,
        &site.runner,
        mcp.list_mcp_tools(ListMcpToolsRequest { workspace: site.folder.clone() }),
        LONG_WORK
    )
}

/// Every tool that an agent at `site` could be granted.
pub async fn all_names(coordinator: &Coordinator, site: &Site) -> Result<Vec<String>> {
    let built_in = permissions::offered(&coordinator.settings, None).map(|entry| entry.name.clone());
    Ok(built_in.chain(list(coordinator, site).await?.tools.into_iter().map(|tool| tool.name)).collect())
}

impl Call<'_> {
    /// The server checks the arguments itself.
    pub(super) async fn use_mcp(&self) -> Result<CallToolResponse> {
        let site = self.caller.site("").await?;
        let request = CallMcpToolRequest {
            workspace: site.folder,
            name: self.name.into(),
            arguments_json: self.arguments.to_string(),
        };
        let used = self
            .caller
            .coordinator
            .runners
            .reach(&site.runner)
            .await?
            .mcp
            .clone()
            .call_mcp_tool(request)
            .await?
            .into_inner();
        Ok(CallToolResponse {
            text: super::records::or_placeholder(&used.text).into(),
            is_error: used.is_error,
            ..Default::default()
        })
    }
}
