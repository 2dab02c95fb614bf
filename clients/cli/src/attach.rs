//! Connects the person's terminal to a command.

use anyhow::{Context as _, Result};
use futures::TryStreamExt;
use sidework_client::{call, v1::*};
use tokio::signal::unix::{SignalKind, signal};

use crate::{Context, print, run::write_chunk, terminal};

const CTRL_BRACKET: u8 = 0x1d;
/// How much earlier output a command without a terminal shows first.
const LOOK_BACK: i64 = 4096;

pub async fn attach(context: &Context, task_id: &str) -> Result<u8> {
    let (client, task_id) = (&context.client, task_id.to_owned());
    let found = call!(client.tasks.get_task_output(GetTaskOutputRequest {
        task_id: task_id.clone(),
        max_bytes: 1,
        ..Default::default()
    }))
    .await?;
    let task = found.task.unwrap_or_default();
    let process =
        task.process().context("only a command can be attached to; for an agent use `sidework agents attach`")?;
    let mut offset = (found.output.unwrap_or_default().total_bytes - LOOK_BACK).max(0);
    let redraw = process.terminal && task.is_running() && terminal::is_attended();
    if redraw {
        let screen =
            call!(client.tasks.get_screen(GetScreenRequest { task_id: task_id.clone(), ..Default::default() }))
                .await?
                .screen
                .unwrap_or_default();
        print::raw(&screen.redraw, OutputStream::Stdout)?;
        offset = screen.next_offset;
    }
    let typing = async {
        let left =
            if process.accepts_input { feed(context, &task).await } else { terminal::await_key(CTRL_BRACKET).await };
        if !left {
            std::future::pending().await
        }
    };
    let ended = tokio::select! {
        ended = follow(context, &task_id, offset) => Some(ended?),
        () = typing => None,
    };
    print::note(ended.as_ref().map_or_else(|| format!("\n{task_id} is still running."), print::summary));
    Ok(ended.as_ref().map_or(0, print::exit_code))
}

/// Prints the output until the task ends, and returns the task.
pub async fn follow(context: &Context, task_id: &str, offset: i64) -> Result<Task> {
    let mut chunks = Box::pin(context.client.follow(task_id, offset));
    loop {
        let chunk = chunks.try_next().await?.context("the server ended the stream early")?;
        if context.json {
            print::json("FollowOutputResponse", &chunk)?;
        } else {
            write_chunk(task_id, &chunk.data, chunk.skipped_bytes, chunk.stream()).await?;
        }
        if let Some(task) = chunk.task {
            return Ok(task);
        }
    }
}

/// Sends stdin, and the window's size, to a command. True if the person asked to leave, and false once the input is over.
pub async fn feed(context: &Context, task: &Task) -> bool {
    let (client, task_id) = (&context.client, &task.task_id);
    let raw = task.process().is_some_and(|process| process.terminal).then(terminal::Modes::raw).flatten();
    let lines = raw.is_none().then(|| terminal::Modes::lines_until(CTRL_BRACKET)).flatten();
    let resize = async {
        let Some(mut resized) = raw.as_ref().and_then(|_| signal(SignalKind::window_change()).ok()) else {
            return std::future::pending().await;
        };
        loop {
            let TerminalSize { rows, columns } = terminal::size().unwrap_or_default();
            let _ = call!(client.tasks.resize_terminal(ResizeTerminalRequest {
                task_id: task_id.clone(),
                rows,
                columns,
                ..Default::default()
            }))
            .await;
            resized.recv().await;
        }
    };
    let relay = async {
        let mut input = terminal::input();
        loop {
            let typed = input.recv().await;
            let (close, mut data) = (typed.is_none(), typed.unwrap_or_default());
            let leave = data.iter().position(|key| (raw.is_some() || lines.is_some()) && *key == CTRL_BRACKET);
            data.truncate(leave.unwrap_or(usize::MAX));
            let request =
                WriteInputRequest { task_id: task_id.clone(), data: data.into(), close, ..Default::default() };
            match client.tasks().write_input(request).await.map_err(sidework_client::Error::from) {
                _ if leave.is_some() => return true,
                // Sending it again could type it twice.
                Err(error) if error.is_transient() => {
                    print::note("[sidework: the server restarted, and some input may have been lost]\r")
                }
                sent if sent.is_err() || close => return false,
                _ => {}
            }
        }
    };
    tokio::select! { left = relay => left, never = resize => never }
}
