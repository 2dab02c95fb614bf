//! The generated stubs, and the conventions that every side of the wire shares.

mod check;
pub mod env;
pub mod error;
pub mod id;
pub mod json;
mod task;
pub mod time;
pub mod transport;

pub use error::{Error, Reason, Result};
pub use generated::{keeper::v1 as keeper, runner::v1 as runner, subagent::v1 as subagent, v1};
pub use task::plain_tool_name;

/// Every package's descriptors, for reflection and for protobuf's JSON mapping.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The header by which the subagent service acts for a task that it has claimed: `<task_id>:<epoch>`.
pub const CLAIM_HEADER: &str = "sidework-claim";

#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod v1 {
        tonic::include_proto!("sidework.v1");
    }
    pub mod keeper {
        pub mod v1 {
            tonic::include_proto!("sidework.keeper.v1");
        }
    }
    pub mod runner {
        pub mod v1 {
            tonic::include_proto!("sidework.runner.v1");
        }
    }
    pub mod subagent {
        pub mod v1 {
            tonic::include_proto!("sidework.subagent.v1");
        }
    }
}
