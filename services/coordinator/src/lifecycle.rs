//! The life of a task of any kind, as a pure function from state, event and time to the next state.
//!
//! It returns no effects. Whatever is owed (a signal, a wake-up, a notification) can be read off the state,
//! so recovery after a crash needs no code of its own. This state is stored as JSON: only add to it.

use serde::{Deserialize, Serialize};
use sidework_proto::time::Millis;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Life {
    pub phase: Phase,
    pub mode: Mode,
    pub deadline: Option<Millis>,
    /// Under way, on the task or on what an ended task left running.
    pub stop: Option<Stop>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Phase {
    Running,
    /// Its own work is over, but it reads as running until all that it started is gone too.
    Draining(Ending),
    Ended {
        ending: Ending,
        at: Millis,
        leftovers: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Mode {
    /// A call collects the ending, unless that call is gone and not back by `caller_due`.
    Foreground {
        detach_at: Option<Millis>,
        caller_due: Option<Millis>,
    },
    Background(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Why {
    Requested,
    AutoDetached,
    Detached,
    CallerLost,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Stop {
    pub cause: Cause,
    pub at: Millis,
    /// `None` once the grace is over.
    pub force_at: Option<Millis>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Cause {
    pub by: Actor,
    pub reason: String,
    /// The owner asked for it, or has gone, so there is nobody to notify.
    pub quiet: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum Actor {
    #[default]
    Nobody,
    Host,
    Agent(String),
    Deadline,
    Parent,
    SessionClose,
    Shutdown,
    AutoRelease,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Ending {
    pub status: Status,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Status {
    Completed,
    Failed,
    TimedOut,
    Killed,
    Lost,
}

/// All that a kind can say about its work.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Succeeded,
    Failed(String),
    Stopped,
    Gone(String),
}

#[derive(Clone, Debug)]
pub enum Event {
    Stop {
        cause: Cause,
        grace: Millis,
    },
    /// `leftovers`: the work is over, but processes of it live on.
    Reported {
        report: Report,
        leftovers: bool,
    },
    Drained,
    Detach,
    CallerLeft {
        patience: Millis,
    },
    CallerBack,
    /// Fires whatever is due. `grace` is for a deadline's stop.
    Tick {
        grace: Millis,
    },
}

impl Life {
    pub fn step(mut self, event: Event, now: Millis) -> Life {
        match event {
            Event::Stop { cause, grace } => self.ask_to_stop(cause, grace, now),
            Event::Reported { report, leftovers } => self.hear(report, leftovers, now),
            Event::Drained => {
                if let Phase::Draining(ending) = self.phase {
                    (self.phase, self.stop) = (Phase::Ended { ending, at: now, leftovers: false }, None);
                }
            }
            Event::Detach if self.is_running() && !self.is_background() => self.mode = Mode::Background(Why::Detached),
            Event::Detach => {}
            Event::CallerLeft { patience } => {
                if let Mode::Foreground { caller_due, .. } = &mut self.mode {
                    caller_due.get_or_insert(now + patience);
                }
            }
            Event::CallerBack => {
                if let Mode::Foreground { caller_due, .. } = &mut self.mode {
                    *caller_due = None;
                }
            }
            Event::Tick { grace } => self.tick(grace, now),
        }
        self
    }

    fn ask_to_stop(&mut self, cause: Cause, grace: Millis, now: Millis) {
        let force_at = (grace > 0).then_some(now + grace);
        if !self.is_active() {
            return;
        }
        if let Phase::Draining(ending) = &mut self.phase {
            ending.cause.quiet |= cause.waives_any_ending();
        }
        match &mut self.stop {
            // The first cause stands, and a repeat can only hurry it.
            Some(stop) => {
                stop.force_at = stop.force_at.min(force_at);
                stop.cause.quiet |= cause.waives_any_ending();
            }
            None => self.stop = Some(Stop { cause, at: now, force_at }),
        }
    }

    fn hear(&mut self, report: Report, leftovers: bool, now: Millis) {
        match &mut self.phase {
            // A task may not read as stopped while anything of it lives.
            Phase::Running if report == Report::Stopped && leftovers => {}
            Phase::Running => {
                let stop = self.stop.as_ref().map(|stop| stop.cause.clone()).unwrap_or_default();
                let unprompted = |reason| Cause { by: Actor::Nobody, reason, quiet: stop.waives_any_ending() };
                let (status, cause) = match report {
                    Report::Succeeded => (Status::Completed, unprompted(String::new())),
                    Report::Failed(reason) => (Status::Failed, unprompted(reason)),
                    Report::Gone(reason) => (Status::Lost, unprompted(reason)),
                    Report::Stopped if stop.by == Actor::Deadline => (Status::TimedOut, stop),
                    Report::Stopped => (Status::Killed, stop),
                };
                let ending = Ending { status, cause };
                self.phase =
                    if leftovers { Phase::Ended { ending, at: now, leftovers } } else { Phase::Draining(ending) };
            }
            // Reports repeat after a reconnect; the first ending stands.
            Phase::Draining(_) => {}
            Phase::Ended { leftovers: remaining, .. } => {
                *remaining &= leftovers;
                self.stop.take_if(|_| !*remaining);
            }
        }
    }

    fn tick(&mut self, grace: Millis, now: Millis) {
        let due = |at: Option<Millis>| at.is_some_and(|at| at <= now);
        if due(self.armed(self.deadline)) {
            self.ask_to_stop(Cause { by: Actor::Deadline, ..Cause::default() }, grace, now);
        }
        if let Some(stop) = &mut self.stop {
            stop.force_at.take_if(|at| *at <= now);
        }
        match self.mode {
            Mode::Foreground { caller_due, .. } if due(caller_due) => self.mode = Mode::Background(Why::CallerLost),
            Mode::Foreground { detach_at, .. } if due(self.armed(detach_at)) => {
                self.mode = Mode::Background(Why::AutoDetached)
            }
            Mode::Foreground { .. } | Mode::Background(_) => {}
        }
    }

    /// A stop or an ending disarms the deadline and the auto-detach.
    fn armed(&self, timer: Option<Millis>) -> Option<Millis> {
        timer.filter(|_| self.is_working())
    }

    /// When the next `Tick` is needed.
    pub fn wake_at(&self) -> Option<Millis> {
        let (detach_at, caller_due) = match self.mode {
            Mode::Foreground { detach_at, caller_due } => (detach_at, caller_due),
            Mode::Background(_) => (None, None),
        };
        let force_at = self.stop.as_ref().and_then(|stop| stop.force_at);
        [self.armed(self.deadline), self.armed(detach_at), caller_due, force_at].into_iter().flatten().min()
    }

    /// Neither ended nor on its way there.
    pub fn is_working(&self) -> bool {
        self.phase == Phase::Running && self.stop.is_none()
    }

    pub fn is_running(&self) -> bool {
        self.ending().is_none()
    }

    /// Running, or ended with processes left over.
    pub fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Ended { leftovers: false, .. })
    }

    pub fn is_background(&self) -> bool {
        matches!(self.mode, Mode::Background(_))
    }

    pub fn caller_is_away(&self) -> bool {
        matches!(self.mode, Mode::Foreground { caller_due: Some(_), .. })
    }

    pub fn ending(&self) -> Option<&Ending> {
        if let Phase::Ended { ending, .. } = &self.phase { Some(ending) } else { None }
    }

    /// Turns true at most once and stays so: that is the moment to put the ending in the owner's inbox.
    pub fn owes_notification(&self) -> bool {
        self.is_background() && self.ending().is_some_and(|ending| !ending.cause.quiet)
    }
}

impl Cause {
    /// An owner that stops a task is told the ending in its reply. One that has gone still needs to hear
    /// of any ending that its leaving did not cause.
    fn waives_any_ending(&self) -> bool {
        self.quiet && !self.by.cuts_short()
    }
}

impl Actor {
    /// Whether the owner left or the server did, so that the work is unfinished rather than unwanted.
    pub fn cuts_short(&self) -> bool {
        matches!(self, Actor::SessionClose | Actor::Shutdown)
    }

    pub fn name(&self) -> &str {
        match self {
            Actor::Nobody => "",
            Actor::Host => "host",
            Actor::Agent(agent_id) => agent_id,
            Actor::Deadline => "deadline",
            Actor::Parent => "parent",
            Actor::SessionClose => "session_close",
            Actor::Shutdown => "shutdown",
            Actor::AutoRelease => "auto_release",
        }
    }
}

#[cfg(test)]
mod tests;
