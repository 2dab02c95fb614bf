//! End-to-end tests: the real binary, real processes, and a scripted model provider. One program, to link once.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod acp;
mod agent_crashes;
mod agent_definitions;
mod agent_faults;
mod agent_life;
mod agent_loop;
mod agent_model;
mod agent_resume;
mod agent_tree;
mod backup;
mod cli;
mod commands;
mod every_commit;
mod external;
mod file_tools;
mod input;
mod limits;
mod mcp;
mod mcp_servers;
mod notifications;
mod observing;
mod output;
mod postgres;
mod questions;
mod replicas;
mod resources;
mod runners;
mod serving;
mod sessions;
mod stopping;
mod stored;
mod survival;
mod tenants;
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
        support::{calls::*, cluster::*, provider::*, server::*, *},
    };
}
