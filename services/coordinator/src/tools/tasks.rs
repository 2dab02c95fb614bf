//! Bash, the tools that look after any task, and AskUserQuestion.

use std::time::Duration;

use serde_json::Value;
use sidework_output::{Chunk, Medium, VIEW_BYTES};
use sidework_proto::{
    Result, fail, time,
    v1::{start_task_request::Spec, *},
};

use super::{
    Call,
    records::{self, Record, or_placeholder},
    success,
};
use crate::{
    calls::{control, output, wait},
    notices,
};

/// How long a command may take for a caller that could not look after it in the background.
const UNATTENDED_LIMIT: Duration = Duration::from_secs(600);

/// What is said of any task that goes on in the background.
pub fn receipt(record: Record, task: &Task, no_wake: bool) -> Record {
    record
        .with("automatic_notification", !no_wake)
        .with("next_step", format_args!("{} Go on with other work, or use WaitFor; do not poll.", super::told(no_wake)))
        .with(
            "human_shell_hint",
            match task.question() {
                Some(_) => format!("A person can answer it with `sidework answer {}`.", task.task_id),
                None => format!("A person can watch it with `sidework output -f {}`.", task.task_id),
            },
        )
}

fn command_ended(task: &Task, output: &Output) -> String {
    let mut lines = vec![or_placeholder(output.text.trim_end_matches('\n')).to_owned()];
    lines.extend((task.status() != TaskStatus::Completed).then(|| format!("The command {}.", notices::outcome(task))));
    lines.extend(notices::aftermath(task, output));
    if output.truncated {
        let pointer = Record::default().with("task_id", &task.task_id).with("output_path", &output.output_path);
        lines.push(
            pointer
                .with("output_size_bytes", output.total_bytes)
                .with("next_step", records::paging_hint(task))
                .to_string(),
        );
    }
    lines.join("\n")
}

fn command_detached(task: &Task, output: &Output, no_wake: bool) -> String {
    let record = Record::default()
        .with("task_id", &task.task_id)
        .maybe("pid", task.process().map(|process| process.pid))
        .with("description", &task.description)
        .with("status", task.status().word());
    match task.background_reason() {
        BackgroundReason::Requested => receipt(record, task, no_wake),
        _ => receipt(record, task, no_wake).section("foreground_output:", or_placeholder(&output.text)),
    }
    .to_string()
}

