//! Syncs commits and then answers for them, in order. Under load it has a thread of its own, so that the next
//! commit, and the spawns that follow it, need not wait for the disk.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
    mpsc,
};

pub(crate) type Flush = Arc<dyn Fn() + Send + Sync>;

/// Even one that only read must wait its turn, since it may have seen an earlier commit that is not yet synced.
pub(crate) struct Committed {
    pub wrote: bool,
    pub answer: Box<dyn FnOnce() + Send>,
}

pub(crate) struct Syncer {
    flush: Flush,
    queue: mpsc::Sender<Committed>,
    unanswered: Arc<AtomicUsize>,
}

impl Syncer {
    pub fn start(flush: Flush) -> Syncer {
        let (queue, waiting) = mpsc::channel::<Committed>();
        let syncer = Syncer { flush: flush.clone(), queue, unanswered: Arc::default() };
        let unanswered = syncer.unanswered.clone();
        std::thread::spawn(move || {
            while let Ok(first) = waiting.recv() {
                let commits: Vec<_> = std::iter::once(first).chain(waiting.try_iter()).collect();
                let count = commits.len();
                settle(&flush, commits);
                unanswered.fetch_sub(count, Ordering::Release);
            }
        });
        syncer
    }

    /// `busy`: transactions are arriving faster than they are committed. Otherwise changing threads only costs time.
    pub fn finish(&self, commit: Committed, busy: bool) {
        if (busy && commit.wrote) || self.unanswered.load(Ordering::Acquire) > 0 {
            self.unanswered.fetch_add(1, Ordering::Relaxed);
            let _ = self.queue.send(commit);
        } else {
            settle(&self.flush, vec![commit]);
        }
    }
}

fn settle(flush: &Flush, commits: Vec<Committed>) {
    if commits.iter().any(|commit| commit.wrote) {
        flush();
    }
    commits.into_iter().for_each(|commit| (commit.answer)());
}
