//! Each story is told again and again, with its service dying just before, and just after, each commit in turn.
//! On PostgreSQL each commit goes through in turn with its answer lost, as when the database crashes.

mod agents;
mod runners;
mod tasks;
mod upkeep;

use std::{fs, path::PathBuf};

use crate::prelude::*;

/// Arms each commit of a service in turn, until a story ends before its fault has struck.
struct Faults {
    service: &'static str,
    sides: &'static [&'static str],
    struck: u32,
    armed: Option<PathBuf>,
}

impl Faults {
    fn of(service: &'static str) -> Faults {
        let sides: &[&str] =
            if std::env::var("SIDEWORK_TEST_POSTGRES").is_ok() { &["unanswered"] } else { &["before", "after"] };
        Faults { service, sides, struck: 0, armed: None }
    }

    /// Arms the next fault, and gives a name for that telling of the story.
    async fn next(&mut self, server: &Server) -> Option<String> {
        self.disarm();
        let place = format!("{}-{}", self.service, self.sides.first()?);
        server.healthy().await;
        let file = self.armed.insert(server.root.join(format!("crash/{place}-commit")));
        let draft = file.with_extension("new");
        fs::write(&draft, self.struck.to_string()).and(fs::rename(&draft, file)).unwrap();
        println!("{place}-{}", self.struck);
        Some(format!("{place}-{}", self.struck))
    }

    fn disarm(&mut self) {
        let Some(file) = self.armed.take() else { return };
        if fs::remove_file(&file).is_ok() {
            assert!(self.struck >= 3, "{file:?} struck only {} times", self.struck);
            (self.sides, self.struck) = (&self.sides[1..], 0);
        } else {
            self.struck += 1;
        }
    }
}

fn named(name: &str, start: StartTaskRequest) -> StartTaskRequest {
    StartTaskRequest { session_id: name.into(), ..start }
}

fn leased(lease: u64) -> StartTaskRequest {
    request(Spec::External(ExternalSpec { kind: "job".into(), lease: millis(lease), ..Default::default() }))
}

/// Takes the session's notifications, and gives the status in each.
async fn told(server: &Server, name: &str) -> Vec<TaskStatus> {
    let list = || rpc!(server, sessions.list_notifications, ListNotificationsRequest { session_id: name.into() });
    let notifications = list().await.unwrap().notifications;
    let ids = notifications.iter().map(|notification| notification.id.clone()).collect();
    rpc!(server, sessions.ack_notifications, AckNotificationsRequest { ids }).await.unwrap();
    assert_eq!(list().await.unwrap().notifications, [], "{name}");
    notifications.iter().map(|notification| notification.task.as_ref().unwrap().status()).collect()
}
