//! Sees one command through: spawns it or takes it over, relays orders and reports, and settles its record if
//! its keeper dies. A takeover after a restart is the same loop, entered with a record already on disk.

use std::{
    io::{self, ErrorKind},
    sync::Arc,
};

use sidework_proctree::Process;
use sidework_proto::{
    Result, fail,
    keeper::{Record, order::Order, record::Ending, report::Report},
    runner::{Launch, SuperviseRequest},
    v1::StopRequest,
};
use sidework_serving::{
    Backoff, crash_point,
    traces::{Place, Span},
};
use sidework_taskdir::{Files, KEEPERS, VERSION, Writer, read_record, refusal, rewrite_record};
use tokio::sync::{mpsc, oneshot};

use crate::{
    cgroup,
    commands::{Command, Commands, Wish},
    keepers::Keeper,
    sweep::sweep,
};

pub struct Driver {
    commands: Arc<Commands>,
    command: Arc<Command>,
    wishes: mpsc::UnboundedReceiver<Box<Wish>>,
    task_id: String,
    launch: Option<Box<Launch>>,
    boot_id: String,
    stop: StopRequest,
    spawn_attempts: u8,
    trace_id: String,
}

impl Driver {
    pub fn new(
        commands: Arc<Commands>,
        command: Arc<Command>,
        wishes: mpsc::UnboundedReceiver<Box<Wish>>,
        request: SuperviseRequest,
    ) -> Driver {
        let (stop, launch) = (request.stop(), request.launch.map(Box::new));
        Driver {
            commands,
            command,
            wishes,
            task_id: request.task_id,
            launch,
            boot_id: request.boot_id,
            stop,
            spawn_attempts: 0,
            trace_id: request.trace_id,
        }
    }

    pub async fn run(mut self, mut stored: Box<io::Result<Record>>) {
        let (mut backoff, began) = (Backoff::default(), std::time::SystemTime::now());
        let record = loop {
            // Boxed, so that a command that only waits does not carry the room that these steps need.
            match Box::pin(self.reach(*stored)).await {
                Step::Done(record) => break record,
                Step::Again => backoff.pause().await,
                Step::Talk { mut keeper, reusable } => {
                    if let Some(record) = self.talk(&mut keeper).await {
                        if reusable {
                            self.commands.keepers.give_back(keeper);
                        }
                        break record;
                    }
                }
            }
            *stored = read_record(&self.files());
        };
        self.commands.live.lock().remove(&self.task_id);
        self.commands.budget.finished(self.command.state.borrow().stored, record.stored_bytes);
        Place::under_task(&self.trace_id, &self.task_id).record(|| Span {
            name: "run command".into(),
            task_id: None,
            began,
            attributes: vec![("sidework.runner_id", self.commands.hello.runner_id.clone())],
            failed: !matches!(record.ending, Some(Ending::Exit(_))),
        });
        crash_point("runner-before-exit-report");
        self.publish(*record);
    }

    fn files(&self) -> Files {
        self.commands.files(&self.task_id)
    }

