//! `run` and `start`, and staying in front of a task of any kind.

use std::{io::IsTerminal, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use futures::TryStreamExt;
use sidework_client::{
    call, time,
    v1::{start_task_request::Spec, *},
};

use crate::{Context, attach, duration, interruptions::Interruptions, print, terminal};

const CTRL_B: u8 = 2;

#[derive(Args)]
pub struct Start {
    /// A few words on what it does
    #[arg(long, short)]
    description: Option<String>,
    /// The folder to run in [default: this one]
    #[arg(long, short = 'C', value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable, or with NAME alone pass one on that looks secret
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Stop it after this long, such as 90s or 10m
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    /// Keep its input open: `run` feeds it from stdin, and `attach` can later
    #[arg(long, short = 'i')]
    stdin: bool,
    /// Give it a terminal
    #[arg(long, short)]
    terminal: bool,
    /// Keep stderr apart from stdout, at the cost of their exact order
    #[arg(long, conflicts_with = "terminal")]
    separate_stderr: bool,
    /// Limit its memory, such as 512MiB; needs a cgroup
    #[arg(long, value_name = "SIZE")]
    memory: Option<bytesize::ByteSize>,
    /// Limit its number of processes; needs a cgroup
    #[arg(long, value_name = "COUNT")]
    processes: Option<i32>,
    /// Repeating a start with the same id gives the same task
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// One shell command line, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub struct Run {
    /// Move it to the background after this long
    #[arg(long, value_parser = duration, value_name = "TIME")]
    detach_after: Option<Duration>,
    #[command(flatten)]
    start: Start,
}

impl Start {
    fn request(self, context: &Context, background: bool) -> Result<StartTaskRequest> {
        let variable = |given: &String| match given.split_once('=') {
            Some((name, value)) => Ok((name.into(), value.into())),
            None => std::env::var(given)
                .map(|value| (given.clone(), value))
                .with_context(|| format!("cannot pass {given} on")),
        };
        let command = match &self.command[..] {
            [line] => line.clone(),
            [line, option, ..] if line.contains(' ') && option.starts_with('-') => {
                bail!("put options such as {option} before the command")
            }
            words => shlex::try_join(words.iter().map(String::as_str))?,
        };
        let spec = ProcessSpec {
            command,
            argv: Vec::new(),
            cwd: context.folder(self.cwd.as_ref())?,
            env: self.env.iter().map(variable).collect::<Result<_>>()?,
            open_stdin: self.stdin,
            terminal: self.terminal.then(|| terminal::size().unwrap_or_default()),
            separate_stderr: self.separate_stderr,
            umask: context.local.then(own_umask),
            limits: Some(ProcessLimits {
                memory_bytes: self.memory.map_or(0, |size| size.as_u64() as i64),
                processes: self.processes.unwrap_or(0),
            }),
        };
        Ok(StartTaskRequest {
            description: self.description.unwrap_or_default(),
            request_id: self.request_id.unwrap_or_default(),
            run_in_background: Some(background),
            ..context.start_request(Spec::Process(spec), self.timeout)
        })
    }

    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let started = context.client.start(self.request(context, true)?).await?;
        context.show(&started, |started| started.task.clone().unwrap_or_default().task_id)
    }
}

impl Run {
    pub(crate) async fn execute(self, context: &Context) -> Result<u8> {
        let detach_after = Some(time::to_wire(self.detach_after.unwrap_or_default()));
        in_front(context, StartTaskRequest { detach_after, ..self.start.request(context, false)? }).await
    }
}

/// It can be read only by setting it.
fn own_umask() -> i32 {
    let mask = nix::sys::stat::umask(nix::sys::stat::Mode::empty());
    nix::sys::stat::umask(mask);
    mask.bits() as i32
}

/// Shows a task's output until it ends or is detached. Ctrl-C stops it, and a second one forces it.
pub async fn in_front(context: &Context, request: StartTaskRequest) -> Result<u8> {
    let interruptions = Interruptions::listen()?;
    let code = tokio::select! {
        code = attend(context, request, &interruptions) => code,
        // With the server away there is nothing to stop, and the person must still get their prompt back.
        () = interruptions.reach(3) => Err(anyhow::anyhow!("gave up waiting; the task may still be running")),
    };
    interruptions.pass_on();
    code
}

