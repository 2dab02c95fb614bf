//! End-to-end tests: the real binary, real processes, and a scripted model provider. One program, to link once.

#[path = "../support/mod.rs"]
mod support;

mod acp;
mod agent_crashes;
mod agent_definitions;
mod agent_faults;
mod agent_life;
mod agent_loop;
mod agent_resume;
mod agent_tree;
mod cli;
mod commands;
mod external;
mod fault_run;
mod file_tools;
mod input;
mod mcp;
mod notifications;
mod output;
mod questions;
mod resources;
mod serving;
mod sessions;
mod stopping;
mod stored;
mod survival;
mod tools;
mod waiting;
mod workflow_resume;
mod workflows;

mod prelude {
    pub use std::time::{Duration, Instant};

    pub use futures::{StreamExt, TryStreamExt, future::join_all};
    pub use nix::sys::signal::Signal;
    pub use serde_json::json;
    pub use sidework_proto::{
        Reason,
        v1::{start_task_request::Spec, *},
    };

    pub use crate::{
        assert_has, rpc,
        support::{calls::*, provider::*, server::*, *},
    };
}
