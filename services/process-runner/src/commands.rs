//! The commands that this runner is following, and what it tells the coordinator about them.

use std::{
    collections::{HashMap, VecDeque},
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use sidework_output::Part;
use sidework_proto::{
    Reason, Result, fail,
    keeper::{Input, Record, order::Order},
    runner::{Hello, Report, SuperviseRequest, supervise_response::Event},
    v1::{Output, StopRequest},
};
use sidework_taskdir::{Files, Reader, read_record};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    budget::Budget,
    coordinators::{Coordinators, StreamId},
    driver::Driver,
    keepers::Keepers,
    launch::Launcher,
};

/// The most input that a keeper is asked to hold.
const INPUT_CHUNK: usize = 64 << 10;
const REMEMBERED_DELETIONS: usize = 1024;

pub struct Commands {
    pub folder: PathBuf,
    pub hello: Hello,
    pub launcher: Launcher,
    pub keepers: Keepers,
    pub budget: Budget,
    pub live: Mutex<HashMap<String, Arc<Command>>>,
    pub coordinators: Coordinators,
    /// The tasks last deleted, whose start another coordinator may still have on its way.
    pub deleted: Mutex<VecDeque<String>>,
}

/// A command with a driver, from before its spawn until its last leftover has gone.
pub struct Command {
    pub state: watch::Sender<State>,
    /// The stream that last asked about it.
    pub asker: AtomicU64,
    wishes: mpsc::UnboundedSender<Box<Wish>>,
    /// Held for a whole `WriteInput`, so that two are not mixed. It keeps the answer to the chunk under way,
    /// which the next writer waits for if this one gives up: that is what bounds the keeper's buffer.
    writing: tokio::sync::Mutex<Option<oneshot::Receiver<i32>>>,
}

#[derive(Default)]
pub struct State {
    pub record: Option<Record>,
    /// Bytes on disk, as last reported.
    pub stored: u64,
}

pub enum Wish {
    Order(Order),
    Stop(StopRequest),
    /// Answered with 0 or an errno.
    Input(Input, oneshot::Sender<i32>),
}

impl Command {
    pub fn send(&self, wish: Wish) {
        let _ = self.wishes.send(Box::new(wish));
    }

    async fn write(&self, input: &Input) -> Result<()> {
        let mut under_way = self.writing.lock().await;
        if let Some(earlier) = under_way.as_mut() {
            let _ = earlier.await;
            *under_way = None;
        }
        for (data, close, id) in chunks(input) {
            let chunk = Input { data: data.into(), close, id };
            let (done, result) = oneshot::channel();
            self.send(Wish::Input(chunk, done));
            let errno = under_way.insert(result).await;
            *under_way = None;
            if errno == Ok(nix::libc::EMSGSIZE) {
                fail!(
                    TooLarge,
                    "a terminal takes lines of up to 4095 bytes; send shorter ones, or use open_stdin instead"
                );
            } else if errno != Ok(0) {
                fail!(InputClosed, "the command's input is closed, or it ended before taking all of this");
            }
        }
        Ok(())
    }
}

/// The parts in which a keeper is given `input`: the data, whether to close, and the part's own id.
fn chunks(input: &Input) -> impl Iterator<Item = (&[u8], bool, Option<u64>)> {
    let chunks = input.data.chunks(INPUT_CHUNK).map(|data| (data, false)).chain(input.close.then_some((&[][..], true)));
    (0..).zip(chunks).map(|(index, (data, close))| (data, close, input.id.map(|id| id.wrapping_add(index))))
}

impl Commands {
    pub fn files(&self, task_id: &str) -> Files {
        Files::new(&self.folder, task_id)
    }

    /// Brings one command to the state that the coordinator wants, and reports where it stands.
    pub fn supervise(self: &Arc<Self>, asker: StreamId, mut request: SuperviseRequest) {
        let known = self.live.lock().get(&request.task_id).cloned();
        if let Some(command) = known {
            command.asker.store(asker, Ordering::Relaxed);
            command.send(Wish::Stop(request.stop()));
            // A stop is answered by the ending that it brings about.
            let awaited = request.stop() != StopRequest::Unspecified && request.launch.is_none();
            let record = command.state.borrow().record.clone().filter(|record| !awaited || record.ending.is_some());
            return record.into_iter().for_each(|record| self.report(asker, record));
        }
        request.launch.take_if(|_| self.deleted.lock().contains(&request.task_id));

        let stored = read_record(&self.files(&request.task_id));
        if let Ok(record) = &stored
            && record.ending.is_some()
        {
            // At once, so that an exit from while the coordinator was away comes before its overdue timers.
            self.report(asker, record.clone());
            if record.finished {
                return;
            }
        }
        self.follow(request, stored).asker.store(asker, Ordering::Relaxed);
    }

    pub async fn write(self: &Arc<Self>, task_id: &str, input: Input) -> Result<()> {
        let written = async { self.running(task_id)?.write(&input).await }.await;
        // A first try that was cut off may be the very thing that ended the command.
        written.or_else(|error| {
            let last = read_record(&self.files(task_id)).ok().and_then(|record| record.last_input);
            if last.is_some() && chunks(&input).last().is_some_and(|(_, _, id)| id == last) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    pub fn running(self: &Arc<Self>, task_id: &str) -> Result<Arc<Command>> {
        self.find(task_id)?.ok_or_else(|| Reason::WrongState.error("the command has ended"))
    }

    pub fn note_deleted(&self, task_id: &str) {
        let mut deleted = self.deleted.lock();
        deleted.truncate(REMEMBERED_DELETIONS - 1);
        deleted.push_front(task_id.into());
    }

    /// The command, taken over if need be. `None` once it has finished.
    pub fn find(self: &Arc<Self>, task_id: &str) -> Result<Option<Arc<Command>>> {
        sidework_proto::id::check("task_id", task_id)?;
        if let Some(command) = self.live.lock().get(task_id) {
            return Ok(Some(command.clone()));
        }
        let record = Reader::open(self.files(task_id))?.record;
        let request = SuperviseRequest { task_id: task_id.into(), ..Default::default() };
        Ok((!record.finished).then(|| self.follow(request, Ok(record))))
    }

    fn follow(self: &Arc<Self>, request: SuperviseRequest, stored: io::Result<Record>) -> Arc<Command> {
        let (wishes, queue) = mpsc::unbounded_channel();
        let command = Arc::new(Command {
            state: Default::default(),
            asker: Default::default(),
            wishes,
            writing: Default::default(),
        });
        self.live.lock().insert(request.task_id.clone(), command.clone());
        tokio::spawn(Driver::new(self.clone(), command.clone(), queue, request).run(Box::new(stored)));
        command
    }

    pub fn report(&self, asker: StreamId, record: Record) {
        let output = record.ending.is_some().then(|| {
            if record.finished && record.stored_bytes == 0 && record.ring.is_none() {
                return Output::default();
            }
            let view = Reader::open(self.files(&record.task_id)).and_then(|mut log| log.view(Part::BothEnds, 0));
            view.unwrap_or_else(|error| Output { notice: error.message, ..Output::default() })
        });
        self.coordinators.send(asker, Event::Report(Report { record: Some(record), output }));
    }
}
