//! What a model is told unasked: notifications and reminders. Whatever came from a user or a command is escaped.

use sidework_output::{one_line, shorten};
use sidework_proto::{
    time,
    v1::{Output, QuestionState, Task, TaskStatus},
};

use crate::{ledger::task_row::TaskRow, tools::records};

pub const TAIL_BYTES: usize = 3000;
const ANSWER_BYTES: i64 = 16_000;
/// A reminder names this many tasks at most.
const REMINDED: usize = 300;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn attribute(text: &str) -> String {
    escape(&one_line(text)).replace('"', "&quot;")
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", attribute(text))
}

/// The last `max` bytes of a view.
pub fn tail_of(output: &Output, max: usize) -> Output {
    let text = shorten(&output.text, max).to_owned();
    let cut = (output.text.len() - text.len()) as i64;
    Output { truncated: output.truncated || cut > 0, omitted_bytes: output.omitted_bytes + cut, text, ..output.clone() }
}

/// How it ended, as the rest of a sentence that begins with the task.
pub fn outcome(task: &Task) -> String {
    let mut sentence = match (task.status(), task.stopped_by.as_str()) {
        (TaskStatus::Completed, _) => "completed".to_owned(),
        (TaskStatus::TimedOut, _) if task.question().is_some() => "expired without an answer".into(),
        (TaskStatus::TimedOut, _) => "timed out".into(),
        (TaskStatus::Killed, "host") => "was stopped by the user".into(),
        (TaskStatus::Killed, by) if by.contains('-') => format!("was stopped by {by}"),
        (TaskStatus::Killed, _) => "was stopped".into(),
        (TaskStatus::Lost, _) => "was lost".into(),
        (TaskStatus::Failed, _) => "failed".into(),
        (TaskStatus::Running | TaskStatus::Unspecified, _) => "is still running".into(),
    };
    match task.process().map(|process| (process.exit_code, process.signal)) {
        Some((Some(code), _)) => sentence += &format!(" with exit code {code}"),
        Some((None, signal @ 1..)) => {
            let name = nix::sys::signal::Signal::try_from(signal).map(|signal| format!(" ({signal})"));
            sentence += &format!(", ended by signal {signal}{}", name.unwrap_or_default());
        }
        _ => {}
    }
    if !task.stop_reason.is_empty() {
        sentence += &format!(": {}", one_line(&task.stop_reason));
    }
    sentence
}

pub fn resume_hint(agent_id: &str) -> String {
    format!(
        "To continue it, call Agent with resume=\"{agent_id}\" (the agent_id, not the task id), in the foreground or the background. \
         It keeps its context, but a tool call that was under way may need repeating."
    )
}

/// What an ended task leaves for its owner to know, beyond its outcome.
pub fn aftermath(task: &Task, output: &Output) -> Vec<String> {
    let mut lines: Vec<String> = task.agent().map(|turn| turn.notices.clone()).unwrap_or_default();
    if let Some(count @ 1..) = task.process().map(|process| process.leftover_processes) {
        lines.push(format!(
            "It left {count} process(es) running, which still log to {0}; TaskStop {0} ends them.",
            task.task_id
        ));
    }
    if let Some(progress) = task.workflow().and_then(|run| run.progress.as_ref()) {
        let (done, failed, cached) = (progress.agents_completed, progress.agents_failed, progress.agents_cached);
        lines.push(format!("Agents: {done} completed ({cached} of them cached), {failed} failed."));
    }
    lines.extend((!output.notice.is_empty()).then(|| format!("Note: {}.", output.notice)));
    lines
}

