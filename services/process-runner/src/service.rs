//! `RunnerService`.

use std::sync::Arc;

use futures::StreamExt;
use sidework_output::Part;
use sidework_proto::{
    fail,
    keeper::order::Order,
    runner::{control_request::Action, runner_service_server::RunnerService, supervise_response::Event, *},
};
use sidework_serving::{Reply, Streamed, blocking, reply, reply_stream};
use sidework_taskdir::read_record;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Streaming};

use crate::{
    commands::{Commands, Wish},
    reading::render,
};

#[tonic::async_trait]
impl RunnerService for Commands {
    type SuperviseStream = Streamed<SuperviseResponse>;
    type ReadStream = Streamed<ReadResponse>;

    async fn supervise(self: Arc<Self>, request: Request<Streaming<SuperviseRequest>>) -> Reply<Self::SuperviseStream> {
        let (events, queue) = mpsc::unbounded_channel();
        let _ = events.send(Event::Hello(self.hello.clone()));
        let stream = self.coordinators.add(events);
        let mut requests = request.into_inner();
        tokio::spawn(async move {
            while let Ok(Some(request)) = requests.message().await {
                if sidework_proto::id::check("task_id", &request.task_id).is_ok() {
                    Commands::supervise(&self, stream, request);
                } else {
                    self.coordinators.send(stream, Event::CaughtUp(true));
                }
            }
            self.coordinators.remove(stream);
        });
        reply_stream(UnboundedReceiverStream::new(queue).map(|event| Ok(SuperviseResponse { event: Some(event) })))
    }

    async fn inspect(self: Arc<Self>, request: Request<InspectRequest>) -> Reply<InspectResponse> {
        let (command, log) = self.open(&request.get_ref().task_id).await?;
        let record = log.record;
        let keeper =
            record.keeper.filter(|_| command.is_some() && !record.finished && record.boot_id == self.hello.boot_id);
        let tree = keeper.map(|keeper| sidework_proctree::descendants(keeper.pid)).unwrap_or_default();
        let alive = || tree.iter().filter(|process| !process.zombie);
        reply(Ok(InspectResponse {
            pid: record.shell.unwrap_or_default().pid,
            live_pids: alive().take(100).map(|process| process.pid).collect(),
            live_count: alive().count() as i32,
            cpu_micros: record.cpu_micros + tree.iter().map(|process| process.cpu_micros).sum::<u64>(),
            memory_bytes: tree.iter().map(|process| process.resident_bytes).sum(),
        }))
    }

    async fn view(self: Arc<Self>, request: Request<ViewRequest>) -> Reply<ViewResponse> {
        let request = request.into_inner();
        let (_, mut log) = self.open(&request.task_id).await?;
        let part = if request.both_ends { Part::BothEnds } else { Part::End };
        reply(log.view(part, request.max_bytes as usize).map(|output| ViewResponse { output: Some(output) }))
    }

    async fn read(self: Arc<Self>, request: Request<ReadRequest>) -> Reply<Self::ReadStream> {
        reply_stream(Commands::read(self, request.into_inner()))
    }

    async fn r#await(self: Arc<Self>, request: Request<AwaitRequest>) -> Reply<AwaitResponse> {
        let request = request.into_inner();
        reply(match request.port {
            0 => self.await_pattern(request).await,
            port => self.await_port(&request.task_id, port as u16).await,
        })
    }

    async fn control(self: Arc<Self>, request: Request<ControlRequest>) -> Reply<ControlResponse> {
        let ControlRequest { task_id, action } = request.into_inner();
        sidework_proto::id::check("task_id", &task_id)?;
        match action {
            Some(Action::Input(input)) => self.write(&task_id, input).await?,
            Some(Action::Resize(size)) => self.running(&task_id)?.send(Wish::Order(Order::Resize(size))),
            Some(Action::Signal(signal)) => self.running(&task_id)?.send(Wish::Order(Order::Signal(signal))),
            None => fail!(InvalidArgument, "no action was given"),
        }
        reply(Ok(ControlResponse {}))
    }

    async fn render(self: Arc<Self>, request: Request<RenderRequest>) -> Reply<RenderResponse> {
        let (_, log) = self.open(&request.get_ref().task_id).await?;
        reply(blocking(move || render(log)).await.map(|screen| RenderResponse { screen: Some(screen) }))
    }

    async fn delete(self: Arc<Self>, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        let task_id = request.into_inner().task_id;
        sidework_proto::id::check("task_id", &task_id)?;
        if self.live.lock().contains_key(&task_id) {
            fail!(WrongState, "the command still has processes; stop it first");
        }
        self.note_deleted(&task_id);
        let remove = move || {
            let files = self.files(&task_id);
            self.budget.removed(read_record(&files).map_or(0, |record| record.stored_bytes));
            files.remove().map_err(|error| sidework_taskdir::refusal("remove the task's log", &error))?;
            Ok(DeleteResponse {})
        };
        reply(blocking(remove).await)
    }
}
