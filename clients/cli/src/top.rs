//! `top`: the live tree of sessions and tasks, with the selected one's output.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use futures::{FutureExt, StreamExt};
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
    layout::{Constraint, Layout},
    style::{Color, Style, Stylize},
    widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap},
};
use sidework_client::{Client, call, time, v1::*};
use sidework_output::one_line;

use crate::{Context, print, questions, terminal};

/// How long an ended task stays on the screen.
const LINGER_MILLIS: i64 = 60_000;
const MOST_ENDED: usize = 200;

#[derive(Default)]
struct View {
    tasks: HashMap<String, Task>,
    selected: String,
    table: TableState,
    output: String,
    notice: String,
}

pub async fn run(context: &Context) -> Result<u8> {
    ensure!(terminal::is_attended(), "`top` needs a terminal; `sidework tasks --all-sessions` lists the same");
    let mut screen = ratatui::try_init()?;
    let outcome = watch(context, &mut screen).await;
    ratatui::restore();
    outcome.map(|()| 0)
}

async fn watch(context: &Context, screen: &mut DefaultTerminal) -> Result<()> {
    let client = &context.client;
    let subscribe = || {
        let open = async |client: Client, request| client.tasks().watch_tasks(request).await;
        // Without retries of its own, so that tasks which ended while the server was away are not kept as running.
        client
            .clone()
            .with_patience(Duration::ZERO)
            .resume(WatchTasksRequest { all_sessions: true, ..Default::default() }, open, |_, _| false)
            .boxed()
    };
    let (mut view, mut changes) = (View::default(), subscribe());
    for frame in 0u64.. {
        while let Some(change) = changes.next().now_or_never() {
            let Some(Ok(WatchTasksResponse { task: Some(task) })) = change else {
                view.tasks.retain(|_, task| !task.is_running());
                changes = subscribe();
                break;
            };
            view.tasks.insert(task.task_id.clone(), task);
        }
        let mut dirty = frame % 8 == 1;
        while event::poll(Duration::ZERO)? {
            dirty = true;
            let Event::Key(key) = event::read()? else { continue };
            let task_id = view.selected.clone();
            view.notice.clear();
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Up | KeyCode::Char('k') => view.step(-1),
                KeyCode::Down | KeyCode::Char('j') => view.step(1),
                _ if task_id.is_empty() => {}
                // It may take the whole grace, and the list shows how it goes.
                KeyCode::Char('s') => {
                    drop(tokio::spawn(call!(client.tasks.stop_task(StopTaskRequest { task_id, ..Default::default() }))))
                }
                KeyCode::Char('d') => {
                    let detached =
                        call!(client.tasks.detach_task(DetachTaskRequest { task_id, ..Default::default() })).await;
                    view.notice = detached.map_or_else(|error| error.message, |_| "It is in the background.".into());
                }
                KeyCode::Char('a') => {
                    ratatui::restore();
                    view.notice = questions::Respond::picking(task_id)
                        .execute(context)
                        .await
                        .map_or_else(|error| error.to_string(), |_| "Answered.".into());
                    *screen = ratatui::try_init()?;
                }
                _ => {}
            }
        }
        if dirty {
            view.forget_old();
            view.step(0);
            view.output = tokio::time::timeout(Duration::from_secs(1), detail(client, view.tasks.get(&view.selected)))
                .await
                .unwrap_or_default();
            screen.draw(|frame| view.draw(frame))?;
        }
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
    Ok(())
}

async fn detail(client: &Client, task: Option<&Task>) -> String {
    let Some(task) = task else { return "Nothing is running.".into() };
    let request = GetTaskOutputRequest { task_id: task.task_id.clone(), max_bytes: 8192, ..Default::default() };
    let output = client
        .tasks()
        .get_task_output(request)
        .await
        .ok()
        .and_then(|found| found.into_inner().output)
        .unwrap_or_default()
        .text;
    let state = match &task.details {
        _ if !task.is_running() => print::summary(task),
        Some(task::Details::Question(_)) => questions::describe(task),
        Some(task::Details::Agent(turn)) => {
            format!("{} on {}\n{}\n{}", turn.agent_id, turn.model, print::usage(turn.usage), turn.activity)
        }
        Some(task::Details::Workflow(WorkflowDetails { progress: Some(now), .. })) => {
            format!(
                "{}\n{} agents running, {} completed, {} failed",
                now.phase, now.agents_running, now.agents_completed, now.agents_failed
            )
        }
        _ => String::new(),
    };
    print::text(format!("{}\n{state}", output.trim_end()).trim_matches('\n')).replace('\t', "    ")
}

