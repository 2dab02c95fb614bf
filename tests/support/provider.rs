//! A scripted model provider on loopback. It speaks all three formats, and refuses what the real ones refuse.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use axum::{
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Uri},
    response::Response,
    serve::ListenerExt,
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{eventually, server::Server, wire};

pub const APIS: [&str; 3] = ["openai", "anthropic", "openai-responses"];
pub const KEY: &str = "canary-123";

/// A request, in the same terms whatever its format.
#[derive(Clone, Debug)]
pub struct Seen {
    pub at: Instant,
    pub body: Arc<Value>,
    pub system: String,
    /// Each is `user`, `assistant` or `tool`, and its text.
    pub messages: Vec<(&'static str, String)>,
    pub tools: Vec<String>,
}

impl Seen {
    pub fn texts(&self, role: &str) -> Vec<&str> {
        self.messages.iter().filter(|(other, _)| *other == role).map(|(_, text)| text.as_str()).collect()
    }

    pub fn prompt(&self) -> &str {
        &self.messages[0].1
    }

    pub fn last(&self) -> &str {
        &self.messages.last().unwrap().1
    }

    /// How many replies the model has given so far.
    pub fn step(&self) -> usize {
        self.texts("assistant").len()
    }

    pub fn all_text(&self) -> String {
        self.messages.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("\n")
    }
}

/// Holds replies back until the test opens it.
#[derive(Clone, Default)]
pub struct Latch(watch::Sender<bool>);

impl Latch {
    pub fn open(&self) {
        self.0.send_replace(true);
    }
}

#[derive(Clone, Default)]
pub struct Say {
    pub text: String,
    /// Each is a name and its arguments as written.
    pub calls: Vec<(String, String)>,
    pub thinks: bool,
    pub out_of_tokens: bool,
    pub refuses: bool,
    pub fault: Option<Fault>,
    /// The stream pauses before its ending until this opens.
    pub latch: Option<Latch>,
}

#[derive(Clone)]
pub enum Fault {
    /// With a `Retry-After`, unless that is empty.
    Status(u16, &'static str),
    /// With this message.
    Refusal(u16, &'static str),
    TooLong,
    Cut,
    Garbled,
    ErrorEvent,
}

impl Say {
    pub fn text(text: impl ToString) -> Say {
        Say { text: text.to_string(), ..Say::default() }
    }

    pub fn call(name: &str, arguments: Value) -> Say {
        Say::default().and(name, arguments)
    }

    pub fn bash(command: impl ToString) -> Say {
        Say::call("Bash", json!({ "command": command.to_string() }))
    }

    pub fn child(prompt: &str, background: bool) -> Say {
        Say::call("Agent", json!({ "description": prompt, "prompt": prompt, "run_in_background": background }))
    }

    pub fn fault(fault: Fault) -> Say {
        Say { fault: Some(fault), ..Say::text("half a reply") }
    }

    /// Begins a reply and never finishes it.
    pub fn stall() -> Say {
        Say::text("still thinking").after(&Latch::default())
    }

    pub fn and(mut self, name: &str, arguments: impl ToString) -> Say {
        self.calls.push((name.into(), arguments.to_string()));
        self
    }

    pub fn after(self, latch: &Latch) -> Say {
        Say { latch: Some(latch.clone()), ..self }
    }
}

type Script = dyn Fn(&Seen) -> Say + Send + Sync;

struct Shared {
    script: Box<Script>,
    seen: Mutex<Vec<Seen>>,
    refused: Mutex<Vec<String>>,
    open_streams: AtomicUsize,
}

pub struct Provider {
    pub url: String,
    shared: Arc<Shared>,
}

struct OpenStream(Arc<Shared>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.open_streams.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Provider {
    pub async fn start(script: impl Fn(&Seen) -> Say + Send + Sync + 'static) -> Provider {
        let shared = Arc::new(Shared {
            script: Box::new(script),
            seen: Mutex::default(),
            refused: Mutex::default(),
            open_streams: 0.into(),
        });
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(2048).unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let router = axum::Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(shared.clone());
        tokio::spawn(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router).into_future());
        Provider { url, shared }
    }

    /// Settings for a provider `mock` with the default model `big`. `more` goes on in `[models]`.
    pub fn settings(&self, api: &str, more: &str) -> String {
        format!(
            "[providers.mock]\napi = '{api}'\nbase_url = '{}'\napi_key_env = 'MOCK_LOGIN'\n[models]\ndefault = 'mock/big'\n{more}",
            self.url
        )
    }

    pub fn prepare(&self, api: &str, more: &str) -> Server {
        let mut server = Server::prepare(&self.settings(api, more));
        server.env.extend([("MOCK_LOGIN".into(), KEY.into()), ("SIDEWORK_SUBAGENTS_RETRY_DELAY".into(), "5ms".into())]);
        server
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.shared.seen.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.shared.seen.lock().unwrap().len()
    }

    pub fn last(&self) -> Seen {
        self.shared.seen.lock().unwrap().last().unwrap().clone()
    }

    pub async fn reached(&self, count: usize) {
        eventually(async || self.count(), |seen| *seen >= count).await;
    }

    pub fn open_streams(&self) -> usize {
        self.shared.open_streams.load(Ordering::SeqCst)
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        let refused = self.shared.refused.lock().unwrap();
        assert!(std::thread::panicking() || refused.is_empty(), "a real provider would have refused: {refused:?}");
    }
}

/// A server whose provider speaks Anthropic's format, which is the strictest.
pub async fn scripted(script: impl Fn(&Seen) -> Say + Send + Sync + 'static) -> (Server, Provider) {
    scripted_with("anthropic", "", script).await
}

pub async fn scripted_with(
    api: &str,
    more: &str,
    script: impl Fn(&Seen) -> Say + Send + Sync + 'static,
) -> (Server, Provider) {
    let provider = Provider::start(script).await;
    (provider.prepare(api, more).launched().await, provider)
}

async fn answer(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let error = |status: u16, retry_after: &str, message: &str| {
        let response = Response::builder().status(status);
        let response = if retry_after.is_empty() { response } else { response.header("retry-after", retry_after) };
        response.body(json!({ "error": { "message": message } }).to_string().into()).unwrap()
    };
    if uri.path() == "/v1/models" {
        return error(
            if headers.values().any(|value| value.as_bytes().ends_with(KEY.as_bytes())) { 200 } else { 401 },
            "",
            "no list",
        );
    }
    let seen = match wire::read(uri.path(), &headers, &body) {
        Ok(seen) => seen,
        Err(refusal) => {
            shared.refused.lock().unwrap().push(refusal.to_string());
            return error(400, "", &refusal.to_string());
        }
    };
    let say = (shared.script)(&seen);
    let (mut opening, mut ending) = wire::events(uri.path(), &say, &seen, body.len() as u64 / 4);
    shared.seen.lock().unwrap().push(seen);
    match say.fault {
        Some(Fault::Status(status, retry_after)) => {
            return error(status, retry_after, &format!("scripted failure for {KEY}"));
        }
        Some(Fault::Refusal(status, message)) => return error(status, "", message),
        Some(Fault::TooLong) => return error(400, "", "prompt is too long"),
        Some(Fault::Cut) => ending.clear(),
        Some(Fault::Garbled) => opening += "data: {\"broken\n\n",
        Some(Fault::ErrorEvent) => {
            ending =
                "data: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\",\"message\":\"Overloaded\"}}\n\n"
                    .into()
        }
        None => {}
    }
    shared.open_streams.fetch_add(1, Ordering::SeqCst);
    let open = OpenStream(shared);
    let stream = async_stream::stream! {
        let _open = open;
        yield Ok::<_, Infallible>(opening);
        if let Some(latch) = say.latch {
            let _ = latch.0.subscribe().wait_for(|open| *open).await;
        }
        yield Ok(ending);
    };
    Response::builder().header("content-type", "text/event-stream").body(Body::from_stream(stream)).unwrap()
}
