//! The process that runs one script. It reads an order from each line of its input, and answers with a line.

use std::io::{self, BufRead, Write};

use nix::sys::{prctl, signal::Signal};
use rquickjs::{Context, Ctx, Function, Object, Runtime, Value, context::EvalOptions};
use serde::{Deserialize, Serialize};

/// The `argv[0]` under which the binary is this. Its one argument is the limit on memory.
pub const NAME: &str = "sidework-script";
const PRELUDE: &str = "prelude";
const SCRIPT_STACK: usize = 2 << 20;

#[derive(Deserialize, Serialize)]
pub enum Order {
    Compile {
        body: String,
        source: String,
    },
    /// A method of the prelude's object, and its input as JSON.
    Call(String, String),
}

pub fn run() -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    prctl::set_name(c"sidework-script")?;
    let memory = std::env::args().nth(1).and_then(|limit| limit.parse().ok()).ok_or(io::ErrorKind::InvalidInput)?;
    let thread = std::thread::Builder::new().stack_size(4 * SCRIPT_STACK).spawn(move || serve(memory).is_ok())?;
    if thread.join().unwrap_or(false) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
}

fn serve(memory: usize) -> anyhow::Result<()> {
    let runtime = Runtime::new()?;
    runtime.set_memory_limit(memory);
    runtime.set_max_stack_size(SCRIPT_STACK);
    Context::full(&runtime)?.with(|ctx| {
        let prelude: Function = evaluate(&ctx, include_str!("prelude.js").into(), PRELUDE.into())?;
        let control: Object = prelude.call((Function::new(ctx.clone(), compile)?,))?;
        for line in io::stdin().lock().lines() {
            let result = obey(&ctx, &control, serde_json::from_str(&line?)?).map_err(|error| describe(&ctx, error));
            io::stdout().write_all((serde_json::to_string(&result)? + "\n").as_bytes())?;
        }
        Ok(())
    })
}

fn obey<'js>(ctx: &Ctx<'js>, control: &Object<'js>, order: Order) -> rquickjs::Result<String> {
    match order {
        Order::Compile { body, source } => compile(ctx.clone(), body, source).map(|_| String::new()),
        Order::Call(method, input) => {
            control.get::<_, Function>(method)?.call::<_, ()>((input,))?;
            // A job fails only when it has no memory; the script's own errors reject its promises.
            ctx.drain_jobs().map_err(|_| rquickjs::Error::Exception)?;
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
pub fn locate(error: &str, stack: &str) -> String {
    let place = stack.lines().find_map(|frame| {
        let frame = frame.trim().strip_prefix("at ")?;
        let mut parts = frame.split_once(" (").map_or(frame, |(_, place)| place.trim_end_matches(')')).rsplitn(3, ':');
        let (_column, line, file) = (parts.next()?, parts.next()?.parse::<u32>().ok()?, parts.next()?);
        (file != PRELUDE).then(|| format!(" at line {line} of {file}"))
    });
    let setting = if error.contains("out of memory") { " (workflows.max_memory)" } else { "" };
    format!("{error}{setting}{}", place.unwrap_or_default())
}
