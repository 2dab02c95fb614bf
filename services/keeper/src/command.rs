//! The wait loop for one command, from its spawn until nothing that it started is left.

use std::{
    fs,
    os::fd::AsFd,
    path::Path,
    time::{Duration, Instant},
};

use sidework_proctree::Process;
use sidework_proto::keeper::{Cgroup, Exit, Record, Spawn, order::Order, record::Ending, report::Report};
use sidework_taskdir::Writer;

use crate::{
    Keeper,
    streams::Streams,
    sys::{self, Reaped, Want},
};

/// How long after the shell's exit its output may stay open before the command counts as ended.
const DRAIN: Duration = Duration::from_millis(250);
/// A process that has closed the output is usually about to exit, and should not count as left over.
const STRAGGLE: Duration = Duration::from_millis(20);
/// A command that ends sooner than this saves everybody the report of its pid.
const LAZY_REPORT: Duration = Duration::from_millis(5);

pub struct Command<'a> {
    keeper: &'a mut Keeper,
    log: Writer,
    streams: Streams,
    shell: i32,
    /// The shell's exit, until it goes into the record.
    exit: Option<(Exit, Instant)>,
    shell_reaped: bool,
    has_children: bool,
    report_at: Option<Instant>,
    terminated: bool,
    /// The next round of SIGKILL, and the pause after it.
    kill_at: Option<(Instant, Duration)>,
    watched: Option<u64>,
    report_step: u64,
    reported_stored: u64,
}

