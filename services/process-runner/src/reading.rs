//! Everything that reads a log: by offset, live, for a pattern, or as a terminal's screen.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    num::NonZeroU16,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{Stream, TryStreamExt};
use sidework_output::{Chunk, Scanner, Source, read_size};
use sidework_proto::{
    Reason, Result, fail,
    keeper::order::Order,
    runner::{AwaitRequest, AwaitResponse, ReadRequest, ReadResponse},
    v1::{Screen, TerminalSize},
};
use sidework_serving::blocking;
use sidework_taskdir::Reader;
use tokio::net::TcpStream;

use crate::commands::{Command, Commands, Wish};

/// How much of the end of a log is replayed to find the screen.
const SCREEN_REPLAY: u64 = 4 << 20;

impl Commands {
    /// The log, once a command that is just being spawned has one.
    pub async fn open(self: &Arc<Self>, task_id: &str) -> Result<(Option<Arc<Command>>, Reader)> {
        let command = self.find(task_id)?;
        let log = match (Reader::open(self.files(task_id)), &command) {
            (Err(error), Some(command)) if error.reason == Reason::TaskNotFound => {
                let _ = command.state.subscribe().wait_for(|state| state.record.is_some()).await;
                Reader::open(self.files(task_id))
            }
            (log, _) => log,
        };
        Ok((command, log?))
    }

    pub fn read(self: Arc<Self>, request: ReadRequest) -> impl Stream<Item = Result<ReadResponse>> {
        async_stream::try_stream! {
            let (command, mut log) = self.open(&request.task_id).await?;
            let mut changes = command.as_ref().map(|command| command.state.subscribe());
            let (mut offset, mut end) = (request.offset, None);
            loop {
                changes.iter_mut().for_each(|changes| changes.mark_unchanged());
                let (chunk, stream) = log.read_labelled(offset, read_size(request.max_bytes))?;
                let (ended, total) = (log.record.ending.is_some(), log.extent()?.total);
                // Leftover processes may write for ever, so following stops where the output stood at the end.
                end = end.or((ended || command.is_none()).then_some(total));
                let (skipped_bytes, progressed) = (chunk.start - offset, chunk.end() > offset);
                offset = chunk.end();
                if progressed || !request.follow {
                    let notice = if skipped_bytes > 0 { log.notice() } else { String::new() };
                    let (data, stream) = (chunk.data.into(), stream.into());
                    yield ReadResponse { data, next_offset: offset, skipped_bytes, stream, total_bytes: total, notice };
                }
                if !request.follow || end.is_some_and(|end| offset >= end) {
                    break;
                }
                match (&command, &mut changes) {
                    (Some(command), Some(changes)) if offset >= total => {
                        if changes.borrow().record.as_ref().is_some_and(|record| record.ending.is_some()) {
                            end = Some(log.extent()?.total);
                            continue;
                        }
                        command.send(Wish::Order(Order::Watch(offset)));
                        let _ = changes.changed().await;
                    }
                    // A long backlog must not keep the thread from other commands.
                    _ => tokio::task::yield_now().await,
                }
            }
        }
    }

    pub async fn await_pattern(self: Arc<Self>, request: AwaitRequest) -> Result<AwaitResponse> {
        let mut scanner = Scanner::new(&request.pattern, request.offset)?;
        let read = ReadRequest { task_id: request.task_id, offset: request.offset, max_bytes: 64 << 10, follow: true };
        let mut chunks = std::pin::pin!(self.read(read));
        while let Some(read) = chunks.try_next().await? {
            let chunk = Chunk { start: read.next_offset - read.data.len() as u64, data: read.data.into() };
            // A pattern can take seconds over one chunk.
            let found;
            (found, scanner) = blocking(move || Ok((scanner.feed(&chunk), scanner))).await?;
            if let Some(found) = found {
                return Ok(AwaitResponse { matched: true, line: found.line, next_offset: found.next_offset });
            }
        }
        Ok(AwaitResponse::default())
    }

    /// Linux announces no new listener, so this one wait has to keep trying.
    pub async fn await_port(self: Arc<Self>, task_id: &str, port: u16) -> Result<AwaitResponse> {
        let command = self.find(task_id)?;
        let mut pause = Duration::from_millis(2);
        loop {
            let state = command.as_ref().map(|command| command.state.borrow().record.clone());
            let ended = state.is_none_or(|record| record.is_some_and(|record| record.ending.is_some()));
            let matched =
                accepts(Ipv4Addr::LOCALHOST.into(), port).await || accepts(Ipv6Addr::LOCALHOST.into(), port).await;
            if matched || ended {
                return Ok(AwaitResponse { matched, ..Default::default() });
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }
}

async fn accepts(address: IpAddr, port: u16) -> bool {
    let connected = tokio::time::timeout(Duration::from_secs(1), TcpStream::connect((address, port))).await;
    // A socket that is given the very port it dials connects to itself.
    matches!(connected, Ok(Ok(stream)) if stream.local_addr().is_ok_and(|own| own.port() != port))
}

pub fn render(mut log: Reader) -> Result<Screen> {
    let extent = log.extent()?;
    let Some(size) = log.record.terminal else {
        fail!(WrongState, "the command has no terminal; read its output instead")
    };
    let side = |cells: u32| NonZeroU16::new(cells as u16).unwrap_or(NonZeroU16::MIN);
    let mut terminal = vt100::Parser::new(side(size.rows), side(size.columns), 0);
    let (mut offset, began) = (extent.total.saturating_sub(SCREEN_REPLAY), Instant::now());
    while offset < extent.total {
        let chunk = log.read(offset, SCREEN_REPLAY)?;
        for piece in chunk.data.chunks(256) {
            if began.elapsed() > Duration::from_secs(5) {
                fail!(TooLarge, "the screen takes more than 5 s to draw; read the output instead");
            }
            terminal.process(piece);
        }
        offset = chunk.end().max(offset + 1);
    }
    let screen = terminal.screen();
    let (row, column) = screen.cursor_position();
    Ok(Screen {
        text: screen.contents(),
        size: Some(TerminalSize { rows: size.rows as i32, columns: size.columns as i32 }),
        cursor_row: row.into(),
        cursor_column: column.into(),
        redraw: [
            if screen.alternate_screen() { &b"\x1b[?1049h"[..] } else { b"" },
            screen.state_formatted().as_bytes(),
        ]
        .concat()
        .into(),
        next_offset: offset as i64,
    })
}
