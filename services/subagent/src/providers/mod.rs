//! One request to a model provider, streamed, in whichever of three formats it speaks.

mod anthropic;
mod chat;
mod events;
mod failure;
mod responses;

use std::{sync::OnceLock, time::Duration};

pub use failure::{Failure, Remedy};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use sidework_settings::Api;
use tokio::time::timeout;

use self::events::Events;
use crate::{
    routes::{Endpoint, Route},
    transcript::{Block, Call, Finish, Reply, Tokens},
};

pub struct Tool {
    pub name: String,
    pub description: String,
    /// Text, because a tree of values would cost each waiting agent many times as much.
    pub schema: Box<serde_json::value::RawValue>,
}

impl Tool {
    pub fn new(name: String, mut description: String, schema: &Value) -> Tool {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        // At the root providers insist on the one and refuse the others. Whoever runs the tool checks the whole schema.
        schema.insert("type".into(), "object".into());
        for keyword in ["anyOf", "oneOf", "allOf", "not", "enum"] {
            description
                .extend(schema.shift_remove(keyword).map(|rule| format!(" It must also satisfy {keyword}: {rule}")));
        }
        // MCP lets a tool leave this out, and OpenAI then refuses the whole request.
        let properties = schema.entry("properties").or_insert_with(|| serde_json::json!({}));
        // Anthropic refuses it for one parameter with a name like `$.filter`.
        let is_plain = |name: &str| {
            (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        };
        let (plain, odd): (Map<_, _>, Map<_, _>) =
            properties.as_object_mut().map(std::mem::take).into_iter().flatten().partition(|(name, _)| is_plain(name));
        *properties = plain.into();
        if !odd.is_empty() {
            description += &format!(" It also has these parameters: {}", Value::from(odd));
            schema.shift_remove("additionalProperties");
        }
        Tool {
            name,
            description,
            schema: serde_json::value::to_raw_value(&schema).expect("a JSON value can be written"),
        }
    }
}

pub enum Message<'a> {
    User(&'a str),
    /// With each call's result and whether that is an error, in the order of the calls.
    Step(&'a Reply, Vec<(&'a str, bool)>),
}

pub struct Prompt<'a> {
    pub route: &'a Route,
    pub system: &'a str,
    pub messages: Vec<Message<'a>>,
    pub tools: &'a [Tool],
    /// Differs whenever the model, the system prompt, the tools or the start of the history does. Providers sign
    /// reasoning together with those, and refuse it in any other setting.
    pub context: String,
}

impl Prompt<'_> {
    /// A reply's blocks as they may be sent back: reasoning only into its own context, and no blank text.
    fn blocks<'r>(&self, reply: &'r Reply) -> impl Iterator<Item = &'r Block> + use<'r> {
        let own = reply.context == self.context;
        reply.blocks.iter().filter(move |block| match block {
            Block::Reasoning(_) => own,
            Block::Text(text) => !text.trim().is_empty(),
            Block::Phase(_) | Block::Call(_) => true,
        })
    }

    /// For APIs that know only named levels.
    fn effort_level(&self) -> Option<&str> {
        self.route.reasoning_effort.as_deref().map(|effort| match effort.parse::<u32>() {
            Ok(..4096) => "low",
            Ok(4096..16384) => "medium",
            Ok(_) => "high",
            Err(_) => effort,
        })
    }
}

impl Call {
    /// Other servers give longer ids than OpenAI takes, and an agent's alias can move it from one to the other.
    fn id_within(&self, longest: usize) -> String {
        if self.id.len() <= longest { self.id.clone() } else { hex::encode(&Sha256::digest(&self.id)[..16]) }
    }

    /// Providers refuse a history with broken arguments. The call's result tells the model what it really wrote.
    fn valid_arguments(&self) -> &str {
        if self.parsed().is_ok() && !self.arguments.trim().is_empty() { &self.arguments } else { "{}" }
    }
}

/// What one format adds to the common machinery.
trait Format: Send {
    /// Takes one event's JSON, and says whether the reply is now complete.
    fn take(&mut self, event: Value, text: &mut String) -> Result<bool, Failure>;
    /// `None` if the stream ended too early.
    fn finish(self: Box<Self>) -> Option<Reply>;
}

impl Endpoint {
    /// Anthropic's base URL is usually given without its version.
    fn url(&self, path: &str) -> String {
        match self.api {
            Api::Anthropic => format!("{}/v1/{path}", self.base_url.trim_end_matches("/v1")),
            Api::Openai | Api::OpenaiResponses => format!("{}/{path}", self.base_url),
        }
    }

    fn sign(&self, request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        let request =
            if self.api == Api::Anthropic { request.header("anthropic-version", "2023-06-01") } else { request };
        match (&self.key, self.api) {
            (Some(key), Api::Anthropic) => request.header("x-api-key", key),
            (Some(key), _) => request.bearer_auth(key),
            (None, _) => request,
        }
    }
}

