//! `AdminService`, and a runner's `Join`.

use std::{net::SocketAddr, sync::Arc};

use sidework_proto::{
    Reason, Result, fail, id,
    runner::{JoinRequest, JoinResponse, membership_service_server::MembershipService},
    time,
    v1::*,
};
use sidework_serving::{Peer, Reply, reply};
use tonic::Request;

use crate::{
    Coordinator, access,
    caller::Caller,
    checks,
    ledger::{Ledger, runners::RunnerRow},
    timers,
};

impl Caller {
    fn reaches(&self, tenant: &str) -> bool {
        self.role == access::Role::Owner || tenant == self.session.tenant()
    }

    /// The tenant that a request names, or else the caller's.
    fn tenant(&self, named: &str) -> Result<String> {
        let tenant = if named.is_empty() { self.session.tenant() } else { named };
        if !id::is_prefix(tenant) {
            fail!(InvalidArgument, "tenant must be up to 32 of a-z, 0-9 and inner hyphens");
        } else if !self.reaches(tenant) {
            fail!(NotPermitted, "an operator's token reaches only its own tenant, {}", self.session.tenant());
        }
        Ok(tenant.into())
    }

    /// As `tenant`, but for the owner an empty one stays empty, which lists all.
    fn tenants(&self, named: &str) -> Result<String> {
        if self.role == access::Role::Owner && named.is_empty() { Ok(String::new()) } else { self.tenant(named) }
    }

    fn runner_in(&self, ledger: &mut Ledger, runner_id: &str) -> Result<RunnerRow> {
        id::check("runner_id", runner_id)?;
        let row = ledger.find_runner(runner_id)?.filter(|row| self.reaches(&row.hello.tenant));
        row.ok_or_else(|| {
            Reason::RunnerNotFound
                .error(format_args!("there is no runner {runner_id}; list the runners to find its id"))
        })
    }
}

pub async fn issue_token(caller: &Caller, request: IssueTokenRequest) -> Result<IssueTokenResponse> {
    checks::label("name", &request.name)?;
    if request.role() == Role::Unspecified {
        fail!(InvalidArgument, "role must be ROLE_HOST, ROLE_READ_ONLY or ROLE_OPERATOR");
    }
    let token = Token {
        token_id: id::draw("token"),
        tenant: caller.tenant(&request.tenant)?,
        role: request.role,
        name: request.name,
        created_at: Some(time::timestamp(time::now())),
        expires_at: checks::timer("lifetime", request.lifetime, 0)?
            .map(|lifetime| time::timestamp(time::now() + lifetime)),
    };
    let secret = format!("sw_{}{}", id::unique(), id::unique());
    let issued = caller.transact(move |ledger, _| {
        ledger.add_token(&token, &access::hash(&secret))?;
        Ok(IssueTokenResponse { token: Some(token), secret })
    });
    issued.await
}

pub async fn list_tokens(caller: &Caller, request: ListTokensRequest) -> Result<ListTokensResponse> {
    checks::label("page_token", &request.page_token)?;
    let (tenant, limit) = (caller.tenants(&request.tenant)?, checks::page_size(request.limit, 100)?);
    let mut tokens =
        caller.transact(move |ledger, _| ledger.list_tokens(&tenant, &request.page_token, limit + 1)).await?;
    let next_page_token = super::end_page(&mut tokens, limit, |last| last.token_id.clone());
    Ok(ListTokensResponse { tokens, next_page_token })
}

pub async fn revoke_token(caller: &Caller, request: RevokeTokenRequest) -> Result<RevokeTokenResponse> {
    id::check("token_id", &request.token_id)?;
    let removed = caller.transact(move |ledger, caller| {
        let Some(token) = ledger.find_token(&request.token_id)?.filter(|token| caller.reaches(&token.tenant)) else {
            fail!(TokenNotFound, "there is no token {}; list the tokens to find its id", request.token_id)
        };
        ledger.remove_token(&token).map(|()| token)
    });
    let coordinator = caller.coordinator.clone();
    let revoke = async move {
        let token = removed.await;
        coordinator.recheck_tokens().await?;
        Ok(RevokeTokenResponse { token: Some(token?) })
    };
    super::see_through(revoke).await
}