impl Command<'_> {
    /// Returns the final record, already stored.
    pub fn run(keeper: &mut Keeper, mut log: Writer, order: Spawn) -> Record {
        let opened =
            Streams::open(&order).map_err(|error| sidework_taskdir::refusal("open the command's streams", &error));
        let spawned = opened.and_then(|(streams, ends)| Ok((streams, crate::spawn::spawn(&order, &ends)?)));
        match spawned {
            Err(refusal) => log.record.ending = Some(Ending::Refusal(refusal.into())),
            Ok((streams, shell)) => {
                log.record.shell = Some(sidework_proctree::identify(shell));
                log.record.pipe_inode = streams.pipe_inode();
                log.publish();
                log.stock_up();
                let command = Command {
                    keeper,
                    log,
                    streams,
                    shell,
                    exit: None,
                    shell_reaped: false,
                    has_children: true,
                    report_at: Some(Instant::now() + if order.lazy_report { LAZY_REPORT } else { Duration::ZERO }),
                    terminated: false,
                    kill_at: None,
                    watched: None,
                    report_step: order.report_step,
                    reported_stored: 0,
                };
                drop(order);
                log = command.wait();
            }
        }
        for cgroup in &log.record.cgroups {
            let _ = fs::remove_dir(&cgroup.path);
        }
        (log.record.finished, log.record.leftovers) = (true, 0);
        log.publish();
        log.record
    }

    fn wait(mut self) -> Writer {
        loop {
            while let Some(order) = self.keeper.link.next_order() {
                self.obey(order);
            }
            let now = Instant::now();
            if self.ends_at().is_some_and(|at| at <= now) {
                self.end();
            }
            if self.log.record.ending.is_some() && !self.has_children {
                self.streams.drain(&mut self.log);
                return self.log;
            }
            if self.kill_at.is_some_and(|(at, _)| at <= now) {
                self.kill();
            }
            self.streams.shrink_if_quiet(now);
            self.report(now);
            self.sleep(now);
        }
    }

    fn sleep(&mut self, now: Instant) {
        let wake_at = [self.report_at, self.ends_at(), self.kill_at.map(|(at, _)| at), self.streams.busy_until]
            .into_iter()
            .flatten()
            .min();
        let (link, read) = (&self.keeper.link, |source| (source, Want::Read));
        let sources = [
            self.streams.output(0).map(read),
            self.streams.output(1).map(read),
            Some(read(self.keeper.child_exits.as_fd())),
            link.runner().map(read),
            Some(read(link.listener())),
            self.streams.blocked_input().map(|input| (input, Want::Write)),
        ];
        let [stdout, stderr, exits, orders, caller, _] = sys::poll(sources, wake_at.map(|at| at - now));
        for (stream, _) in [stdout, stderr].into_iter().enumerate().filter(|(_, ready)| *ready) {
            self.streams.pump(stream, &mut self.log);
        }
        if exits {
            self.reap();
        }
        if caller {
            self.keeper.link.accept();
            self.report_at = Some(now);
        } else if orders {
            self.keeper.link.receive();
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Terminate(_) if !std::mem::replace(&mut self.terminated, true) => self.terminate(),
            Order::Kill(_) => self.kill_at = Some((Instant::now(), Duration::from_millis(1))),
            Order::Signal(signal) if !self.shell_reaped => sys::signal_group(self.shell, signal),
            Order::Input(input) => self.streams.queue_input(input),
            Order::Resize(size) => {
                self.streams.resize(size);
                self.log.record.terminal = Some(size);
                self.log.publish();
            }
            Order::Watch(length) => self.watched = Some(self.watched.map_or(length, |other| other.min(length))),
            Order::Shrink(cap) => self.log.shrink(cap),
            Order::Terminate(_) | Order::Signal(_) | Order::Spawn(_) => {}
        }
    }

    fn tree(&self) -> Vec<Process> {
        sidework_proctree::descendants(self.keeper.id.pid)
    }

    /// Each process gets one SIGTERM, then SIGCONT in case it is stopped. What a handler starts is left to finish.
    fn terminate(&self) {
        let tree = self.tree();
        // Signalling the group as one also reaches a child that is being forked right now.
        let group = if self.shell_reaped { 0 } else { self.shell };
        for signal in [libc::SIGTERM, libc::SIGCONT] {
            sys::signal_group(group, signal);
            tree.iter().filter(|process| process.group != group).for_each(|process| process.signal(signal));
        }
    }

    /// One round. Rounds repeat, ever less often, for as long as anything survives.
    fn kill(&mut self) {
        for process in self.tree() {
            // A chain that forks and exits outruns signals to single processes, but not to its group.
            if process.parent == self.keeper.id.pid && process.group != self.keeper.id.pid {
                sys::signal_group(process.group, libc::SIGKILL);
            }
            process.signal(libc::SIGKILL);
        }
        self.kill_at =
            self.kill_at.map(|(_, pause)| (Instant::now() + pause, (pause * 5 / 4).min(Duration::from_secs(5))));
    }

    fn reap(&mut self) {
        let _ = self.keeper.child_exits.read_signal();
        if self.kill_at.is_some() {
            // The dead still pin their groups, so this is the moment to signal those.
            self.kill();
        }
        self.has_children = loop {
            match sys::reap() {
                Reaped::NoneYet => break true,
                Reaped::NoChildren => break false,
                Reaped::Child { pid, status, cpu_micros, peak_bytes } => {
                    let record = &mut self.log.record;
                    record.cpu_micros += cpu_micros;
                    record.peak_memory_bytes = record.peak_memory_bytes.max(peak_bytes);
                    if pid == self.shell && !std::mem::replace(&mut self.shell_reaped, true) {
                        let exit = Exit { status: Some(status), ..Exit::default() };
                        self.exit = Some((exit, Instant::now()));
                        self.streams.shell_exited();
                    }
                }
            }
        };
        if self.log.record.ending.is_some() && self.has_children {
            // Leftovers that come and go must not cost a report each.
            self.report_at.get_or_insert_with(|| Instant::now() + DRAIN);
        }
    }

    fn ends_at(&self) -> Option<Instant> {
        let pause = match (self.streams.outputs_closed(), self.has_children) {
            (true, false) => Duration::ZERO,
            (true, true) => STRAGGLE,
            (false, _) => DRAIN,
        };
        self.exit.as_ref().map(|(_, at)| *at + pause)
    }

    fn end(&mut self) {
        let Some((mut exit, exited)) = self.exit.take() else { return };
        self.streams.drain(&mut self.log);
        exit.limit = self
            .log
            .record
            .cgroups
            .iter()
            .find(|cgroup| has_struck(cgroup))
            .map(|cgroup| cgroup.limit.clone())
            .unwrap_or_default();
        (exit.at, exit.asked_to_stop) = (sidework_proto::time::now(), self.terminated || self.kill_at.is_some());
        self.log.record.ending = Some(Ending::Exit(exit));
        self.report_at = Some(exited);
    }

    fn report(&mut self, now: Instant) {
        if self.report_at.take_if(|at| *at <= now).is_some() {
            if self.log.record.ending.is_some() {
                let alive = self.tree().iter().filter(|process| !process.zombie).count();
                self.log.record.leftovers = alive.max(1) as u32;
            }
            self.log.publish();
            self.keeper.link.send(Report::Record(self.log.record.clone()));
            // It is here to stay, so what its spawn needed is worth giving back.
            sys::trim_heap();
        }
        if let Some(errno) = self.streams.feed() {
            self.log.record.last_input = self.streams.last_taken();
            self.keeper.link.send(Report::InputResult(errno));
        }
        if self.watched.take_if(|length| self.log.total() > *length).is_some() {
            self.keeper.link.send(Report::Grown(self.log.total()));
        }
        // At each doubling, so that many middling logs cannot hide from the runner's total.
        let step = self.reported_stored.max(4096).min(self.report_step);
        if self.report_at.is_none() && self.log.stored().abs_diff(self.reported_stored) >= step {
            self.reported_stored = self.log.stored();
            self.keeper.link.send(Report::Stored(self.reported_stored));
        }
    }
}

fn has_struck(cgroup: &Cgroup) -> bool {
    let events = fs::read_to_string(Path::new(&cgroup.path).join(&cgroup.events_file)).unwrap_or_default();
    events.lines().filter_map(|line| line.split_once(' ')).any(|(key, count)| key == cgroup.events_key && count != "0")
}
