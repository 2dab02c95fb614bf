//! Deletes expired audit entries. Their order is their wake time, which spares each entry an index.

use std::sync::Arc;

use sidework_proto::time::{self, Millis};

use super::RETRY;
use crate::Coordinator;

/// Entries expire as fast as they were written, and a commit for each would be waste.
const LONGEST_DELAY: Millis = 60_000;

pub async fn expire(coordinator: Arc<Coordinator>) {
    let gathering = coordinator.settings.audit.retention.millis().clamp(100, LONGEST_DELAY);
    loop {
        let due_in = coordinator.transact(|ledger| Ok(ledger.expire_audit()? - ledger.now)).await.unwrap_or(RETRY);
        if due_in >= 0 {
            tokio::time::sleep(time::span(due_in + gathering)).await;
        }
    }
}
