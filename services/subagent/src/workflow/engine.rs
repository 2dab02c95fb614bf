//! The JavaScript engine for one run. It is a child process, because some built-ins cannot be interrupted, and
//! because a script must not share memory with provider keys.
//!
//! It moves in lock step: one answer goes in, the script runs until it can do no more, and its new requests come
//! out. The same answers in the same order therefore always give the same run.

use std::{process::Stdio, time::Duration};

use serde::Deserialize;
use sidework_proto::{Reason, Result};
use sidework_settings::Workflows;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use super::{
    calls::Ask,
    interpreter::{self, Order},
};

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Request {
    Agent { id: u32, label: String, phase: String, ask: Ask },
    Script { id: u32, name: String, path: String },
    Timer { id: u32, millis: u64 },
    Log { text: String },
    Phase { text: String },
}

#[derive(Deserialize)]
pub struct Step {
    pub requests: Vec<Request>,
    outcome: Option<Ending>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ending {
    Returned { json: String },
    Threw { error: String, stack: String },
}

impl Step {
    /// The script's value as JSON, or its error, once it has ended.
    pub fn outcome(&mut self) -> Option<Result<String, String>> {
        self.outcome.take().map(|ending| match ending {
            Ending::Returned { json } => Ok(json),
            Ending::Threw { error, stack } => Err(interpreter::locate(&error, &stack)),
        })
    }
}

/// An engine that is killed is started again, up to this many in all, in case its script is the cause.
pub const LIVES: usize = 3;

/// Dropping it kills the script.
pub struct Engine {
    orders: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    limit: Duration,
    pub has_died: bool,
    _process: Child,
}

impl Engine {
    pub fn start(settings: &Workflows) -> Result<Engine> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(interpreter::NAME).arg(settings.max_memory.0.to_string()).env_clear();
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn();
        let mut process =
            spawned.map_err(|error| Reason::Internal.error(format_args!("cannot start a script's engine: {error}")))?;
        let (orders, answers) = process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        Ok(Engine {
            orders,
            answers: BufReader::new(answers).lines(),
            limit: settings.max_busy.0,
            has_died: false,
            _process: process,
        })
    }

    async fn order(&mut self, order: Order) -> Result<String, String> {
        let (line, limit) = (serde_json::to_string(&order).expect("an order is plain text") + "\n", self.limit);
        let exchange = async {
            self.orders.write_all(line.as_bytes()).await.ok()?;
            serde_json::from_str(&self.answers.next_line().await.ok()??).ok()
        };
        let busy = |_| {
            format!("the script ran for {} s without waiting for anything (workflows.max_busy)", limit.as_secs_f64())
        };
        let answer: Option<_> = tokio::time::timeout(limit, exchange).await.map_err(busy)?;
        self.has_died = answer.is_none();
        answer.ok_or("the script's engine died; check workflows.max_memory")?
    }

    /// Finds syntax errors, and runs nothing.
    pub async fn check(&mut self, body: String, source: String) -> Result<(), String> {
        // What is left open shows only in the line with which the engine closes the script.
        let past_end = format!(" at line {} of ", body.matches('\n').count() + 2);
        let checked = self.order(Order::Compile { body, source }).await.map(drop);
        checked.map_err(|error| error.replace(&past_end, " at the end of "))
    }

    /// The error is one that ends the run.
    pub async fn step(&mut self, method: &str, input: serde_json::Value) -> Result<Step, String> {
        serde_json::from_str(&self.order(Order::Call(method.into(), input.to_string())).await?)
            .map_err(|error| format!("the script broke the engine's own objects: {error}"))
    }
}
