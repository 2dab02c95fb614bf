//! Starting, following and awaiting tasks, unbroken by disconnects or by the limit on one call's length.

use std::time::Instant;

use futures::Stream;
use sidework_proto::{Result, id, time, v1::*};
use tonic::{Response, Status, Streaming};

use crate::{Client, call};

fn ensure_id(request_id: &mut String) {
    if request_id.is_empty() {
        *request_id = id::unique();
    }
}

impl Client {
    /// Returns when the task has ended or is in the background.
    pub async fn start(&self, mut request: StartTaskRequest) -> Result<StartTaskResponse> {
        ensure_id(&mut request.request_id);
        loop {
            let response = call!(self.tasks.start_task(request.clone())).await?;
            if !response.task.as_ref().is_some_and(|task| task.is_running() && !task.background) {
                return Ok(response);
            }
        }
    }

    /// The task, its live output, then the end or the detach. The task comes again after a reconnect.
    pub fn run(&self, request: StartTaskRequest) -> impl Stream<Item = Result<RunTaskResponse>> + use<> {
        let mut request = RunTaskRequest::from(request);
        ensure_id(&mut request.request_id);
        self.resume(
            request,
            async |client, request| client.tasks().run_task(request).await,
            |request, seen| {
                request.offset = seen.next_offset;
                seen.output.is_some()
            },
        )
    }

    /// Output from `offset` with no gap or repeat, and last the ended task.
    pub fn follow(&self, task_id: &str, offset: i64) -> impl Stream<Item = Result<FollowOutputResponse>> + use<> {
        let request = FollowOutputRequest { task_id: task_id.into(), offset, ..Default::default() };
        self.resume(
            request,
            async |client, request| client.tasks().follow_output(request).await,
            |request, seen| {
                request.offset = seen.next_offset;
                seen.task.is_some()
            },
        )
    }

    /// Reads a stream to its end, opening it again after a disconnect. `advance` moves the request past each
    /// message and says whether that was the last.
    pub fn resume<R: Clone, T, O, F>(
        &self,
        mut request: R,
        open: O,
        advance: fn(&mut R, &T) -> bool,
    ) -> impl Stream<Item = Result<T>> + use<R, T, O, F>
    where
        O: Fn(Client, R) -> F,
        F: Future<Output = Result<Response<Streaming<T>>, Status>>,
    {
        let client = self.clone();
        async_stream::try_stream! {
            let mut outage = client.outage();
            'calls: loop {
                let failure = match open(client.clone(), request.clone()).await.map(Response::into_inner) {
                    Err(status) => status,
                    Ok(mut messages) => loop {
                        match messages.message().await {
                            Ok(Some(message)) => {
                                let last = advance(&mut request, &message);
                                outage = client.outage();
                                yield message;
                                if last {
                                    break 'calls;
                                }
                            }
                            Ok(None) => break 'calls,
                            Err(status) => break status,
                        }
                    },
                };
                outage.endure(failure).await?;
            }
        }
    }

    /// `WaitFor` with any timeout, or with none for ever.
    pub async fn wait(&self, mut request: WaitForRequest) -> Result<WaitForResponse> {
        let (limit, began) = (time::from_wire("timeout", request.timeout)?, Instant::now());
        let left = || limit.map(|limit| limit.saturating_sub(began.elapsed()));
        ensure_id(&mut request.request_id);
        let mut ended = Vec::new();
        loop {
            let attempt = || async {
                self.tasks().wait_for(WaitForRequest { timeout: left().map(time::to_wire), ..request.clone() }).await
            };
            let mut response = self.retry(attempt).await?;
            ended.append(&mut response.ended);
            if response.outcome() != WaitOutcome::TimedOut || left().is_some_and(|left| left.is_zero()) {
                return Ok(WaitForResponse { ended, ..response });
            }
            // The endings so far have been handed over, so the next call is a new one, for the rest.
            (request.task_ids, request.request_id) =
                (response.running.into_iter().map(|task| task.task_id).collect(), id::unique());
        }
    }

    /// Returns the tool's result, however long its task takes.
    pub async fn call_tool(&self, mut request: CallToolRequest) -> Result<CallToolResponse> {
        ensure_id(&mut request.request_id);
        loop {
            let response = call!(self.tools.call_tool(request.clone())).await?;
            if !response.pending {
                return Ok(response);
            }
        }
    }
}
