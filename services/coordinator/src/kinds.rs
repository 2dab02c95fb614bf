//! All that the shared machinery knows about a kind of task: who does its work.

pub const PROCESS: &str = "process";
pub const AGENT: &str = "agent";
pub const QUESTION: &str = "question";
pub const WORKFLOW: &str = "workflow";

/// Names and id prefixes that a host's own kind may not take.
pub const RESERVED: [&str; 5] = [PROCESS, "bash", AGENT, QUESTION, WORKFLOW];

#[derive(Clone, Copy, PartialEq)]
pub enum Executor {
    Runner,
    /// There is nothing to wind up, so a stop ends it at once.
    Person,
    /// A worker that stores each step, so a lapsed claim is offered again.
    Service,
    /// The host's worker. A lapsed claim is lost.
    Host,
}

pub fn executor(kind: &str) -> Executor {
    match kind {
        PROCESS => Executor::Runner,
        QUESTION => Executor::Person,
        AGENT | WORKFLOW => Executor::Service,
        _ => Executor::Host,
    }
}
