//! Codex's exec-server, with its telemetry off. stdio is its faster way for calls, and a websocket for output.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::{Arc, Mutex},
};

use futures::{SinkExt, StreamExt, stream::BoxStream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};

use crate::{
    peers::program,
    support::{eventually, server::Server},
};

const QUIET: &str = "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n\
                     [otel]\nexporter = 'none'\ntrace_exporter = 'none'\nmetrics_exporter = 'none'\n";

#[derive(Debug, PartialEq)]
pub enum Event {
    Answered,
    /// Its length. It is not decoded, which favours Codex.
    Output(usize),
    Exited(i32),
    Closed,
}

type Listeners = Arc<Mutex<HashMap<String, UnboundedSender<Event>>>>;

pub struct Codex {
    pub process: tokio::process::Child,
    outbox: UnboundedSender<String>,
    /// By the id of a process, which is also that of the calls about it.
    listeners: Listeners,
    folder: String,
}

fn dispatch(listeners: &Listeners, text: &str) {
    #[derive(Deserialize)]
    struct Message<'a> {
        id: Option<&'a str>,
        method: Option<&'a str>,
        params: Option<Params<'a>>,
        error: Option<Value>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Params<'a> {
        process_id: &'a str,
        chunk: &'a str,
        exit_code: i32,
    }
    let message: Message = serde_json::from_str(text).unwrap();
    assert_eq!(message.error, None);
    let params = message.params.unwrap_or_default();
    let event = match message.method {
        None => Event::Answered,
        Some("process/output") => Event::Output(params.chunk.trim_end_matches('=').len() * 3 / 4),
        Some("process/exited") => Event::Exited(params.exit_code),
        Some("process/closed") => Event::Closed,
        Some(_) => return,
    };
    let _ = listeners.lock().unwrap()[message.id.unwrap_or(params.process_id)].send(event);
}

impl Codex {
    pub async fn start(server: &Server, websocket: bool) -> Codex {
        let home = server.root.join("codex");
        std::fs::create_dir_all(&home).and(std::fs::write(home.join("config.toml"), QUIET)).unwrap();
        let free = || std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let listen = if websocket { format!("ws://{}", free()) } else { "stdio".into() };
        let mut command = tokio::process::Command::from(program(server, "codex"));
        command
            .args(["exec-server", "--strict-config", "--concurrent-requests", "16", "--listen", &listen])
            .env("CODEX_HOME", home);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let (outbox, mut queue) = unbounded_channel::<String>();
        let mut incoming: BoxStream<String> = if websocket {
            let connect = async || tokio_tungstenite::connect_async_with_config(&listen, None, true).await;
            let (mut sink, source) = eventually(connect, Result::is_ok).await.unwrap().0.split();
            tokio::spawn(async move {
                while let Some(text) = queue.recv().await {
                    sink.send(text.into()).await.unwrap();
                }
            });
            source
                .filter_map(async |message| Some(message.ok().filter(|message| message.is_text())?.to_string()))
                .boxed()
        } else {
            let (mut stdin, stdout) = process.stdin.take().zip(process.stdout.take()).unwrap();
            tokio::spawn(async move {
                while let Some(text) = queue.recv().await {
                    stdin.write_all((text + "\n").as_bytes()).await.unwrap();
                }
            });
            futures::stream::unfold(BufReader::new(stdout).lines(), async |mut lines| {
                Some((lines.next_line().await.ok()??, lines))
            })
            .boxed()
        };
        let codex = Codex {
            process,
            outbox,
            listeners: Listeners::default(),
            folder: format!("file://{}", server.work("").display()),
        };
        let listeners = codex.listeners.clone();
        tokio::spawn(async move {
            while let Some(text) = incoming.next().await {
                dispatch(&listeners, &text);
            }
        });
        codex.call("hello", "initialize", json!({ "clientName": "bench" })).recv().await;
        codex.outbox.send(json!({ "method": "initialized", "params": {} }).to_string()).unwrap();
        codex
    }

    fn call(&self, id: &str, method: &str, params: Value) -> UnboundedReceiver<Event> {
        let (sender, events) = unbounded_channel();
        self.listeners.lock().unwrap().insert(id.into(), sender);
        self.outbox.send(json!({ "id": id, "method": method, "params": params }).to_string()).unwrap();
        events
    }

    pub fn spawn(&self, argv: &[&str]) -> (String, UnboundedReceiver<Event>) {
        let (id, env) = (sidework_proto::id::draw("p"), json!({ "PATH": std::env::var("PATH").unwrap() }));
        let params = json!({ "processId": id, "argv": argv, "cwd": self.folder, "env": env, "tty": false, "pipeStdin": false, "arg0": null });
        (id.clone(), self.call(&id, "process/start", params))
    }

    /// The length of its output.
    pub async fn run(&self, argv: &[&str]) -> usize {
        let (mut events, mut size) = (self.spawn(argv).1, 0);
        loop {
            match events.recv().await.unwrap() {
                Event::Output(more) => size += more,
                Event::Exited(code) => assert_eq!(code, 0),
                Event::Closed => return size,
                Event::Answered => {}
            }
        }
    }

    /// Returns once it has exited.
    pub async fn stop(&self, id: &str) {
        let mut events = self.call(id, "process/terminate", json!({ "processId": id }));
        while !matches!(events.recv().await.unwrap(), Event::Exited(_)) {}
    }
}
