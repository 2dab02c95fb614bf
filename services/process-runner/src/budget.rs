//! Keeps all logs together within `output.max_total`: the oldest ended logs go first, then running ones shrink.

use std::{collections::BinaryHeap, path::Path, sync::Arc};

use parking_lot::Mutex;
use sidework_proto::keeper::order::Order;
use sidework_taskdir::{Files, Reader, read_record};
use tokio::sync::Notify;

use crate::commands::{Commands, Wish};

/// How many of the oldest logs one walk of the folder remembers, so that memory does not grow with history.
const CANDIDATES: usize = 8192;

pub struct Budget {
    /// Below the total by enough for logs to grow while old ones are being removed.
    target: u64,
    used: Mutex<Used>,
    exceeded: Notify,
}

#[derive(Clone, Copy, Default)]
struct Used {
    running: u64,
    ended: u64,
}

impl Budget {
    pub fn new(settings: &sidework_settings::Output) -> Budget {
        let target = settings.max_total.0 - settings.task_cap().min(settings.max_total.0 / 4);
        Budget { target, used: Mutex::default(), exceeded: Notify::new() }
    }

    pub fn resized(&self, from: u64, to: u64) {
        self.change(|used| used.running = used.running - from + to);
    }

    pub fn finished(&self, reported: u64, stored: u64) {
        self.change(|used| *used = Used { running: used.running - reported, ended: used.ended + stored });
    }

    pub fn removed(&self, stored: u64) {
        self.change(|used| used.ended = used.ended.saturating_sub(stored));
    }

    fn change(&self, change: impl FnOnce(&mut Used)) {
        change(&mut self.used.lock());
        if self.is_exceeded() {
            self.exceeded.notify_one();
        }
    }

    fn is_exceeded(&self) -> bool {
        let used = *self.used.lock();
        used.running + used.ended > self.target
    }
}

pub async fn enforce(commands: Arc<Commands>) {
    let mut oldest = None;
    loop {
        let walker = commands.clone();
        oldest = tokio::task::spawn_blocking(move || expire_oldest(&walker, oldest)).await.ok();
        if commands.budget.is_exceeded() {
            shrink_running(&commands);
        }
        commands.budget.exceeded.notified().await;
    }
}

/// Takes and returns the logs that are next to go, oldest last. With none given it counts what is on disk.
fn expire_oldest(commands: &Commands, known: Option<Vec<Files>>) -> Vec<Files> {
    let budget = &commands.budget;
    let recount = || {
        let before = budget.used.lock().ended;
        let (on_disk, oldest) = survey(&commands.folder);
        // Logs that ended during the walk may be counted twice, which errs on the safe side.
        let mut used = budget.used.lock();
        used.ended = on_disk + used.ended.saturating_sub(before);
        oldest
    };
    let mut oldest = known.unwrap_or_else(recount);
    let mut progressed = true;
    while budget.is_exceeded() && budget.used.lock().ended > 0 {
        match oldest.pop().map(|files| Reader::open(files).and_then(Reader::expire)) {
            Some(Ok(freed)) => {
                budget.removed(freed);
                progressed = true;
            }
            Some(Err(_)) => {}
            None if std::mem::take(&mut progressed) => oldest = recount(),
            None => break,
        }
    }
    oldest
}

fn survey(folder: &Path) -> (u64, Vec<Files>) {
    let (mut total, mut oldest) = (0, BinaryHeap::new());
    for files in Files::with_logs(folder) {
        let Some(log) = files.log().metadata().ok().filter(|log| log.len() > 0) else { continue };
        if let Some(record) = read_record(&files).ok().filter(|record| record.finished) {
            total += record.stored_bytes;
            oldest.push((log.modified().ok(), files));
            if oldest.len() > CANDIDATES {
                oldest.pop();
            }
        }
    }
    (total, oldest.into_sorted_vec().into_iter().rev().map(|(_, files)| files).collect())
}

/// Small logs keep all that they have, and the large ones share the rest equally.
fn shrink_running(commands: &Commands) {
    let mut logs: Vec<_> =
        commands.live.lock().values().map(|command| (command.state.borrow().stored, command.clone())).collect();
    logs.sort_by_key(|(stored, _)| *stored);
    // Aiming lower leaves room to grow, so that a log is not cut again at every report.
    let mut room = commands.budget.target / 4 * 3;
    for (index, (stored, command)) in logs.iter().enumerate() {
        let share = room / (logs.len() - index) as u64;
        if *stored > share {
            command.send(Wish::Order(Order::Shrink(share)));
        }
        room -= share.min(*stored);
    }
}