pub fn notification(id: &str, task: &Task, output: &Output) -> String {
    let (task_id, status) = (&task.task_id, task.status().word());
    let agent_id = task.agent().map(|turn| format!(" agent_id=\"{}\"", turn.agent_id)).unwrap_or_default();
    let answer =
        task.question().filter(|_| task.status() == TaskStatus::Completed && output.total_bytes <= ANSWER_BYTES);
    let response =
        answer.map(|question| if question.state() == QuestionState::Answered { "answered" } else { "dismissed" });
    let seconds =
        task.ended_at.zip(task.started_at).map_or(0, |(end, start)| time::instant(&end) - time::instant(&start)) as f64
            / 1000.0;
    let mut lines = vec![
        format!(
            "<notification id=\"{id}\" category=\"task\" type=\"task.{status}\" source_kind=\"background_task\" source_id=\"{task_id}\"{agent_id}>"
        ),
        format!("Title: Background {} {}", task.kind, response.unwrap_or(status)),
        format!("Severity: {}", if task.status() == TaskStatus::Completed { "info" } else { "warning" }),
        format!("Wall time: {seconds:.3} seconds"),
    ];
    if let Some(response) = response {
        lines.push(format!("The user {response} {}.", quoted(&task.description)));
        lines.push(format!("<answer>\n{}\n</answer>", escape(&output.text)));
    } else {
        let name = task.workflow().map(|run| format!("The workflow {}: ", quoted(&run.name))).unwrap_or_default();
        lines.push(format!("{name}{} {}.", quoted(&task.description), escape(&outcome(task))));
        lines.extend(aftermath(task, output).iter().map(|line| escape(&one_line(line))));
        let unfinished = task.agent().filter(|turn| !turn.one_shot && task.status() != TaskStatus::Completed);
        lines.extend(unfinished.map(|turn| resume_hint(&turn.agent_id)));
        // An agent's or a workflow's output is its result, which is the very thing that the owner waits for.
        let is_result = task.agent().is_some() || task.workflow().is_some();
        lines.extend(output_block(&if is_result { output.clone() } else { tail_of(output, TAIL_BYTES) }));
    }
    lines.push("</notification>".into());
    lines.join("\n")
}

fn output_block(output: &Output) -> Option<String> {
    let (total, truncated, text) = (output.total_bytes, output.truncated, output.text.trim_end_matches('\n'));
    let (tag, attributes) = match output.output_path.as_str() {
        "" => (
            "output-preview",
            format!("bytes=\"{}\" total_bytes=\"{total}\" truncated=\"{truncated}\"", output.text.len()),
        ),
        path => ("output-file", format!("path={} bytes=\"{total}\"", quoted(path))),
    };
    let intro = if truncated {
        "The end of the output follows; TaskOutput reads the rest by offset."
    } else {
        "The whole output follows."
    };
    (total > 0).then(|| format!("<{tag} {attributes}>\n{intro}\n{}\n</{tag}>", escape(text).replace('"', "&quot;")))
}

fn reminder(lines: impl IntoIterator<Item = String>) -> String {
    format!("<system-reminder>\n{}\n</system-reminder>", lines.into_iter().collect::<Vec<_>>().join("\n"))
}

fn task_lines<'a>(rows: impl ExactSizeIterator<Item = &'a TaskRow>) -> Vec<String> {
    let more = rows.len().checked_sub(REMINDED + 1).map(|more| format!("- and {} more; see TaskList", more + 1));
    let line = |row: &TaskRow| {
        let task = row.to_task();
        let (sort, resume) = match task.agent() {
            Some(turn) if !turn.one_shot && !task.is_running() => {
                ("subagent", format!(" Continue it with Agent(resume=\"{}\").", turn.agent_id))
            }
            Some(_) => ("subagent", String::new()),
            None => (if task.process().is_some() { "bash" } else { &task.kind }, String::new()),
        };
        format!("- {} {} ({sort}) {}.{resume}", task.task_id, quoted(&task.description), escape(&outcome(&task)))
    };
    rows.take(REMINDED).map(line).chain(more).collect()
}

/// Empty if there is nothing to tell.
pub fn restore_reminder(rows: &[TaskRow]) -> String {
    let intro = "This session has been restored. These tasks are from before that:".to_owned();
    let advice = "A task that was lost or stopped may have done part of its work, and a lost one may even be alive: \
                  check before you repeat it. WaitFor waits for those that are still running.";
    if rows.is_empty() {
        String::new()
    } else {
        reminder([intro].into_iter().chain(task_lines(rows.iter())).chain([advice.into()]))
    }
}

/// Empty if nothing is running.
pub fn compaction_reminder(tasks: &[Task]) -> String {
    let advice = "These tasks were started before the conversation was shortened, and are still active. Do not start them again. \
                  TaskList shows them, TaskOutput reads one and TaskStop ends one.";
    if tasks.is_empty() { String::new() } else { reminder([advice.into(), escape(&records::list(tasks, true))]) }
}

pub fn commands_still_running(rows: &[&TaskRow]) -> String {
    let intro = "You have given a final answer, but these commands of yours still have processes running:".to_owned();
    let advice = "Wait for those whose result you need, stop those that nobody needs, then give your whole final answer again. \
                  Any that you leave running pass to whoever started you.";
    reminder([intro].into_iter().chain(task_lines(rows.iter().copied())).chain([advice.into()]))
}
