// The globals that a workflow's script sees. The engine calls this once, and then drives the object that it returns.
// The script reaches the world only by adding to `requests`; each answer comes back through `deliver`.
(compile) => {
  "use strict";
  const MAX_ITEMS = 4096;
  const MAX_LINES = 10000;
  const MAX_TIMERS = 10000;
  const MAX_NESTED = 1000;
  const { stringify, parse } = JSON;

  let requests = [];
  let outcome = null;
  const waiting = new Map();
  const counts = { requests: 0, agents: 0, lines: 0, timers: 0, nested: 0 };
  const run = { spent: 0, total: null, maxAgents: 0, phase: "" };

  // A mistake in the script itself, which must not pass for one item's failure.
  class Misuse extends Error {}
  Misuse.prototype.name = "Error";
  const isFatal = (error) =>
    error instanceof Misuse ||
    error instanceof InternalError ||
    // With no memory left even for an error, the engine throws null.
    error === null ||
    (error instanceof RangeError && /call stack/.test(error.message));
  const nullUnlessFatal = (error) => {
    if (isFatal(error)) throw error;
    log("An item became null because it threw:", error);
    return null;
  };
  const count = (counter, limit, what) => {
    if (++counts[counter] > limit) throw new Misuse(`this run has reached its limit of ${limit} ${what}`);
  };

  const ask = (request) => {
    // Made here, so that an error which arrives later still points at the line that asked.
    const origin = new Error();
    const id = ++counts.requests;
    requests.push(stringify({ ...request, id }));
    return new Promise((resolve, reject) => waiting.set(id, { resolve, reject, origin }));
  };
  const settle = ({ resolve, reject, origin }, answer) => {
    if (answer.kind === "thrown") {
      const error = new (answer.fatal ? Misuse : Error)(answer.text);
      error.stack = origin.stack;
      reject(error);
    } else if (answer.kind === "json") resolve(parse(answer.text));
    else if (answer.kind === "text") resolve(answer.text);
    else resolve(answer.kind === "failed" ? null : answer);
  };

  const clean = (value) => String(value).toWellFormed();
  const show = (value) => {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    try {
      return stringify(value);
    } catch {
      return String(value);
    }
  };
  const tell = (kind, text) => {
    if (++counts.lines <= MAX_LINES) requests.push(stringify({ kind, text: clean(text.slice(0, 4096)) }));
  };
  const log = (...parts) => tell("log", parts.map(show).join(" "));
  const phase = (title) => {
    run.phase = clean(String(title).slice(0, 200));
    tell("phase", run.phase);
  };

  const budget = Object.freeze({
    get total() {
      return run.total;
    },
    spent: () => run.spent,
    remaining: () => (run.total === null ? Infinity : Math.max(0, run.total - run.spent)),
  });

  const agent = async (prompt, given) => {
    if (typeof prompt !== "string" || !prompt.trim()) throw new Misuse("agent() needs a prompt that is not empty");
    const options = given ?? {};
    const schema = options.schema ?? null;
    if (typeof schema !== "object" || Array.isArray(schema)) throw new Misuse("the schema must be an object");
    if (budget.remaining() === 0) throw new Misuse(`the budget of ${run.total} output tokens is used up`);
    count("agents", run.maxAgents, "agents (workflows.max_agents)");
    const text = (value) => clean(value ?? "");
    return ask({
      kind: "agent",
      label: text(String(options.label ?? prompt.trim().slice(0, 60)).slice(0, 200)),
      phase: text(String(options.phase ?? run.phase).slice(0, 200)),
      ask: {
        prompt: clean(prompt),
        schema: schema && stringify(schema),
        model: text(options.model),
        effort: text(options.effort),
        agent_type: text(options.agentType),
        isolation: text(options.isolation),
      },
    });
  };

  const checkList = (name, items) => {
    if (!Array.isArray(items)) throw new Misuse(`${name}() needs an array`);
    if (items.length > MAX_ITEMS) throw new Misuse(`${name}() takes at most ${MAX_ITEMS} items, not ${items.length}`);
  };
  const checkFunctions = (what, functions) => {
    if ([...functions].some((item) => typeof item !== "function")) throw new Misuse(`each ${what} must be a function`);
  };
  const parallel = async (thunks) => {
    checkList("parallel", thunks);
    checkFunctions("item of parallel(), like () => agent(...),", thunks);
    return Promise.all(thunks.map((thunk) => (async () => thunk())().catch(nullUnlessFatal)));
  };
  const pipeline = async (items, ...stages) => {
    checkList("pipeline", items);
    checkFunctions("stage of pipeline()", stages);
    const carry = async (item, index) => {
      let value = item;
      for (const stage of stages) value = await stage(value, item, index);
      return value;
    };
    return Promise.all(Array.from(items, (item, index) => carry(item, index).catch(nullUnlessFatal)));
  };

  const execute = (body, source, args, workflow) => compile(body, source)(args, workflow)();
  const tooDeep = async () => {
    throw new Error("workflow() nests only one level deep");
  };
  const workflow = async (reference, args) => {
    count("nested", MAX_NESTED, "workflow() calls");
    const { name = "", scriptPath = "" } = typeof reference === "string" ? { name: reference } : (reference ?? {});
    const script = await ask({ kind: "script", name: clean(name), path: clean(scriptPath) });
    return execute(script.text, script.source, args, tooDeep);
  };

  const timers = new Set();
  const setTimeout = (callback, delay, ...rest) => {
    count("timers", MAX_TIMERS, "timers");
    const timer = counts.timers;
    timers.add(timer);
    ask({ kind: "timer", millis: Math.min(Math.max(Math.ceil(delay) || 0, 0), 2 ** 31) })
      .then(() => timers.delete(timer) && callback(...rest))
      .catch(fail);
    return timer;
  };
  const clearTimeout = (timer) => void timers.delete(timer);

  const forbid = (what) => () => {
    throw new Misuse(`${what} is not available, because a resumed run must repeat exactly; pass such values in args`);
  };
  Math.random = forbid("Math.random()");
  Date.now = forbid("Date.now()");
  const Calendar = new Proxy(Date, {
    apply: forbid("Date()"),
    construct: (target, parts, derived) => (parts.length ? Reflect.construct(target, parts, derived) : forbid("new Date()")()),
  });
  Date.prototype.constructor = Calendar;
  delete globalThis.performance;
  const console = { log, info: log, warn: log, error: log, debug: log };
  Object.assign(globalThis, { agent, parallel, pipeline, phase, log, budget, console, setTimeout, clearTimeout, Date: Calendar });

  const fail = (error) => {
    const text = error === null ? "InternalError: out of memory" : show(error);
    outcome ??= stringify({ error: clean(String(text).slice(0, 2000)), stack: clean(String(error?.stack ?? "").slice(0, 4000)) });
  };
  const finish = (value) => {
    const json = stringify(value ?? null);
    if (json === undefined) throw new TypeError("the script's return value must be JSON");
    outcome ??= stringify({ json: clean(json) });
  };

  return {
    start(input) {
      const { body, source, args, total, maxAgents } = parse(input);
      Object.assign(run, { total, maxAgents });
      (async () => execute(body, source, args === null ? undefined : parse(args), workflow))().then(finish).catch(fail);
    },
    deliver(input) {
      const { id, answer, spent } = parse(input);
      const waiter = waiting.get(id);
      waiting.delete(id);
      run.spent = spent;
      settle(waiter, answer);
    },
    take() {
      const taken = `{"requests":[${requests}],"outcome":${outcome}}`;
      requests = [];
      return taken;
    },
  };
};
