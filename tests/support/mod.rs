//! What the end-to-end tests and the benchmarks share: the real server in a scratch folder, and a scripted provider.

pub mod calls;
pub mod cluster;
pub mod provider;
pub mod server;
mod wire;

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

/// Long enough for a loaded machine; a passing test never waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Looks until `done` holds, and shows the last thing seen if it never does.
pub async fn eventually<T: Debug>(mut look: impl AsyncFnMut() -> T, done: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look().await;
        if done(&seen) {
            return seen;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting; last seen: {seen:?}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub fn millis(millis: u64) -> Option<prost_types::Duration> {
    Some(sidework_proto::time::to_wire(Duration::from_millis(millis)))
}

pub fn is_alive(pid: i32) -> bool {
    sidework_proctree::Process::read(pid).is_some_and(|process| !process.zombie)
}

pub fn signal(pid: i32, signal: nix::sys::signal::Signal) {
    assert!(pid > 1);
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal);
}

/// Asserts that a text holds each of several parts.
#[macro_export]
macro_rules! assert_has {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains(&$part.to_string()), "{:?} is not in:\n{text}", $part);)+
    }};
}

/// Makes one call with the named fields set: `rpc!(server, tasks.get_task, GetTaskRequest { task_id })`.
#[macro_export]
macro_rules! rpc {
    ($server:expr, $service:ident.$method:ident, $request:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let (client, request) = (&$server.client, $request { $($field $(: $value)?,)* ..Default::default() });
        sidework_client::call!(client.$service.$method(request))
    }};
}
