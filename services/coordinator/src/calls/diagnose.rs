//! `Diagnose`: the checks that only the services can make.

use sidework_proto::{
    Result,
    subagent::CheckModelsRequest,
    v1::{Check, DiagnoseRequest, DiagnoseResponse},
};

use crate::{caller::Caller, peers::ask_subagents, tools::mcp};

pub async fn diagnose(caller: &Caller, _: DiagnoseRequest) -> Result<DiagnoseResponse> {
    let mut checks = ask_subagents!(caller.coordinator, check_models(CheckModelsRequest {}))?.checks;
    let site = caller.glance("").await?;
    let listing = mcp::list(&caller.coordinator, &site).await?;
    checks.extend(site.mcp_servers.iter().map(|name| {
        let fault = listing.faults.get(name).map(|fault| format!("{fault}; check mcp_servers.{name}.command"));
        Check::new(format!("MCP server {name}"), fault.map_or(Ok("it answers".into()), Err))
    }));
    Ok(DiagnoseResponse { checks })
}