/// Made at first use, since loading the root certificates takes time and memory.
#[derive(Default)]
pub struct Http(OnceLock<Result<reqwest::Client, String>>);

impl Http {
    fn client(&self) -> Result<&reqwest::Client, Failure> {
        let client = self.0.get_or_init(|| {
            #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            // A redirect would carry the key to another host.
            let builder = || {
                reqwest::Client::builder()
                    .redirect(reqwest::redirect::Policy::none())
                    .connect_timeout(Duration::from_secs(20))
            };
            // A machine with no root certificates can still reach a provider over plain HTTP.
            builder().build().or_else(|_| builder().tls_certs_only([]).build()).map_err(|error| error.to_string())
        });
        client.as_ref().map_err(|error| Failure::fatal(format!("cannot set up HTTP: {error}")))
    }

    /// Asks for the list of models, which costs nothing. A server that has no such list has still been reached.
    pub async fn probe(&self, endpoint: &Endpoint) -> Result<(), Failure> {
        let request = endpoint.sign(self.client()?.get(endpoint.url("models")).timeout(Duration::from_secs(5)));
        match request.send().await.map_err(Failure::of_transport)? {
            response if response.status().is_success() || matches!(response.status().as_u16(), 404 | 405 | 501) => {
                Ok(())
            }
            response => Err(Failure::of_response(response).await.without(endpoint.key.as_deref())),
        }
    }

    /// Builds the request at once, so that the future holds nothing of the prompt. `on_text` sees the text so far.
    pub fn complete<'a, F: Fn(&str) + 'a>(
        &'a self,
        endpoint: &'a Endpoint,
        prompt: Prompt,
        stall: Duration,
        on_text: F,
    ) -> impl Future<Output = Result<Reply, Failure>> + use<'a, F> {
        let (base, context) = (&endpoint.base_url, prompt.context.clone());
        let (url, body, format): (_, _, Box<dyn Format>) = match endpoint.api {
            Api::Anthropic => (endpoint.url("messages"), anthropic::body(&prompt), Box::<anthropic::Reader>::default()),
            Api::Openai => {
                (endpoint.url("chat/completions"), chat::body(&prompt, base), Box::<chat::Reader>::default())
            }
            Api::OpenaiResponses => {
                (endpoint.url("responses"), responses::body(&prompt), Box::<responses::Reader>::default())
            }
        };
        let body = body.to_string();
        async move {
            let request = self
                .client()?
                .post(url)
                .header("content-type", "application/json")
                .header("accept", "text/event-stream")
                .body(body);
            let reply = receive(endpoint.sign(request), format, stall, on_text)
                .await
                .map_err(|failure| failure.without(endpoint.key.as_deref()))?;
            Ok(Reply { context, ..reply })
        }
    }
}

async fn receive(
    request: reqwest::RequestBuilder,
    mut format: Box<dyn Format>,
    stall: Duration,
    on_text: impl Fn(&str),
) -> Result<Reply, Failure> {
    let stalled = |_| events::stalled(stall);
    let response = timeout(stall, request.send()).await.map_err(stalled)?.map_err(Failure::of_transport)?;
    if !response.status().is_success() {
        return Err(timeout(stall, Failure::of_response(response)).await.map_err(stalled)?);
    }
    let (mut events, mut text) = (Events::new(response, stall), String::new());
    while let Some(data) = events.next().await? {
        if data.trim() == "[DONE]" {
            break;
        }
        let event = serde_json::from_str(&data)
            .map_err(|error| Failure::passing(format!("the provider sent an event that is not JSON: {error}")))?;
        let length = text.len();
        if format.take(event, &mut text)? {
            break;
        }
        if text.len() > length {
            on_text(&text);
        }
    }
    let mut reply = format.finish().ok_or_else(|| Failure::passing("the provider's reply was cut off".into()))?;
    // Reading to the end is what lets the connection be used again.
    let _ = timeout(Duration::from_millis(50), async { while let Ok(Some(_)) = events.next().await {} }).await;
    if reply.finish != Finish::Done {
        // A call that was cut short must not run, and reasoning with nothing after it cannot be sent back.
        reply.blocks.retain(|block| matches!(block, Block::Text(_)));
    }
    Ok(reply)
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn count_of(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0).clamp(0, 1 << 40)
}

/// OpenAI's two formats count alike, under different words for input and output.
fn openai_tokens(usage: &Value, input: &str, output: &str) -> Tokens {
    let details = &usage[format!("{input}_tokens_details")];
    Tokens {
        input: count_of(&usage[format!("{input}_tokens")]),
        output: count_of(&usage[format!("{output}_tokens")]),
        cache_read: count_of(&details["cached_tokens"]),
        cache_write: count_of(&details["cache_write_tokens"]),
    }
}
