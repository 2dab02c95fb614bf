//! Issued tokens, stored by the hash of their secrets.

use prost::Message;
use sidework_proto::{Result, v1::Token};
use sidework_store::{Param, args};

use super::{Ledger, decode};
use crate::replicas::News;

impl Ledger<'_, '_> {
    fn tokens_where(&mut self, condition: &str, params: &[Param]) -> Result<Vec<Token>> {
        let rows = self.tx.query(&format!("SELECT body FROM tokens WHERE {condition}"), params)?;
        rows.iter().map(|row| decode(row.bytes(0)?)).collect()
    }

    pub fn token_with(&mut self, hash: &str) -> Result<Option<Token>> {
        Ok(self.tokens_where("hash = $1", args![hash])?.pop())
    }

    pub fn find_token(&mut self, id: &str) -> Result<Option<Token>> {
        Ok(self.tokens_where("id = $1", args![id])?.pop())
    }

    /// Of every tenant, if `tenant` is empty.
    pub fn list_tokens(&mut self, tenant: &str, after: &str, limit: i64) -> Result<Vec<Token>> {
        self.tokens_where("($1 = '' OR tenant = $1) AND id > $2 ORDER BY id LIMIT $3", args![tenant, after, limit])
    }

    pub fn add_token(&mut self, token: &Token, hash: &str) -> Result<()> {
        let sql = "INSERT INTO tokens (id, hash, tenant, body) VALUES ($1, $2, $3, $4)";
        self.tx.execute(sql, args![&token.token_id, hash, &token.tenant, &token.encode_to_vec()])?;
        self.audit_in(&token.tenant, "issue_token", &token.token_id, &format!("{} {}", token.role().word(), token.name))
    }

    pub fn remove_token(&mut self, token: &Token) -> Result<()> {
        self.tx.execute("DELETE FROM tokens WHERE id = $1", args![&token.token_id])?;
        self.tell_replicas(|| News::Tokens);
        self.audit_in(&token.tenant, "revoke_token", &token.token_id, &token.name)
    }
}
