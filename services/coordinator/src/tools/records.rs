//! Tool results as `key: value` lines. A value never spans lines, so no text can pose as a field.

use std::fmt::{self, Display, Write};

use sidework_output::{one_line, prefix};
use sidework_proto::{
    time,
    v1::{Output, Task, TaskStatus, task::Details},
};

#[derive(Default)]
pub struct Record(String);

impl Record {
    /// An empty value is left out.
    pub fn with(mut self, key: &str, value: impl Display) -> Record {
        let value = value.to_string();
        if !value.is_empty() {
            let _ = writeln!(self.0, "{key}: {}", one_line(&value));
        }
        self
    }

    pub fn maybe(self, key: &str, value: Option<impl Display>) -> Record {
        self.each(key, value)
    }

    pub fn each(self, key: &str, values: impl IntoIterator<Item = impl Display>) -> Record {
        values.into_iter().fold(self, |record, value| record.with(key, value))
    }

    /// Free text under a heading.
    pub fn section(mut self, heading: &str, text: &str) -> Record {
        let _ = writeln!(self.0, "{heading}\n{}", text.trim_end_matches('\n'));
        self
    }

    pub fn task(self, task: &Task) -> Record {
        let record = self
            .with("task_id", &task.task_id)
            .with("description", &task.description)
            .with("status", task.status().word())
            .maybe("stopping", task.stopping.then_some(true))
            .maybe("unreachable", task.unreachable.then_some(true))
            .with("detached", task.background)
            .maybe("started_at", task.started_at.as_ref().map(time::instant))
            .maybe("ended_at", task.ended_at.as_ref().map(time::instant))
            .with("stop_reason", &task.stop_reason)
            .maybe(
                "timeout_ms",
                task.deadline.zip(task.started_at).map(|(end, start)| time::instant(&end) - time::instant(&start)),
            )
            .with("kind", &task.kind);
        let positive = |number: i32| (number > 0).then_some(number);
        match &task.details {
            Some(Details::Process(process)) => record
                .with("command", prefix(&process.command, 1000))
                .maybe("pid", positive(process.pid))
                .maybe("exit_code", process.exit_code)
                .maybe("signal", positive(process.signal))
                .maybe("leftover_processes", positive(process.leftover_processes)),
            Some(Details::Agent(turn)) => record
                .with("agent_id", &turn.agent_id)
                .with("subagent_type", &turn.subagent_type)
                .with("model", &turn.model)
                .with("thinking_effort", &turn.reasoning_effort)
                .with("activity", &turn.activity)
                .each("notice", &turn.notices),
            Some(Details::Question(question)) => record.with("question_count", question.items.len()),
            Some(Details::Workflow(run)) => {
                let progress = run.progress.clone().unwrap_or_default();
                let counts = format!(
                    "{} running, {} completed, {} failed",
                    progress.agents_running, progress.agents_completed, progress.agents_failed
                );
                record
                    .with("run_id", &run.run_id)
                    .with("name", &run.name)
                    .with("phase", &progress.phase)
                    .with("agents", counts)
            }
            Some(Details::External(work)) => record.with("activity", &work.activity),
            None => record,
        }
    }

    pub fn output(self, task: &Task, output: &Output) -> Record {
        let terminal_reason = match task.status() {
            TaskStatus::TimedOut => "timed_out",
            TaskStatus::Killed if !task.stop_reason.is_empty() => "stopped",
            TaskStatus::Failed if !task.stop_reason.is_empty() => "failed",
            _ => "",
        };
        let banner = format!("[Only the end is shown; {} earlier bytes are left out.]\n[output]", output.omitted_bytes);
        self.with("output_path", &output.output_path)
            .with("terminal_reason", terminal_reason)
            .with("output_size_bytes", output.total_bytes)
            .with("output_preview_bytes", output.text.len())
            .with("output_truncated", output.truncated)
            .with("full_output_available", output.total_bytes > 0 && output.notice.is_empty())
            .maybe("full_output_tool", output.truncated.then_some("TaskOutput"))
            .maybe("full_output_hint", output.truncated.then(|| paging_hint(task)))
            .with("output_notice", &output.notice)
            .section(if output.truncated { &banner } else { "[output]" }, or_placeholder(&output.text))
    }
}

impl Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.trim_end_matches('\n'))
    }
}

/// For text that more records follow: indents the lines that could pass for its end.
pub fn defuse(text: &str) -> String {
    let ends =
        |line: &str| ["---", "[finished]", "[completed_during_wait]", "[still_running]"].contains(&line.trim_end());
    text.split_inclusive('\n').flat_map(|line| [if ends(line) { " " } else { "" }, line]).collect()
}

pub fn paging_hint(task: &Task) -> String {
    format!("TaskOutput with task_id {} and offset 0 reads all of it, a part at a time.", task.task_id)
}

pub fn or_placeholder(text: &str) -> &str {
    if text.is_empty() { "[no output]" } else { text }
}

pub fn join(records: impl IntoIterator<Item = Record>) -> String {
    records.into_iter().map(|record| record.to_string()).collect::<Vec<_>>().join("\n---\n")
}

pub fn list(tasks: &[Task], active_only: bool) -> String {
    let heading = if active_only { "active_background_tasks" } else { "background_tasks" };
    let records = join(tasks.iter().map(|task| Record::default().task(task)));
    format!("{heading}: {}\n{records}", tasks.len()).trim_end().into()
}
