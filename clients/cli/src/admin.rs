//! `token`, `runners` and `audit`: the operator's commands.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use sidework_client::{Error, call, time, v1::*};

use crate::{Context, duration, print};

#[derive(Subcommand)]
pub enum Tokens {
    /// Make a token and print its secret, which is not shown again
    Issue {
        #[arg(long)]
        role: TokenRole,
        /// [default: your own]
        #[arg(long)]
        tenant: Option<String>,
        /// Who or what holds it, for the audit log
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts [default: until it is revoked]
        #[arg(long, value_parser = duration, value_name = "TIME")]
        lifetime: Option<Duration>,
    },
    /// List the issued tokens
    List {
        #[arg(long)]
        tenant: Option<String>,
    },
    /// End a token and the calls that are open under it
    Revoke { token_id: String },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum TokenRole {
    Host = Role::Host as isize,
    ReadOnly = Role::ReadOnly as isize,
    Operator = Role::Operator as isize,
}

#[derive(Subcommand)]
pub enum Runners {
    /// Give a runner no new sessions
    Drain { runner_id: String },
    /// Undo a drain
    Resume { runner_id: String },
    /// Forget a runner that has gone, and mark its tasks as lost
    Remove { runner_id: String },
}

#[derive(Args)]
pub struct Audit {
    /// [default: your own]
    #[arg(long)]
    tenant: Option<String>,
    /// How many of the newest entries to show
    #[arg(long, default_value_t = 100)]
    limit: usize,
}

fn moment(at: Option<prost_types::Timestamp>) -> String {
    at.map(|at| prost_types::Timestamp { nanos: 0, ..at }.to_string()).unwrap_or_default()
}

impl Tokens {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let client = &context.client;
        match self {
            Tokens::Issue { role, tenant, name, lifetime } => {
                let (tenant, name, lifetime) =
                    (tenant.unwrap_or_default(), name.unwrap_or_default(), lifetime.map(time::to_wire));
                let request = IssueTokenRequest { role: role as i32, tenant, name, lifetime, ..Default::default() };
                // Not repeated, since that could leave a token that nobody knows of.
                let issued = client.admin().issue_token(request).await.map_err(Error::from)?.into_inner();
                context.show(&issued, |issued| issued.secret.clone())
            }
            Tokens::List { tenant } => {
                let mut request = ListTokensRequest { tenant: tenant.unwrap_or_default(), ..Default::default() };
                let mut all = ListTokensResponse::default();
                loop {
                    let page = call!(client.admin.list_tokens(request.clone())).await?;
                    all.tokens.extend(page.tokens);
                    request.page_token = page.next_page_token;
                    if request.page_token.is_empty() {
                        break;
                    }
                }
                let row = |token: &Token| {
                    vec![
                        token.token_id.clone(),
                        token.tenant.clone(),
                        token.role().word().into(),
                        moment(token.expires_at),
                        token.name.clone(),
                    ]
                };
                let header = ["ID", "TENANT", "ROLE", "EXPIRES", "NAME"];
                context
                    .show(&all, |all| print::table(&header, all.tokens.iter().map(row), "No tokens have been issued."))
            }
            Tokens::Revoke { token_id } => {
                let revoked =
                    call!(client.admin.revoke_token(RevokeTokenRequest { token_id, ..Default::default() })).await?;
                context.show(&revoked, |_| "Revoked.".into())
            }
        }
    }
}

fn runner_table<'a>(runners: impl IntoIterator<Item = &'a Runner>) -> String {
    let row = |runner: &Runner| {
        vec![
            runner.runner_id.clone(),
            runner.tenant.clone(),
            format!("{}{}", runner.state().word(), if runner.draining { ", draining" } else { "" }),
            format!("{}/{}", runner.commands, runner.capacity),
            runner.sessions.to_string(),
            runner.address.clone(),
            runner.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
        ]
    };
    let header = ["ID", "TENANT", "STATE", "COMMANDS", "SESSIONS", "ADDRESS", "LABELS"];
    print::table(&header, runners.into_iter().map(row), "No runner has joined.")
}

pub(crate) async fn runners(context: &Context, action: Option<Runners>) -> Result<u8> {
    let (client, resume) = (&context.client, matches!(action, Some(Runners::Resume { .. })));
    match action {
        None => context.show(&call!(client.admin.list_runners(ListRunnersRequest::default())).await?, |all| {
            runner_table(&all.runners)
        }),
        Some(Runners::Drain { runner_id } | Runners::Resume { runner_id }) => {
            let drained =
                call!(client.admin.drain_runner(DrainRunnerRequest { runner_id, resume, ..Default::default() }))
                    .await?;
            context.show(&drained, |drained| runner_table(&drained.runner))
        }
        Some(Runners::Remove { runner_id }) => {
            let removed =
                call!(client.admin.remove_runner(RemoveRunnerRequest { runner_id, ..Default::default() })).await?;
            context.show(&removed, |_| "Removed.".into())
        }
    }
}

impl Audit {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let (client, mut all) = (&context.client, ListAuditResponse::default());
        while all.entries.len() < self.limit && (all.entries.is_empty() || !all.next_page_token.is_empty()) {
            let (tenant, limit) =
                (self.tenant.clone().unwrap_or_default(), (self.limit - all.entries.len()).min(100) as i32);
            let request = ListAuditRequest { tenant, limit, page_token: all.next_page_token, ..Default::default() };
            let page = call!(client.admin.list_audit(request)).await?;
            all.next_page_token = page.next_page_token;
            if page.entries.is_empty() {
                break;
            }
            all.entries.extend(page.entries);
        }
        let row = |entry: &AuditEntry| {
            let AuditEntry { at, who, action, subject, session_id, detail } = entry.clone();
            vec![moment(at), who, action, subject, session_id, detail]
        };
        let header = ["TIME", "WHO", "ACTION", "SUBJECT", "SESSION", "DETAIL"];
        context.show(&all, |all| print::table(&header, all.entries.iter().map(row), "The audit log is empty."))
    }
}
