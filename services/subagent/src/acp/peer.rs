//! JSON-RPC with an agent that runs as a command: its stdout is read from the log, and its stdin written by call.
//!
//! The log is always read from its start and every write has a fixed request id, so after a crash the same
//! dialogue is simply held again, and what was already sent is not sent twice.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::Value;
use sidework_client::{Client, call};
use sidework_output::suffix;
use sidework_proto::{
    Reason, Result, fail,
    v1::{start_task_request::Spec, *},
};

const LONGEST_MESSAGE: usize = 32 << 20;

pub struct Peer {
    acting: Client,
    task_id: String,
    /// Keeps the command in the foreground, so that an interrupt ends it too.
    _attendance: BoxStream<'static, Result<RunTaskResponse>>,
    log: BoxStream<'static, Result<FollowOutputResponse>>,
    unread: Vec<u8>,
    /// How much of `unread` is known to hold no line end.
    searched: usize,
    complaints: String,
    sent: u64,
}

impl Peer {
    pub async fn start(acting: &Client, command: &str, request_id: String) -> Result<Peer> {
        let spec =
            ProcessSpec { command: command.into(), open_stdin: true, separate_stderr: true, ..Default::default() };
        let (run_in_background, detach_after) = (Some(false), Some(Default::default()));
        let mut events = acting
            .run(StartTaskRequest {
                request_id,
                run_in_background,
                detach_after,
                spec: Some(Spec::Process(spec)),
                ..Default::default()
            })
            .boxed();
        let task_id = events.try_next().await?.and_then(|first| first.task).unwrap_or_default().task_id;
        let log = acting.follow(&task_id, 0).boxed();
        Ok(Peer {
            acting: acting.clone(),
            task_id,
            _attendance: events,
            log,
            unread: Vec::new(),
            searched: 0,
            complaints: String::new(),
            sent: 0,
        })
    }

    /// Names something done in answer to this agent, the same after a crash.
    pub fn request_id(&self) -> String {
        format!("{}-{}", self.task_id, self.sent)
    }

    /// The JSON-RPC id for a request that is the next message sent.
    pub fn next_id(&self) -> u64 {
        self.sent
    }

    pub async fn send(&mut self, mut message: Value) -> Result<()> {
        message["jsonrpc"] = "2.0".into();
        let (acting, data) = (&self.acting, format!("{message}\n").into());
        let request = WriteInputRequest {
            task_id: self.task_id.clone(),
            request_id: self.request_id(),
            data,
            ..Default::default()
        };
        // Counted first, so that a write which a stop cuts off does not share its request id with the next.
        self.sent += 1;
        let written = call!(acting.tasks.write_input(request)).await;
        match written {
            // The next read says how it ended.
            Err(error) if matches!(error.reason, Reason::InputClosed | Reason::WrongState) => Ok(()),
            written => written.map(drop),
        }
    }

    /// Lines that are not messages, such as a banner, are passed over.
    pub async fn receive(&mut self) -> Result<Value> {
        loop {
            while let Some(length) = self.unread[self.searched..].iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=std::mem::take(&mut self.searched) + length).collect();
                if let Ok(message @ Value::Object(_)) = serde_json::from_slice(&line) {
                    return Ok(message);
                }
            }
            self.searched = self.unread.len();
            let chunk = self.log.try_next().await?.unwrap_or_default();
            if chunk.skipped_bytes > 0 || self.unread.len() > LONGEST_MESSAGE {
                fail!(TooLarge, "the agent's output passed output.max_per_task, or one message passed 32 MiB");
            } else if chunk.data.is_empty() {
                let status = chunk.task.map_or("ended", |task| task.status().word());
                fail!(
                    WrongState,
                    "its command ({}) {status} before it had answered. {}",
                    self.task_id,
                    self.complaints.trim()
                );
            } else if chunk.stream() == OutputStream::Stderr {
                self.complaints =
                    suffix(&format!("{}{}", self.complaints, String::from_utf8_lossy(&chunk.data)), 600).into();
            } else {
                self.unread.extend(chunk.data);
            }
        }
    }

    /// Closing its input first gives it a moment to save its session.
    pub async fn end(&mut self) -> Result<()> {
        let (acting, task_id) = (&self.acting, self.task_id.clone());
        let _ = acting
            .tasks()
            .write_input(WriteInputRequest { task_id: task_id.clone(), close: true, ..Default::default() })
            .await;
        let timeout = Some(sidework_proto::time::to_wire(std::time::Duration::from_secs(2)));
        call!(acting.tasks.wait_for(WaitForRequest { task_ids: vec![task_id.clone()], timeout, ..Default::default() }))
            .await?;
        call!(acting.tasks.stop_task(StopTaskRequest { task_id, suppress_notification: true, ..Default::default() }))
            .await
            .map(drop)
    }
}
