//! A run's journal: every answer in the order that the script got it, and its progress for people.
//! Lines are stored as JSON: only add variants and fields with defaults.

use serde::{Deserialize, Serialize};
use sidework_output::{VIEW_BYTES, prefix};
use sidework_proto::{
    Result,
    v1::{RunEvent, RunEventKind},
};

use crate::records::Records;

#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Line {
    Phase {
        title: String,
    },
    Log {
        text: String,
    },
    /// From sidework rather than from the script.
    Warning {
        text: String,
    },
    Started {
        call: CallInfo,
        task_id: String,
    },
    Answered(Answered),
    Cancelled {
        call: CallInfo,
        task_id: String,
    },
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Answered {
    /// The script's number for what it asked.
    pub request: u32,
    pub answer: Answer,
    /// A timer and a script look-up have none.
    pub call: Option<CallInfo>,
    pub task_id: String,
    pub cached: bool,
    pub tokens: i64,
}

impl From<Answer> for Answered {
    fn from(answer: Answer) -> Answered {
        Answered { request: 0, answer, call: None, task_id: String::new(), cached: false, tokens: 0 }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct CallInfo {
    /// Among the run's `agent()` calls, from 1.
    pub number: i32,
    /// The digest of what was asked, and its occurrence among identical calls.
    pub key: String,
    pub label: String,
    pub phase: String,
}

/// The prelude reads this form.
#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Answer {
    Text {
        text: String,
    },
    Json {
        text: String,
    },
    /// The agent failed, and the script gets `null`.
    Failed {
        text: String,
    },
    /// Misuse is `fatal`: `parallel` and `pipeline` do not turn it into `null`.
    Thrown {
        text: String,
        fatal: bool,
    },
    Script {
        text: String,
        source: String,
    },
    Elapsed,
}

impl Answer {
    pub fn is_result(&self) -> bool {
        matches!(self, Answer::Text { .. } | Answer::Json { .. })
    }
}

impl Line {
    pub fn shown(self, position: i64) -> Option<RunEvent> {
        let plain = |kind: RunEventKind, text| RunEvent { position, kind: kind.into(), text, ..Default::default() };
        let about = |kind, call: CallInfo, task_id| RunEvent {
            call: call.number,
            phase: call.phase,
            task_id,
            ..plain(kind, call.label)
        };
        Some(match self {
            Line::Phase { title } => plain(RunEventKind::Phase, title),
            Line::Log { text } | Line::Warning { text } => plain(RunEventKind::Log, text),
            Line::Started { call, task_id } => {
                RunEvent { cached: task_id.is_empty(), ..about(RunEventKind::AgentStarted, call, task_id) }
            }
            Line::Cancelled { call, task_id } => {
                RunEvent { outcome: "cancelled".into(), ..about(RunEventKind::AgentEnded, call, task_id) }
            }
            Line::Answered(Answered { call, answer, task_id, cached, .. }) => {
                let outcome = if answer.is_result() { "completed" } else { "failed" }.into();
                let (Answer::Text { text }
                | Answer::Json { text }
                | Answer::Failed { text }
                | Answer::Thrown { text, .. }) = &answer
                else {
                    return None;
                };
                RunEvent {
                    outcome,
                    cached,
                    result: prefix(text, VIEW_BYTES).into(),
                    ..about(RunEventKind::AgentEnded, call?, task_id)
                }
            }
        })
    }
}

pub struct Journal<'a> {
    records: &'a Records,
    run_id: &'a str,
    stored: i64,
    unstored: Vec<Line>,
}

impl<'a> Journal<'a> {
    /// The journal, and its lines so far. A damaged one is an error in its place.
    pub async fn open(records: &'a Records, run_id: &'a str) -> Result<(Journal<'a>, Vec<Result<Line>>)> {
        let (positions, lines): (Vec<_>, _) = records.entries(run_id, 0, i64::MAX).await?.into_iter().unzip();
        Ok((Journal { records, run_id, stored: positions.last().copied().unwrap_or(0), unstored: Vec::new() }, lines))
    }

    pub fn add(&mut self, line: Line) {
        self.unstored.push(line);
    }

    pub async fn flush(&mut self) -> Result<()> {
        if !self.unstored.is_empty() {
            self.records.append(self.run_id, self.stored, &self.unstored).await?;
            self.stored += std::mem::take(&mut self.unstored).len() as i64;
        }
        Ok(())
    }
}
