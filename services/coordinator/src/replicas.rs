//! Keeping in step with other coordinators on one database: their news, their deaths, and what either leaves undone.

use std::{sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use sidework_proto::{
    Reason, Result,
    time::{self, Millis},
};
use sidework_store::Hint;
use tokio::sync::Notify;

use crate::{
    Coordinator,
    ledger::{sessions::SessionKey, task_row},
};

pub struct Replica {
    /// New at each start.
    pub id: String,
    /// That of its state folder.
    pub home: String,
    /// Something may have been missed.
    doubt: Notify,
}

impl Replica {
    pub fn new(home: String) -> Replica {
        Replica { id: sidework_proto::id::draw("replica"), home, doubt: Notify::new() }
    }

    pub fn doubt(&self) {
        self.doubt.notify_one();
    }
}

/// What a commit on one replica means for the others. One that they do not know is passed over.
#[derive(Deserialize, Serialize)]
pub enum News {
    Task(String),
    /// With the reason and the message that its waiters get.
    Removed(String, String, String),
    /// This replica may be the only one that can reach the command's runner.
    Stop(String),
    Inbox(String),
    Offer,
    IdleTimeout(String, Millis),
    Runners,
    Tokens,
    /// A replica has died.
    Death,
}

/// Recovers from the last run, and then follows the other replicas if there can be any.
pub async fn start(coordinator: &Arc<Coordinator>) -> Result<()> {
    let Some(mut hints) = coordinator.store.hints()? else { return recover(coordinator).await };
    coordinator.transact(|ledger| ledger.beat(0)).await?;
    tokio::spawn(keep_beating(coordinator.clone()));
    let (listener, catcher) = (coordinator.clone(), coordinator.clone());
    tokio::spawn(async move {
        while let Some(hint) = hints.recv().await {
            match hint {
                Hint::Told(line) => serde_json::from_str(&line).into_iter().for_each(|news| hear(&listener, news)),
                Hint::Missed => listener.replica.doubt(),
            }
        }
    });
    tokio::spawn(async move {
        loop {
            catcher.replica.doubt.notified().await;
            while let Err(error) = catch_up(&catcher).await {
                tracing::warn!(%error, "cannot catch up with the store; trying again");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    });
    Ok(())
}

fn hear(coordinator: &Arc<Coordinator>, news: News) {
    let hub = &coordinator.hub;
    match news {
        News::Task(task_id) if hub.wants(&task_id) => or_doubt(coordinator, reread(coordinator.clone(), task_id)),
        News::Task(_) => {}
        News::Removed(task_id, reason, message) => {
            hub.task_removed(&task_id, Reason::parse(&reason).unwrap_or(Reason::TaskNotFound).error(message))
        }
        News::Stop(task_id) => or_doubt(coordinator, coordinator.transact(move |ledger| ledger.repeat_order(&task_id))),
        News::Inbox(session) => hub.inboxes.publish(&session, || ()),
        News::Offer => hub.offers.send_replace(()),
        News::IdleTimeout(session, timeout) => hub.activity.track(SessionKey::stored(session), timeout),
        News::Runners => hub.roster.notify_one(),
        News::Tokens => {
            let own = coordinator.clone();
            or_doubt(coordinator, async move { own.recheck_tokens().await })
        }
        News::Death => coordinator.replica.doubt(),
    }
}

fn or_doubt(coordinator: &Arc<Coordinator>, work: impl Future<Output = Result<()>> + Send + 'static) {
    let coordinator = coordinator.clone();
    tokio::spawn(async move {
        if work.await.is_err_and(|error| error.is_transient()) {
            coordinator.replica.doubt();
        }
    });
}

async fn reread(coordinator: Arc<Coordinator>, task_id: String) -> Result<()> {
    let (wanted, stored) = (task_id.clone(), !coordinator.hub.is_expected(&task_id));
    match coordinator.transact(move |ledger| ledger.peek_task(&wanted)).await {
        Ok(Some(row)) => coordinator.hub.task_changed(Arc::new(row)),
        Ok(None) if stored => coordinator.hub.task_removed(&task_id, task_row::not_found(&task_id)),
        Err(error) if error.is_transient() => return Err(error),
        Ok(None) | Err(_) => {}
    }
    Ok(())
}

/// Does whatever any lost news could have asked for.
async fn catch_up(coordinator: &Arc<Coordinator>) -> Result<()> {
    let hub = &coordinator.hub;
    coordinator.recheck_tokens().await?;
    try_join_all(hub.tasks.names().into_iter().map(|task_id| reread(coordinator.clone(), task_id))).await?;
    hub.inboxes.names().iter().for_each(|session| hub.inboxes.publish(session, || ()));
    hub.gaps.send_replace(());
    hub.offers.send_replace(());
    hub.roster.notify_one();
    hub.alarm.set(0);
    crate::runners::reconsider(coordinator).await?;
    recover(coordinator).await
}

/// No call outlives its replica, so a foreground task that a dead one attended has lost its caller.
async fn recover(coordinator: &Arc<Coordinator>) -> Result<()> {
    let active = coordinator.transact(|ledger| ledger.track_idle_sessions().and_then(|()| ledger.all_active())).await?;
    let foreground = active.into_iter().filter(|row| row.life.is_running() && !row.life.is_background());
    let noted = foreground.map(|row| coordinator.transact(move |ledger| ledger.review_attendance(row.id())));
    join_all(noted)
        .await
        .into_iter()
        .find(|noted| noted.as_ref().is_err_and(|error| error.is_transient()))
        .unwrap_or(Ok(()))
}

async fn keep_beating(coordinator: Arc<Coordinator>) {
    let (hub, ping) = (&coordinator.hub, coordinator.settings.cluster.ping);
    loop {
        tokio::time::sleep(ping.0).await;
        let now = time::now();
        // Nobody could beat while the database was away.
        let dead_before = Some(now - 3 * ping.millis()).filter(|before| hub.steady_since(now) <= *before).unwrap_or(0);
        let beat = coordinator.transact(move |ledger| {
            let changed = ledger.beat(dead_before)?;
            if changed {
                ledger.tell_replicas(|| News::Death);
            }
            Ok(changed)
        });
        let Ok(changed) = beat.await else { continue };
        hub.note_beat(time::now());
        if changed {
            coordinator.replica.doubt();
        }
        // Timers that other replicas stored.
        hub.alarm.set(now);
        for (session, until) in hub.activity.unshared(now) {
            let (own, key) = (coordinator.clone(), session.clone());
            let shared = coordinator.transact(move |ledger| ledger.share_activity(&key, until));
            tokio::spawn(async move { shared.await.map(|()| own.hub.activity.shared(session, until)) });
        }
    }
}