impl View {
    fn forget_old(&mut self) {
        let mut ends: Vec<i64> =
            self.tasks.values().filter_map(|task| task.ended_at.as_ref().map(time::instant)).collect();
        ends.sort_unstable_by(|one, other| other.cmp(one));
        let oldest = ends.get(MOST_ENDED).copied().unwrap_or(0).max(time::now() - LINGER_MILLIS);
        let lives = |task: &Task| task.process().is_some_and(|process| process.leftover_processes > 0);
        self.tasks.retain(|id, task| {
            *id == self.selected || lives(task) || task.ended_at.as_ref().is_none_or(|at| time::instant(at) > oldest)
        });
    }

    /// By session, each task under its parent, oldest first, with its depth.
    fn tree(&self) -> Vec<(usize, &Task)> {
        let path = |task| {
            let line: Vec<&Task> =
                std::iter::successors(Some(task), |task: &&Task| self.tasks.get(&task.parent_task_id)).collect();
            line.iter()
                .rev()
                .map(|task| (task.started_at.as_ref().map(time::instant), &task.task_id))
                .collect::<Vec<_>>()
        };
        let mut rows: Vec<_> = self.tasks.values().map(|task| (&task.session_id, path(task), task)).collect();
        rows.sort_by(|one, other| (one.0, &one.1).cmp(&(other.0, &other.1)));
        rows.into_iter().map(|(_, path, task)| (path.len(), task)).collect()
    }

    fn step(&mut self, by: isize) {
        let tree = self.tree();
        let at = tree
            .iter()
            .position(|(_, task)| task.task_id == self.selected)
            .map_or(0, |at| at.saturating_add_signed(by));
        self.selected = tree.get(at).or(tree.last()).map(|(_, task)| task.task_id.clone()).unwrap_or_default();
    }

    fn draw(&mut self, frame: &mut Frame) {
        let [list, output, keys] =
            Layout::vertical([Constraint::Fill(3), Constraint::Fill(2), Constraint::Length(1)]).areas(frame.area());
        let (mut rows, mut session, mut selected) = (Vec::new(), None, None);
        for (depth, task) in self.tree() {
            if session.replace(&task.session_id) != Some(&task.session_id) {
                rows.push(Row::new([one_line(&task.session_id).into_owned()]).bold());
            }
            selected = selected.or((task.task_id == self.selected).then_some(rows.len()));
            let of_agent =
                task.agent().and_then(|turn| turn.tree_usage).map(|usage| usage.input_tokens + usage.output_tokens);
            let tokens =
                of_agent.or(task.workflow().and_then(|run| run.progress.as_ref()).map(|now| now.output_tokens));
            let tokens = tokens
                .map(|count| if count < 10_000 { count.to_string() } else { format!("{}k", count / 1000) })
                .unwrap_or_default();
            let colour = match task.status() {
                TaskStatus::Running if task.question().is_some() => Color::Yellow,
                TaskStatus::Running => Color::Reset,
                TaskStatus::Completed => Color::Green,
                _ => Color::Red,
            };
            let name = format!("{}{}", " ".repeat(depth), task.task_id);
            rows.push(
                Row::new([name, print::status(task), print::elapsed(task), tokens, one_line(&task.description).into()])
                    .fg(colour),
            );
        }
        let status_width = self.tasks.values().map(|task| print::status(task).len() as u16).fold(9, u16::max);
        let widths = [22, status_width, 6, 6].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
        let header = Row::new(["SESSION AND TASK", "STATUS", "AGE", "TOKENS", "DESCRIPTION"]).underlined();
        self.table.select(selected);
        frame.render_stateful_widget(
            Table::new(rows, widths).header(header).row_highlight_style(Style::new().reversed()),
            list,
            &mut self.table,
        );

        let text = Paragraph::new(self.output.as_str()).wrap(Wrap { trim: false });
        let hidden = text.line_count(output.width).saturating_sub(output.height.saturating_sub(1).into());
        let pane = Block::new().borders(Borders::TOP).title(format!("{} ", self.selected));
        frame.render_widget(text.scroll((hidden as u16, 0)).block(pane), output);
        let help = format!("↑↓ select  s stop  d detach  a answer  q quit  {}", one_line(&self.notice));
        frame.render_widget(Paragraph::new(help).dim(), keys);
    }
}