async fn attend(context: &Context, request: StartTaskRequest, interruptions: &Interruptions) -> Result<u8> {
    let mut events = Box::pin(context.client.run(request));
    let first = tokio::select! {
        first = events.try_next() => first?,
        () = async { interruptions.reach(1).await; tokio::time::sleep(Duration::from_secs(1)).await } => bail!("interrupted before the server answered"),
    };
    let task = first.and_then(|first| first.task).unwrap_or_default();
    let stop = |reason: &str, grace| {
        let request = StopTaskRequest {
            task_id: task.task_id.clone(),
            reason: reason.into(),
            grace,
            suppress_notification: true,
            ..Default::default()
        };
        let client = &context.client;
        call!(client.tasks.stop_task(request))
    };
    let mut skipped = 0;
    let show = async {
        while let Some(event) = events.try_next().await? {
            if event.output.is_some() {
                return Ok(event);
            }
            if !context.json {
                skipped += event.skipped_bytes;
                write_chunk(&task.task_id, &event.data, event.skipped_bytes, event.stream()).await?;
            }
        }
        bail!("the server ended the stream early")
    };
    let relay_signals = async {
        for (count, grace) in [(1, None), (2, Some(Default::default()))] {
            interruptions.reach(count).await;
            tokio::spawn(stop("interrupted from the command line", grace));
        }
    };
    let listen = async {
        let detach = if task.process().is_some_and(|process| process.accepts_input) {
            attach::feed(context, &task).await
        } else {
            // A quick command must not swallow what is being typed for the shell.
            tokio::time::sleep(Duration::from_millis(200)).await;
            terminal::await_key(CTRL_B).await
        };
        if detach {
            let client = &context.client;
            let _ = call!(
                client.tasks.detach_task(DetachTaskRequest { task_id: task.task_id.clone(), ..Default::default() })
            )
            .await;
        }
        std::future::pending::<()>().await
    };
    let last = tokio::select! {
        biased;
        last = show => last,
        _ = futures::future::join(relay_signals, listen) => bail!("stopped listening"),
    };
    match last {
        Ok(_) if skipped > 0 && !std::io::stdout().is_terminal() => {
            bail!("the output is incomplete, because it was read too slowly to stay within output.max_per_task")
        }
        Ok(last) => conclude(context, last),
        // As in a pipeline, a command whose reader has gone is stopped.
        Err(error) if error.is::<std::io::Error>() => {
            stop("its output could not be written", None).await.map_err(Into::into).and(Err(error))
        }
        Err(error) => Err(error.context(format!("lost touch with {}, which may still be running", task.task_id))),
    }
}

/// A reader that stalls must not keep Ctrl-C from being heard.
pub async fn write_chunk(task_id: &str, data: &[u8], skipped_bytes: i64, stream: OutputStream) -> Result<()> {
    if skipped_bytes > 0 {
        print::note(format_args!("\n[sidework: {skipped_bytes} bytes here are no longer stored]"));
    }
    // Only a command is entitled to draw on the terminal.
    let may_draw = task_id.rsplit_once('-').is_some_and(|(kind, _)| kind == "bash") || !std::io::stdout().is_terminal();
    let data = if may_draw { data.to_vec() } else { print::text(&String::from_utf8_lossy(data)).into_bytes() };
    Ok(tokio::task::spawn_blocking(move || print::raw(&data, stream)).await??)
}

fn conclude(context: &Context, last: RunTaskResponse) -> Result<u8> {
    let task = last.task.clone().unwrap_or_default();
    let id = &task.task_id;
    if context.json {
        print::json("RunTaskResponse", &last)?;
        return Ok(print::exit_code(&task));
    }
    if let Some(turn) = task.agent() {
        let unfinished_line = last.output.is_some_and(|output| !output.text.is_empty() && !output.text.ends_with('\n'));
        print::raw(if unfinished_line { b"\n" } else { b"" }, OutputStream::Stdout)?;
        turn.notices.iter().for_each(|notice| print::note(print::text(notice)));
        if !turn.one_shot {
            print::note(format_args!("Continue it with: sidework agents send {} MESSAGE", turn.agent_id));
        }
    }
    match (task.status(), task.process().map_or(0, |process| process.leftover_processes)) {
        (TaskStatus::Running, _) => {
            print::note(format_args!("\n{id} goes on in the background. Follow it with:\n  sidework output -f {id}"))
        }
        (_, count @ 1..) => {
            print::note(format_args!("It left {count} process(es) running. End them with: sidework stop {id}"))
        }
        // A command's own code says all that there is to say.
        (TaskStatus::Completed | TaskStatus::Failed, _)
            if task.stop_reason.is_empty() && task.process().is_none_or(|process| process.signal == 0) => {}
        _ => print::note(print::summary(&task)),
    }
    Ok(print::exit_code(&task))
}
