//! The JavaScript engine for one run, on a thread of its own with its own memory limit.
//!
//! It moves in lock step: one answer goes in, the script runs until it can do no more, and its new requests come
//! out. The same answers in the same order therefore always give the same run.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rquickjs::{Context, Ctx, Function, Object, Runtime, Value, context::EvalOptions};
use serde::Deserialize;
use sidework_proto::{Reason, Result};
use sidework_settings::Workflows;
use tokio::sync::oneshot;

use super::calls::Ask;

const PRELUDE: &str = "prelude";
const SCRIPT_STACK: usize = 2 << 20;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Request {
    Agent { id: u32, label: String, phase: String, ask: Ask },
    Script { id: u32, name: String, path: String },
    Timer { id: u32, millis: u64 },
    Log { text: String },
    Phase { text: String },
}

#[derive(Deserialize)]
pub struct Step {
    pub requests: Vec<Request>,
    outcome: Option<Ending>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ending {
    Returned { json: String },
    Threw { error: String, stack: String },
}

impl Step {
    /// The script's value as JSON, or its error, once it has ended.
    pub fn outcome(&mut self) -> Option<Result<String, String>> {
        self.outcome.take().map(|ending| match ending {
            Ending::Returned { json } => Ok(json),
            Ending::Threw { error, stack } => Err(locate(&error, &stack)),
        })
    }
}

enum Order {
    Compile {
        body: String,
        source: String,
    },
    /// A method of the prelude's object, and its input as JSON.
    Call(&'static str, String),
}

/// Dropping it interrupts the script and ends the thread.
pub struct Engine {
    orders: mpsc::Sender<(Order, oneshot::Sender<Result<String, String>>)>,
    abandoned: Arc<AtomicBool>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }
}

impl Engine {
    pub fn start(settings: &Workflows) -> Result<Engine> {
        let (orders, queue) = mpsc::channel();
        let watchdog = Watchdog {
            abandoned: Arc::default(),
            began: Arc::new(Mutex::new(Instant::now())),
            limit: settings.max_busy.0,
        };
        let (abandoned, memory) = (watchdog.abandoned.clone(), settings.max_memory.0 as usize);
        let thread = std::thread::Builder::new().name("workflow".into()).stack_size(4 * SCRIPT_STACK);
        thread.spawn(move || serve(queue, memory, watchdog)).map_err(|error| Reason::Internal.error(error))?;
        Ok(Engine { orders, abandoned })
    }

    async fn order(&self, order: Order) -> Result<String, String> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.send((order, answer));
        answered.await.map_err(|_| "the script engine could not start; check workflows.max_memory".to_owned())?
    }

    /// Finds syntax errors, and runs nothing.
    pub async fn check(&self, body: String, source: String) -> Result<(), String> {
        self.order(Order::Compile { body, source }).await.map(drop)
    }

    /// The error is one that ends the run.
    pub async fn step(&self, method: &'static str, input: serde_json::Value) -> Result<Step, String> {
        serde_json::from_str(&self.order(Order::Call(method, input.to_string())).await?)
            .map_err(|error| format!("the script broke the engine's own objects: {error}"))
    }
}

#[derive(Clone)]
struct Watchdog {
    abandoned: Arc<AtomicBool>,
    began: Arc<Mutex<Instant>>,
    limit: Duration,
}

impl Watchdog {
    fn has_fired(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed) || self.began.lock().elapsed() > self.limit
    }
}

fn serve(
    queue: mpsc::Receiver<(Order, oneshot::Sender<Result<String, String>>)>,
    memory: usize,
    watchdog: Watchdog,
) -> rquickjs::Result<()> {
    let runtime = Runtime::new()?;
    runtime.set_memory_limit(memory);
    runtime.set_max_stack_size(SCRIPT_STACK);
    let interrupts = watchdog.clone();
    runtime.set_interrupt_handler(Some(Box::new(move || interrupts.has_fired())));
    Context::full(&runtime)?.with(|ctx| {
        let prelude: Function = evaluate(&ctx, include_str!("prelude.js").into(), PRELUDE.into())?;
        let control: Object = prelude.call((Function::new(ctx.clone(), compile)?,))?;
        for (order, answer) in queue {
            *watchdog.began.lock() = Instant::now();
            let result = obey(&ctx, &control, order, &watchdog).map_err(|error| describe(&ctx, error));
            let seconds = watchdog.limit.as_secs_f64();
            let busy = watchdog
                .has_fired()
                .then(|| format!("the script ran for {seconds} s without waiting for anything (workflows.max_busy)"));
            let _ = answer.send(busy.map_or(result, Err));
        }
        Ok(())
    })
}

fn obey<'js>(ctx: &Ctx<'js>, control: &Object<'js>, order: Order, watchdog: &Watchdog) -> rquickjs::Result<String> {
    match order {
        Order::Compile { body, source } => compile(ctx.clone(), body, source).map(|_| String::new()),
        Order::Call(method, input) => {
            control.get::<_, Function>(method)?.call::<_, ()>((input,))?;
            // A job fails only when it is interrupted or has no memory; the script's own errors reject its promises.
            if ctx.drain_jobs().is_err() || watchdog.has_fired() {
                return Err(rquickjs::Error::Exception);
            }
            control.get::<_, Function>("take")?.call(())
        }
    }
}

/// The body starts on the wrapper's first line, so the engine's line numbers are the script's.
fn compile<'js>(ctx: Ctx<'js>, body: String, source: String) -> rquickjs::Result<Value<'js>> {
    evaluate(&ctx, format!("((args, workflow) => async () => {{{body}\n}})"), source)
}

fn evaluate<'js, T: rquickjs::FromJs<'js>>(ctx: &Ctx<'js>, code: String, name: String) -> rquickjs::Result<T> {
    let mut options = EvalOptions::default();
    (options.strict, options.filename) = (true, Some(name));
    ctx.eval_with_options(code, options)
}

fn describe(ctx: &Ctx, error: rquickjs::Error) -> String {
    if !error.is_exception() {
        return error.to_string();
    }
    let Some(thrown) = ctx.catch().into_object() else {
        return "InternalError: out of memory (workflows.max_memory)".into();
    };
    let field = |name: &str| thrown.get::<_, String>(name).unwrap_or_default();
    locate(&format!("{}: {}", field("name"), field("message")), &field("stack"))
}

/// The error with the innermost place in a script, from frames like `at name (file:line:column)`.
fn locate(error: &str, stack: &str) -> String {
    let place = stack.lines().find_map(|frame| {
        let frame = frame.trim().strip_prefix("at ")?;
        let mut parts = frame.split_once(" (").map_or(frame, |(_, place)| place.trim_end_matches(')')).rsplitn(3, ':');
        let (_column, line, file) = (parts.next()?, parts.next()?.parse::<u32>().ok()?, parts.next()?);
        (file != PRELUDE).then(|| format!(" at line {line} of {file}"))
    });
    let setting = if error.contains("out of memory") { " (workflows.max_memory)" } else { "" };
    format!("{error}{setting}{}", place.unwrap_or_default())
}
