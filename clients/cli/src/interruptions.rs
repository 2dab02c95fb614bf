//! Ctrl-C and SIGTERM, for a command that must stop its task before it leaves.

use std::sync::{Arc, OnceLock};

use nix::sys::signal::{SigHandler, Signal, raise};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

pub struct Interruptions {
    count: watch::Receiver<usize>,
    first: Arc<OnceLock<Signal>>,
}

impl Interruptions {
    pub fn listen() -> std::io::Result<Interruptions> {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let ((counter, count), first) = (watch::channel(0), Arc::new(OnceLock::new()));
        let noted = first.clone();
        tokio::spawn(async move {
            loop {
                let signal =
                    tokio::select! { _ = interrupt.recv() => Signal::SIGINT, _ = terminate.recv() => Signal::SIGTERM };
                noted.get_or_init(|| signal);
                counter.send_modify(|count| *count += 1);
            }
        });
        Ok(Interruptions { count, first })
    }

    pub async fn reach(&self, count: usize) {
        let _ = self.count.clone().wait_for(|seen| *seen >= count).await;
    }

    /// Dies by the signal, if there was one. Only that makes a shell give up the loop or script that it was in.
    pub fn pass_on(self) {
        if let Some(&signal) = self.first.get() {
            // SAFETY: the default action installs no handler.
            let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) }.and_then(|_| raise(signal));
        }
    }
}
