//! What the timer loop sleeps on.

use std::sync::atomic::{AtomicI64, Ordering};

use sidework_proto::time::{self, Millis};
use tokio::sync::Notify;

/// The earliest wake time that the timer loop knows of.
#[derive(Default)]
pub struct Alarm {
    at: AtomicI64,
    moved: Notify,
}

impl Alarm {
    pub fn set(&self, at: Millis) {
        if at < self.at.fetch_min(at, Ordering::Relaxed) {
            self.moved.notify_one();
        }
    }

    /// Waits for the time that was set, and clears it.
    pub async fn ring(&self) {
        loop {
            match self.at.load(Ordering::Relaxed).saturating_sub(time::now()) {
                ..=0 => return self.at.store(Millis::MAX, Ordering::Relaxed),
                // Sleeping stands still while the machine is suspended, and the clock may be set.
                left => drop(tokio::time::timeout(time::span(left.min(600_000)), self.moved.notified()).await),
            }
        }
    }
}
