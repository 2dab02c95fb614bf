//! Who a caller is, and which calls that allows.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use sidework_proto::{
    Error, Reason, Result, fail,
    time::{self, Millis},
    v1,
};
use sidework_settings::LOCAL_TENANT;
use tokio_util::sync::CancellationToken;

use crate::Coordinator;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// On the socket, or with the state folder's token: a host of the local tenant, and an operator of all.
    Owner,
    Host,
    Operator,
    ReadOnly,
    /// The subagent service, on its own behalf.
    Service,
    /// The same, for a task that it has claimed.
    Agent,
}

/// What a call asks of its caller.
#[derive(Clone, Copy)]
pub enum Need {
    Look,
    /// Changes something, or reads the workspace.
    Act,
    /// Takes endings from the host's inbox.
    Receive,
    Work,
    Operate,
    Own,
}

impl Role {
    pub fn check(self, need: Need) -> Result<()> {
        use Role::*;
        let (roles, wanted): (&[Role], _) = match need {
            Need::Look => (&[Host, Operator, ReadOnly, Agent], "a tenant's token"),
            Need::Act => (&[Host, Operator, Agent], "a host's or an operator's token"),
            Need::Receive => (&[Host], "a host's token"),
            Need::Work => (&[Host, Operator, Service, Agent], "a host's or an operator's token"),
            Need::Operate => (&[Operator], "an operator's token"),
            Need::Own => (&[], "the socket, or the token in the server's state folder"),
        };
        if self != Owner && !roles.contains(&self) {
            fail!(NotPermitted, "this call needs {wanted}");
        }
        Ok(())
    }

    pub fn is_host(self) -> bool {
        matches!(self, Role::Owner | Role::Host)
    }
}

/// What authentication yields.
pub struct Identity {
    pub tenant: String,
    pub role: Role,
    /// For the audit log.
    pub who: Arc<str>,
    revoked: CancellationToken,
    expires_at: Option<Millis>,
}

impl Identity {
    pub fn built_in(role: Role) -> Arc<Identity> {
        let who = if role == Role::Owner { "owner" } else { "subagent service" }.into();
        Arc::new(Identity { tenant: LOCAL_TENANT.into(), role, who, revoked: Default::default(), expires_at: None })
    }

    fn of(token: v1::Token) -> Arc<Identity> {
        let role = match token.role() {
            v1::Role::Host => Role::Host,
            v1::Role::Operator => Role::Operator,
            v1::Role::ReadOnly | v1::Role::Unspecified => Role::ReadOnly,
        };
        let (who, expires_at) =
            (format!("{} {}", token.token_id, token.name), token.expires_at.as_ref().map(time::instant));
        Arc::new(Identity {
            tenant: token.tenant,
            role,
            who: who.trim_end().into(),
            revoked: Default::default(),
            expires_at,
        })
    }

    /// Returns once its token has been revoked or has expired, with the error for the calls that are open under it.
    pub async fn ended(&self) -> Error {
        match self.expires_at {
            Some(at) => {
                drop(Box::pin(tokio::time::timeout(time::span(at - time::now()), self.revoked.cancelled())).await)
            }
            None => self.revoked.cancelled().await,
        }
        Reason::Unauthenticated.error("the token has been revoked or has expired; ask an operator for a new one")
    }
}

/// Secrets are random and long, so a fast hash hides them as well as a slow one would.
pub fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

/// The tokens that have been used on this replica, by hash.
pub struct Tokens {
    known: Mutex<HashMap<String, Arc<Identity>>>,
    rechecks: AtomicU64,
}

impl Tokens {
    pub fn new(owner_secret: &str) -> Tokens {
        Tokens { known: Mutex::new([(hash(owner_secret), Identity::built_in(Role::Owner))].into()), rechecks: 0.into() }
    }
}

impl Coordinator {
    pub async fn authenticate(self: &Arc<Self>, authorization: Option<&str>) -> Result<Arc<Identity>> {
        let bearer = authorization
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let identity = match bearer {
            Some((_, secret)) => self.identify(hash(secret.trim())).await?,
            None => None,
        };
        identity.filter(|identity| identity.expires_at.is_none_or(|at| at > time::now())).ok_or_else(|| {
            Reason::Unauthenticated.error(
                "send `authorization: Bearer <token>` with the token that `sidework token` prints, or an issued one that is still valid",
            )
        })
    }

    async fn identify(self: &Arc<Self>, hash: String) -> Result<Option<Arc<Identity>>> {
        loop {
            if let Some(identity) = self.tokens.known.lock().get(&hash) {
                return Ok(Some(identity.clone()));
            }
            let (rechecks, wanted) = (self.tokens.rechecks.load(Ordering::SeqCst), hash.clone());
            let Some(token) = self.transact(move |ledger| ledger.token_with(&wanted)).await? else { return Ok(None) };
            let mut known = self.tokens.known.lock();
            // A revocation may have come between the read and now.
            if self.tokens.rechecks.load(Ordering::SeqCst) == rechecks {
                known.entry(hash.clone()).or_insert_with(|| Identity::of(token));
            }
        }
    }

    /// Drops the tokens that have been revoked, and so ends their calls.
    pub async fn recheck_tokens(self: &Arc<Self>) -> Result<()> {
        self.tokens.rechecks.fetch_add(1, Ordering::SeqCst);
        let known = self.tokens.known.lock().clone();
        for (hash, identity) in known.into_iter().filter(|(_, identity)| identity.role != Role::Owner) {
            let wanted = hash.clone();
            if self.transact(move |ledger| ledger.token_with(&wanted)).await?.is_none() {
                self.tokens.known.lock().remove(&hash);
                identity.revoked.cancel();
            }
        }
        Ok(())
    }
}