    async fn reach(&mut self, stored: io::Result<Record>) -> Step {
        match stored {
            Ok(record) if record.finished => Step::Done(record.into()),
            Ok(record) => self.take_over(record).await,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                self.commands.keepers.have_rewritten(&self.files().record()).await;
                if read_record(&self.files()).is_ok() {
                    return Step::Again;
                }
                let _ = std::fs::remove_file(self.files().record());
                self.settle(Ending::Lost(format!("{error}, as a power cut can leave it, and its keeper has gone")))
            }
            Err(error) if refusal("", &error).reason == sidework_proto::Reason::RunnerExhausted => Step::Again,
            Err(error) => match self.launch.take() {
                Some(_) if self.boot_id != self.commands.hello.boot_id => self.settle(Ending::Lost(
                    "its runner restarted just as it was started, so it may or may not have run".into(),
                )),
                Some(_) if self.stop != StopRequest::Unspecified => self.settle(Ending::Cancelled(true)),
                Some(launch) => {
                    let spawned = self.spawn(&launch).await;
                    self.launch = Some(launch);
                    spawned.unwrap_or_else(|error| self.settle(Ending::Refusal(error.into())))
                }
                None if error.kind() == ErrorKind::NotFound => {
                    self.settle(Ending::Lost("its runner has no record of it".into()))
                }
                // The command may well be running, and only its record leads to its keeper.
                None => Step::Again,
            },
        }
    }

    async fn spawn(&mut self, launch: &Launch) -> Result<Step> {
        let (commands, capacity) = (&self.commands, self.commands.hello.capacity as usize);
        if commands.live.lock().len() > capacity {
            fail!(
                RunnerExhausted,
                "the runner already has the {capacity} commands that runner.capacity and its limit on file descriptors \
                 allow; wait for some to end"
            );
        }
        self.spawn_attempts += 1;
        match self.spawn_attempts {
            1 => {}
            2 | 3 => commands.keepers.dismiss_idle(),
            _ => {
                fail!(RunnerExhausted, "every keeper died before it could start the command; check the runner's memory")
            }
        }
        let mut keeper = commands.keepers.take().await.map_err(|error| refusal("start a keeper", &error))?;
        let order = commands.launcher.plan(&self.task_id, launch)?;
        crash_point("runner-before-spawn");
        // A failure shows as the end of the connection, and the record then says whether it was spawned.
        let _ = keeper.send(Order::Spawn(order)).await;
        crash_point("runner-after-spawn");
        Ok(Step::Talk { keeper, reusable: true })
    }

    async fn take_over(&mut self, record: Record) -> Step {
        let keeper = record.keeper.unwrap_or_default();
        let same_boot = record.boot_id == self.commands.hello.boot_id;
        if same_boot {
            // An inherited keeper may be of an older version, so it gets no new commands.
            if let Ok(keeper) = self.commands.keepers.connect(&keeper).await {
                return Step::Talk { keeper, reusable: false };
            }
            if Process::find(&keeper).is_some() {
                return Step::Again;
            }
        }
        // The keeper may have finished and left since the record was read.
        let mut record = read_record(&self.files()).unwrap_or(record);
        if !record.finished {
            let mut cause = "its runner's machine or container was restarted, or its state was restored from a backup";
            if same_boot {
                cause = "its keeper was killed, so its outcome is unknown; those of its processes that could be found were ended";
                sweep(&record, &self.files().log()).await;
            }
            cgroup::remove(&record.cgroups);
            self.commands.keepers.remove_files(&keeper);
            record.ending.get_or_insert(Ending::Lost(cause.into()));
            record.stored_bytes = self.files().log().metadata().map_or(0, |log| log.len());
            (record.finished, record.leftovers) = (true, 0);
            let _ = rewrite_record(&self.files(), &record);
        }
        Step::Done(record.into())
    }

    /// Ends a command that no keeper has. The record that it leaves keeps a late start from running.
    fn settle(&self, ending: Ending) -> Step {
        let task_id = self.task_id.clone();
        let record = Record { version: VERSION, task_id, ending: Some(ending), finished: true, ..Record::default() };
        let stock = Files::new(&self.commands.folder.with_file_name(KEEPERS), "runner");
        match Writer::claim(self.files(), stock, record.clone(), 0) {
            Ok(Some(_)) | Err(_) => Step::Done(record.into()),
            // A keeper of the last runner has just got there first.
            Ok(None) if read_record(&self.files()).is_ok() => Step::Again,
            Ok(None) => Step::Done(record.into()),
        }
    }

    /// Returns the final record, or `None` if the connection ended first.
    async fn talk(&mut self, keeper: &mut Keeper) -> Option<Box<Record>> {
        let mut writer: Option<oneshot::Sender<i32>> = None;
        let mut order = self.stop_order();
        loop {
            if let Some(order) = order.take() {
                // The keeper's last words may still be waiting to be read.
                let _ = keeper.send(*order).await;
            }
            tokio::select! {
                report = keeper.receive() => match report? {
                    Report::Record(record) if record.finished => return Some(record.into()),
                    Report::Record(record) => {
                        self.launch = None;
                        self.note_stored(record.stored_bytes);
                        self.publish(record);
                    }
                    Report::Taken(_) => return None,
                    Report::Grown(_) => self.command.state.send_modify(|_| {}),
                    Report::Stored(bytes) => self.note_stored(bytes),
                    Report::InputResult(errno) => drop(writer.take().map(|writer| writer.send(errno))),
                },
                wish = self.wishes.recv() => match *wish? {
                    Wish::Order(wanted) => order = Some(wanted.into()),
                    Wish::Stop(stop) => {
                        self.stop = self.stop.max(stop);
                        order = self.stop_order();
                    }
                    Wish::Input(input, waiter) => {
                        writer = Some(waiter);
                        order = Some(Order::Input(input).into());
                    }
                },
            }
        }
    }

    fn stop_order(&self) -> Option<Box<Order>> {
        match self.stop {
            StopRequest::Unspecified => None,
            StopRequest::Asked => Some(Order::Terminate(true).into()),
            StopRequest::Forced => Some(Order::Kill(true).into()),
        }
    }

    fn note_stored(&self, bytes: u64) {
        self.command
            .state
            .send_modify(|state| self.commands.budget.resized(std::mem::replace(&mut state.stored, bytes), bytes));
    }

    fn publish(&self, record: Record) {
        self.command.state.send_modify(|state| state.record = Some(record.clone()));
        self.commands.report(self.command.asker.load(std::sync::atomic::Ordering::Relaxed), record);
    }
}

enum Step {
    Done(Box<Record>),
    Talk {
        keeper: Keeper,
        reusable: bool,
    },
    /// The keeper lives but cannot be reached just now.
    Again,
}
