//! Wake-ups by name. A topic exists only while somebody listens, so publishing to nobody costs one look-up.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::watch;

/// Each with its number of subscriptions.
type Senders<T> = Mutex<HashMap<String, (watch::Sender<T>, usize)>>;

#[derive(Default)]
pub struct Topics<T>(Arc<Senders<T>>);

/// Sees the latest value published since it subscribed, not each one.
pub struct Subscription<T> {
    pub receiver: watch::Receiver<T>,
    name: String,
    senders: Arc<Senders<T>>,
}

fn lock<T>(senders: &Senders<T>) -> MutexGuard<'_, HashMap<String, (watch::Sender<T>, usize)>> {
    senders.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl<T: Default> Topics<T> {
    pub fn subscribe(&self, name: &str) -> Subscription<T> {
        let mut senders = lock(&self.0);
        let (sender, count) = senders.entry(name.into()).or_default();
        *count += 1;
        Subscription { receiver: sender.subscribe(), name: name.into(), senders: self.0.clone() }
    }

    pub fn is_wanted(&self, name: &str) -> bool {
        lock(&self.0).contains_key(name)
    }

    /// Those that somebody listens to.
    pub fn names(&self) -> Vec<String> {
        lock(&self.0).keys().cloned().collect()
    }

    pub fn publish(&self, name: &str, value: impl FnOnce() -> T) {
        self.modify(name, |current| *current = value());
    }

    pub fn modify(&self, name: &str, change: impl FnOnce(&mut T)) {
        if let Some((sender, _)) = lock(&self.0).get(name) {
            sender.send_modify(change);
        }
    }
}

impl<T> Subscription<T> {
    pub async fn changed(&mut self) {
        // The sender stays for as long as any subscription does.
        let _ = self.receiver.changed().await;
    }
}

impl<T> Drop for Subscription<T> {
    fn drop(&mut self) {
        let mut senders = lock(&self.senders);
        if senders.get_mut(&self.name).is_some_and(|(_, count)| std::mem::replace(count, *count - 1) == 1) {
            senders.remove(&self.name);
        }
    }
}