pub async fn list_runners(caller: &Caller, request: ListRunnersRequest) -> Result<ListRunnersResponse> {
    let tenant = caller.tenants(&request.tenant)?;
    let listed =
        caller.transact(move |ledger, _| ledger.list_runners(&tenant).and_then(|rows| ledger.describe_runners(&rows)));
    Ok(ListRunnersResponse { runners: listed.await? })
}

pub async fn drain_runner(caller: &Caller, request: DrainRunnerRequest) -> Result<DrainRunnerResponse> {
    let drained = caller.transact(move |ledger, caller| {
        let row = RunnerRow { draining: !request.resume, ..caller.runner_in(ledger, &request.runner_id)? };
        ledger.save_runner(&row)?;
        ledger.audit_in(
            &row.hello.tenant,
            if request.resume { "resume_runner" } else { "drain_runner" },
            row.id(),
            "",
        )?;
        Ok(DrainRunnerResponse { runner: ledger.describe_runners(&[row])?.pop() })
    });
    drained.await
}

pub async fn remove_runner(caller: &Caller, request: RemoveRunnerRequest) -> Result<RemoveRunnerResponse> {
    let runner_id = request.runner_id.clone();
    let marked = caller.transact(move |ledger, caller| {
        let row = caller.runner_in(ledger, &runner_id)?;
        if caller.coordinator.runners.link(row.id()).is_some() {
            fail!(WrongState, "{runner_id} is connected; drain it and end its process first");
        }
        ledger.audit_in(&row.hello.tenant, "remove_runner", row.id(), "")?;
        ledger.save_runner(&RunnerRow { lost: true, away_since: row.away_since.or(Some(ledger.now)), ..row })
    });
    marked.await?;
    timers::tick_runner(&caller.coordinator, request.runner_id.clone()).await?;
    let forget = move |ledger: &mut Ledger| match ledger.find_runner(&request.runner_id)? {
        Some(row) if !row.lost => fail!(WrongState, "{} has just come back", row.id()),
        _ => ledger.forget_runner(&request.runner_id),
    };
    caller.coordinator.transact(forget).await.map(|()| RemoveRunnerResponse {})
}

pub async fn list_audit(caller: &Caller, request: ListAuditRequest) -> Result<ListAuditResponse> {
    let (tenant, before) = (caller.tenant(&request.tenant)?, checks::page_start(&request.page_token)?);
    let limit = checks::page_size(request.limit, 100)?;
    let mut rows = caller.transact(move |ledger, _| ledger.list_audit(&tenant, before, limit + 1)).await?;
    let next_page_token = super::end_page(&mut rows, limit, |(seq, _)| seq.to_string());
    Ok(ListAuditResponse { entries: rows.into_iter().map(|(_, entry)| entry).collect(), next_page_token })
}

#[tonic::async_trait]
impl MembershipService for Coordinator {
    async fn join(self: Arc<Self>, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let (remote, (_, call, JoinRequest { hello, address })) = (request.remote_addr(), request.into_parts());
        let hello = hello.unwrap_or_default();
        id::check("runner_id", &hello.runner_id)?;
        if !id::is_prefix(&hello.tenant) || !Peer::Runner(&hello.tenant).made(&call) {
            fail!(NotPermitted, "this runner's certificate is not for the tenant {:?}", hello.tenant);
        }
        let address = match (remote, address.strip_prefix(':').and_then(|port| port.parse().ok())) {
            (None, _) => String::new(),
            (Some(remote), Some(port)) => SocketAddr::new(remote.ip().to_canonical(), port).to_string(),
            (Some(_), None) => checks::required("address", &address, checks::LINE).map(|()| address)?,
        };
        reply(self.transact(move |ledger| ledger.join(hello, address)).await.map(|()| JoinResponse {}))
    }
}