impl Call<'_> {
    fn seconds(&self, name: &str) -> Option<prost_types::Duration> {
        self.number(name).map(|seconds| time::to_wire(Duration::from_secs(seconds as u64)))
    }

    pub(super) async fn bash(&self) -> Result<CallToolResponse> {
        let background = self.flag("run_in_background") == Some(true);
        let can_look_after = ["TaskList", "TaskOutput", "TaskStop"].iter().all(|tool| self.has_tool(tool));
        let (timeout, detach_after) = match (background, can_look_after) {
            (true, true) => (self.seconds("timeout").filter(|_| self.flag("disable_timeout") != Some(true)), None),
            (true, false) => fail!(
                NotPermitted,
                "a background command needs TaskList, TaskOutput and TaskStop, which you lack; run it in the foreground"
            ),
            (false, true) => (None, self.seconds("timeout")),
            (false, false) => {
                (self.seconds("timeout").or(Some(time::to_wire(UNATTENDED_LIMIT))), Some(Default::default()))
            }
        };
        let spec = ProcessSpec {
            command: self.text("command"),
            cwd: self.text("cwd"),
            open_stdin: self.flag("open_stdin") == Some(true),
            terminal: (self.flag("terminal") == Some(true)).then(TerminalSize::default),
            ..ProcessSpec::default()
        };
        let request = StartTaskRequest {
            description: self.text("description"),
            run_in_background: Some(background),
            timeout,
            detach_after,
            ..Default::default()
        };
        self.conclude(self.start(Spec::Process(spec), request).await?, command_ended, |task, output| {
            command_detached(task, output, self.no_wake)
        })
        .await
    }

    pub(super) async fn task_list(&self) -> Result<CallToolResponse> {
        let (active_only, limit) = (self.flag("active_only"), self.number("limit").unwrap_or(0) as i32);
        let page =
            control::list_tasks(self.caller, ListTasksRequest { active_only, limit, ..Default::default() }).await?;
        let more = if page.next_page_token.is_empty() { "" } else { "\n[Older tasks are not shown.]" };
        Ok(success(records::list(&page.tasks, active_only != Some(false)) + more))
    }

    pub(super) async fn task_output(&self) -> Result<CallToolResponse> {
        let task_id = self.text("task_id");
        let heading = |task: &Task| {
            Record::default()
                .with("retrieval_status", if task.is_running() { "not_ready" } else { "success" })
                .task(task)
        };
        if let Some(offset) = self.number("offset") {
            let read = output::read_output(
                self.caller,
                ReadOutputRequest { task_id, offset, max_bytes: VIEW_BYTES as i64, ..Default::default() },
            )
            .await?;
            let chunk = Chunk { start: (read.next_offset as u64) - read.data.len() as u64, data: read.data.into() };
            let task = read.task.unwrap_or_default();
            let medium = if task.process().is_some() { Medium::Screen } else { Medium::Text };
            let (text, next_offset) = sidework_output::page(medium, &chunk, read.total_bytes as u64);
            let record = heading(&task)
                .with("output_size_bytes", read.total_bytes)
                .with("next_offset", next_offset)
                .maybe("skipped_bytes", Some(read.skipped_bytes).filter(|skipped| *skipped > 0))
                .with("output_notice", read.notice);
            return Ok(success(record.section("[output]", or_placeholder(&text)).to_string()));
        }
        let found = output::get_task_output(
            self.caller,
            GetTaskOutputRequest { task_id: task_id.clone(), ..Default::default() },
        )
        .await?;
        let (task, view) = (found.task.unwrap_or_default(), found.output.unwrap_or_default());
        if task.is_running() && task.process().is_some_and(|process| process.terminal) {
            let screen = output::get_screen(self.caller, GetScreenRequest { task_id, ..Default::default() })
                .await?
                .screen
                .unwrap_or_default();
            let record = heading(&task)
                .with("output_size_bytes", screen.next_offset)
                .with("full_output_hint", records::paging_hint(&task));
            return Ok(success(record.section("[screen]", or_placeholder(&screen.text)).to_string()));
        }
        Ok(success(heading(&task).output(&task, &view).to_string()))
    }

    pub(super) async fn task_stop(&self) -> Result<CallToolResponse> {
        let reason = Some(self.text("reason"))
            .filter(|reason| !reason.trim().is_empty())
            .unwrap_or("Stopped by TaskStop".into());
        let request = StopTaskRequest {
            task_id: self.text("task_id"),
            reason,
            suppress_notification: true,
            ..Default::default()
        };
        let task = control::stop_task(self.caller, request).await?.task.unwrap_or_default();
        let survivors = task.process().filter(|_| task.stopping).map(|process| format!("{:?}", process.live_pids));
        let record = Record::default()
            .with("task_id", &task.task_id)
            .with("status", task.status().word())
            .with("reason", &task.stop_reason);
        Ok(success(
            record.maybe("stopping", task.stopping.then_some(true)).maybe("surviving_pids", survivors).to_string(),
        ))
    }

    pub(super) async fn task_input(&self) -> Result<CallToolResponse> {
        let task_id = self.text("task_id");
        let before = ReadOutputRequest { task_id: task_id.clone(), max_bytes: 1, ..Default::default() };
        let offset = output::read_output(self.caller, before).await?.total_bytes;
        let (data, close) = (self.text("text").into_bytes(), self.flag("close") == Some(true));
        let record =
            Record::default().with("task_id", &task_id).with("written_bytes", data.len()).with("offset", offset);
        control::write_input(
            self.caller,
            WriteInputRequest { task_id, data: data.into(), close, ..Default::default() },
        )
        .await?;
        Ok(success(record.to_string()))
    }

    pub(super) async fn wait_for(&self) -> Result<CallToolResponse> {
        let listed = self.arguments["task_ids"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let named = self.arguments["task_id"].as_str().filter(|task_id| !task_id.is_empty());
        let limit =
            Duration::from_secs(self.number("timeout").unwrap_or(0) as u64).min(self.max_wait.unwrap_or(Duration::MAX));
        let request = WaitForRequest {
            task_ids: named.into_iter().chain(listed).map(String::from).collect(),
            all: self.flag("all") == Some(true),
            timeout: Some(time::to_wire(limit)),
            pattern: self.text("pattern"),
            offset: self.number("offset").unwrap_or(0),
            port: self.number("port").unwrap_or(0) as i32,
            request_id: self.request_id.clone(),
            ..Default::default()
        };
        let waited = wait::wait_for(self.caller, request).await?;
        let (status, waited_ms) = match waited.outcome() {
            WaitOutcome::Ended => ("completed", self.began.elapsed().as_millis()),
            WaitOutcome::Matched => ("matched", self.began.elapsed().as_millis()),
            WaitOutcome::TimedOut => ("timed_out", self.began.elapsed().as_millis()),
            WaitOutcome::NoTasks | WaitOutcome::Unspecified => ("no_tasks", 0),
        };
        let first = waited.ended.first().and_then(|ended| ended.task.as_ref()).map(|task| task.task_id.as_str());
        let mut record = Record::default()
            .with("wait_status", status)
            .maybe("task_id", first.or(named))
            .with("waited_ms", waited_ms)
            .with("timeout_ms", limit.as_millis())
            .with("matched_line", &waited.matched_line)
            .maybe("next_offset", Some(waited.next_offset).filter(|offset| *offset > 0));
        // All of them count as delivered, so each shows its output, and together no more than two views' worth.
        let share = (VIEW_BYTES / waited.ended.len().saturating_sub(1).max(1)).max(200);
        let mut ended =
            waited.ended.into_iter().map(|ended| (ended.task.unwrap_or_default(), ended.output.unwrap_or_default()));
        let describe = |task: &Task, output: &Output| {
            Record::default().task(task).output(task, &Output { text: records::defuse(&output.text), ..output.clone() })
        };
        let finished = records::join(ended.next().map(|(task, output)| describe(&task, &output)));
        let others = records::join(ended.map(|(task, output)| describe(&task, &notices::tail_of(&output, share))));
        let running = control::list_tasks(self.caller, ListTasksRequest::default()).await?.tasks;
        let running = if running.is_empty() { String::new() } else { records::list(&running, true) };
        for (heading, text) in
            [("[finished]", finished), ("[completed_during_wait]", others), ("[still_running]", running)]
        {
            record = if text.is_empty() { record } else { record.section(heading, &text) };
        }
        Ok(success(record.to_string()))
    }

    pub(super) async fn ask_user(&self) -> Result<CallToolResponse> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let each = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
        let item = |item: Value| QuestionItem {
            question: text(&item["question"]),
            header: text(&item["header"]),
            options: each(&item["options"])
                .map(|option| QuestionOption {
                    label: text(&option["label"]),
                    description: text(&option["description"]),
                })
                .collect(),
            multi_select: item["multi_select"] == true,
        };
        let spec = Spec::Question(QuestionSpec { items: each(&self.arguments["questions"]).map(item).collect() });
        let started = self
            .start(spec, StartTaskRequest { run_in_background: self.flag("background"), ..Default::default() })
            .await?;
        let ended = |task: &Task, output: &Output| match task.status() {
            TaskStatus::Completed => output.text.clone(),
            _ => format!("The question {}. No option was chosen.", notices::outcome(task)),
        };
        let detached = |task: &Task, _: &Output| {
            let record = Record::default()
                .with("task_id", &task.task_id)
                .with("description", &task.description)
                .with("status", task.status().word());
            receipt(record, task, self.no_wake).to_string()
        };
        self.conclude(started, ended, detached).await
    }
}
