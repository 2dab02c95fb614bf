// The installed TypeScript package against the real binary.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createConnection, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterEach, beforeEach, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

import { create, type DescMethod, fromBinary, toBinary } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";
import { Client, type ConnectOptions, localEnv, SideworkError, v1 } from "sidework";

const GATED = "echo once >>runs; echo before; until [ -e go ]; do sleep 0.02; done; echo after";
const { RUNNING, COMPLETED, KILLED } = v1.TaskStatus;
const tasks = v1.TaskService.method;
const admin = v1.AdminService.method;
const cleanEnv = { ...process.env };
const clients: Client[] = [];
let folder: string;
let state: string;

beforeEach(() => {
  folder = mkdtempSync(join(tmpdir(), "ts-"));
  // Longer than a socket's address may be, and with characters that a URL would escape.
  state = join(folder, "long %20?#".repeat(12));
  process.env.SIDEWORK_STATE_DIR = state;
  process.chdir(folder);
});

afterEach(async () => {
  for (const client of clients.splice(0)) client.close();
  process.env = { ...cleanEnv };
  await shutDown();
});

async function connect(options: ConnectOptions = {}) {
  const client = await Client.connect({ sessionId: "test", ...options });
  clients.push(client);
  return client;
}

async function until(condition: () => unknown) {
  const deadline = Date.now() + 20_000;
  while (!(await condition())) {
    assert(Date.now() < deadline, "the condition never held");
    await sleep(10);
  }
}

/** The processes of this test's server. */
function serving(word = "serve") {
  return readdirSync("/proc").filter((pid) => {
    try {
      const argv = readFileSync(`/proc/${pid}/cmdline`, "utf8").split("\0");
      return argv.includes(word) && argv.includes(state);
    } catch {
      return false;
    }
  });
}

async function shutDown() {
  if (serving().length > 0) execFileSync("sidework", ["--state-dir", state, "shutdown"]);
  await until(() => serving().length === 0);
}

/** Starts this test's server on a free TCP port. */
async function listen(host = "127.0.0.1", settings: Record<string, string> = {}) {
  const free = createServer().listen(0, host);
  await once(free, "listening");
  const { port } = free.address() as AddressInfo;
  await once(free.close(), "close");
  const [address, env] = [`${host}:${port}`, { ...process.env, ...settings }];
  const argv = ["serve", "--listen", address, "--state-dir", state];
  const server = spawn("sidework", argv, { cwd: "/", env, stdio: "ignore" });
  await until(async () => {
    const probe = createConnection(port, host);
    const open = await once(probe, "connect").catch(() => false);
    probe.destroy();
    return open && ["token", "sidework.sock"].every((name) => existsSync(join(state, name)));
  });
  return { server, address };
}

/** The address of a server with a certificate from certs/ca.crt. `other` is another authority. */
async function listenWithTls(host?: string) {
  for (const name of ["certs", "other"]) execFileSync("sidework", ["certs", name]);
  const { address } = await listen(host, {
    SIDEWORK_SERVER_TLS_CERT: join(folder, "certs/public/tls.crt"),
    SIDEWORK_SERVER_TLS_KEY: join(folder, "certs/public/tls.key"),
  });
  process.env.SIDEWORK_TOKEN = readFileSync(join(state, "token"), "utf8");
  return address;
}

async function echo(options: ConnectOptions = {}) {
  return (await (await connect(options)).start("echo hi")).output?.text;
}

function killCoordinatorAndOpenGate() {
  const [pid] = serving("coordinator");
  assert(pid);
  process.kill(Number(pid), "SIGKILL");
  writeFileSync("go", "");
}

async function startInBackground(client: Client, command: string) {
  const { task } = await client.start({ spec: { case: "process", value: { command } }, runInBackground: true });
  assert(task);
  return task.taskId;
}

async function waiting(client: Client) {
  return (await client.call(v1.SessionService.method.listNotifications, {})).notifications.length;
}

async function collect<T>(events: AsyncIterable<T>, see?: (event: T) => void) {
  const all = [];
  for await (const event of events) {
    all.push(event);
    see?.(event);
  }
  return all;
}

async function assertAborted(client: Client) {
  const listed = await client.call(tasks.listTasks, { activeOnly: false, includeForeground: true });
  assert.deepEqual(
    listed.tasks.map((task) => [task.status, task.stopReason]),
    [[KILLED, "aborted by the host"]],
  );
  assert.equal(await waiting(client), 0);
}

test("a command gets the caller's folder and environment", async () => {
  const client = await connect();
  process.env.LATER = "than the server";
  const { task, output } = await client.start('echo "$PWD $LATER"');
  assert.deepEqual([output?.text, task?.sessionId], [`${folder} than the server\n`, "test"]);
  mkdirSync("sub");
  await client.openSession({ workspace: "sub" });
  assert.equal((await client.start("pwd")).output?.text, `${folder}/sub\n`);
});

test("secrets are not sent", () => {
  const all = (...names: string[]) => Object.fromEntries(names.map((name) => [name, "x"]));
  const kept = {
    ...all("PWD", "SSH_AUTH_SOCK", "TOKENIZERS_PARALLELISM", "KEYBOARD", "GIT_CONFIG_KEY_0"),
    READ_URL: "postgres://app@db:5432/app",
    SOME_PROXY: "http://me:word@proxy",
  };
  process.env = {
    ...kept,
    ...all("OPENAI_API_KEY", "npm_config__authToken", "PGPASSWORD", "MYSQL_PWD", "SIDEWORK_X"),
    DATABASE_URL: "postgres://app:hunter2@db/app",
  };
  assert.deepEqual(localEnv(), kept);
});

test("clients that start at once share one server", async () => {
  const request = { requestId: "same", spec: { case: "process", value: { command: "true" } } } as const;
  const ids = await Promise.all([1, 2, 3, 4].map(async () => (await (await connect()).start(request)).task?.taskId));
  assert.equal(new Set(ids).size, 1);
  await until(() => serving().length - serving("--supervised").length === 1);
});

test("a server that cannot start says why", async () => {
  await assert.rejects(connect({ program: null }), /UNAVAILABLE: no server answers/);
  await assert.rejects(connect({ program: "./missing" }), /UNAVAILABLE: cannot start/);
  writeFileSync("bad.toml", "nonsense = 1");
  process.env.SIDEWORK_CONFIG = "bad.toml";
  await assert.rejects(connect(), /nonsense/);
});

test("a server started on demand is not the client's descendant", async () => {
  const client = await connect();
  const parent = (pid: number) => Number(/^PPid:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, "utf8"))?.[1]);
  assert(serving().length > 0);
  for (const member of serving()) {
    for (let pid = Number(member); pid > 0; pid = parent(pid)) assert.notEqual(pid, process.pid);
  }
  assert.deepEqual(serving("-c"), []);
  assert.equal((await client.start("kill -INT $$; echo ignored")).output?.text, "");
});

test("an address needs its token", async () => {
  const { server, address } = await listen();
  process.env.SIDEWORK_ADDR = address;
  await assert.rejects((await connect({ token: "wrong" })).start("true"), { reason: "UNAUTHENTICATED" });
  process.env.SIDEWORK_TOKEN = readFileSync(join(state, "token"), "utf8");
  process.env.MINE = "mine";
  assert.equal((await (await connect()).start('echo "$PWD $MINE"')).output?.text, "/ \n");
  server.kill();
  await once(server, "exit");
  await assert.rejects((await connect({ patienceMs: 200 })).start("true"), { reason: "UNAVAILABLE" });
});

test("slow failures of the store are one outage, but long calls are not", async (context) => {
  const { Outage } = await import(new URL("retry.js", import.meta.resolve("sidework")).href);
  let now = 0;
  context.mock.method(performance, "now", () => now);
  async function failTwice(reason: "STORE_UNAVAILABLE" | "UNAVAILABLE") {
    const outage = new Outage(30_000);
    for (now of [now + 40_000, now + 80_000])
      await outage.endure(new SideworkError(reason, grpc.status.UNAVAILABLE, "away"));
  }
  await failTwice("UNAVAILABLE");
  await assert.rejects(failTwice("STORE_UNAVAILABLE"), { reason: "STORE_UNAVAILABLE" });
});

test("TLS trusts the given authority, or else the system's", async () => {
  const address = await listenWithTls();
  const warnings: Error[] = [];
  process.on("warning", (warning) => warnings.push(warning));
  for (const form of [address, `https://${address}`, `https://${address.replace("127.0.0.1", "localhost")}/`]) {
    assert.equal(await echo({ address: form, ca: "certs/ca.crt" }), "hi\n");
  }
  process.env.SSL_CERT_FILE = "certs/ca.crt";
  assert.equal(await echo({ address: `https://${address}` }), "hi\n");
  Object.assign(process.env, { SSL_CERT_FILE: "other/ca.crt", SIDEWORK_ADDR: address, SIDEWORK_CA: "certs/ca.crt" });
  assert.equal(await echo(), "hi\n");
  assert.deepEqual(warnings, []);
});

test("TLS refuses what it cannot trust", async () => {
  const address = await listenWithTls();
  await assert.rejects(echo({ address: `https://${address}`, patienceMs: 200 }), /UNAVAILABLE.*certificate/);
  process.env.SSL_CERT_FILE = "certs/ca.crt";
  await assert.rejects(echo({ address, ca: "other/ca.crt", patienceMs: 200 }), /UNAVAILABLE.*certificate/);
  for (const ca of ["missing", "certs/ca.key"]) {
    await assert.rejects(echo({ address, ca }), { reason: "INVALID_ARGUMENT", message: new RegExp(ca) });
  }
});

test("TLS refuses a certificate for another host", async () => {
  const address = await listenWithTls("127.0.0.2");
  await assert.rejects(echo({ address, ca: "certs/ca.crt", patienceMs: 200 }), /UNAVAILABLE.*altnames/);
});

test("a token works until it is revoked", async () => {
  const { address } = await listen();
  const owner = await connect();
  const { token: issued, secret: token } = await owner.call(admin.issueToken, { role: v1.Role.HOST });
  assert.equal(await echo({ address, token }), "hi\n");
  await assert.rejects((await connect({ address, token })).call(admin.listTokens, {}), { reason: "NOT_PERMITTED" });
  await owner.call(admin.revokeToken, { tokenId: issued?.tokenId });
  await assert.rejects(echo({ address, token }), { reason: "UNAUTHENTICATED" });
});

test("a session goes to a runner with its labels", async () => {
  process.env.SIDEWORK_RUNNER_LABELS = "os=linux";
  const client = await connect();
  const { session } = await client.openSession({ runnerLabels: { os: "linux" } });
  const { runners } = await client.call(admin.listRunners, {});
  assert.deepEqual([session?.runnerId, session?.runnerLabels], [runners[0]?.runnerId, { os: "linux" }]);
  await assert.rejects(client.openSession({ sessionId: "other", runnerLabels: { os: "plan9" } }), {
    reason: "NO_RUNNER",
  });
});

test("errors are typed", async () => {
  const client = await connect();
  const notFound = { reason: "TASK_NOT_FOUND", code: grpc.status.NOT_FOUND, message: /^\w+: [^:]*bash-00000000/ };
  await assert.rejects(client.stop("bash-00000000"), notFound);
  await assert.rejects(client.follow("bash-00000000").next(), notFound);
  await assert.rejects(client.openSession({ workspace: "missing" }), SideworkError);
  assert((await client.callTool("Bash", {})).isError);
});

const calls: Record<string, (client: Client, signal?: AbortSignal) => Promise<string | undefined>> = {
  start: async (client, signal) => (await client.start(GATED, { signal })).output?.text,
  callTool: async (client, signal) => (await client.callTool("Bash", { command: GATED }, { signal })).text,
  run: async (client, signal) => (await collect(client.run(GATED, { signal }))).at(-1)?.output?.text,
};

for (const [name, call] of Object.entries(calls)) {
  test(`${name} outlives the coordinator`, async () => {
    const client = await connect();
    await client.openSession();
    const result = call(client);
    await until(() => existsSync("runs"));
    killCoordinatorAndOpenGate();
    assert.match((await result) ?? "", /before\nafter/);
    assert.equal(readFileSync("runs", "utf8"), "once\n");
  });

  test(`aborting ${name} stops the task`, async () => {
    const [client, controller] = [await connect(), new AbortController()];
    await client.openSession();
    const result = call(client, controller.signal);
    await until(() => existsSync("runs"));
    controller.abort();
    await assert.rejects(result, { name: "AbortError" });
    await assertAborted(client);
  });

  test(`aborting ${name} while the server is down does not wait to send the command`, { timeout: 10_000 }, async () => {
    const client = await connect();
    await shutDown();
    await assert.rejects(call(client, AbortSignal.timeout(200)), { name: "TimeoutError" });
  });
}

for (const how of ["run", "follow"]) {
  test(`the output of ${how} has no gap or repeat after a crash`, async () => {
    const client = await connect();
    const events = how === "run" ? client.run(GATED) : client.follow(await startInBackground(client, GATED));
    const seen = await collect<v1.RunTaskResponse | v1.FollowOutputResponse>(events, ({ data }) => {
      if (Buffer.from(data).toString() === "before\n") killCoordinatorAndOpenGate();
    });
    assert.equal(Buffer.concat(seen.map(({ data }) => data)).toString(), "before\nafter\n");
    assert.deepEqual(
      seen.flatMap(({ task }) => task?.status ?? []),
      how === "run" ? [RUNNING, COMPLETED] : [COMPLETED],
    );
  });
}

test("leaving a run stops the task", async () => {
  const client = await connect();
  for await (const event of client.run(GATED)) if (event.data.length > 0) break;
  await assertAborted(client);
});

test("waits", async () => {
  const client = await connect();
  const taskIds = [await startInBackground(client, GATED)];
  assert.equal((await client.wait({ taskIds, pattern: "^bef" })).matchedLine, "before");
  assert.equal((await client.wait({ taskIds, timeoutMs: 50 })).outcome, v1.WaitOutcome.TIMED_OUT);
  const result = client.wait({ taskIds });
  killCoordinatorAndOpenGate();
  assert.equal((await result).ended[0]?.output?.text, "before\nafter\n");
  assert.equal(await waiting(client), 0);
});

test("a notification comes again until it is handled", async () => {
  const client = await connect();
  const id = `task:${await startInBackground(client, "echo done")}:completed`;
  const seen: string[] = [];
  const refuse = (notification: v1.Notification) => {
    seen.push(notification.id);
    return Promise.reject(new Error("refused"));
  };
  await assert.rejects(client.handleNotifications(refuse), /refused/);
  await client.drainNotifications((notification) => seen.push(notification.id));
  assert.deepEqual(seen, [id, id]);
  assert.equal(await waiting(client), 0);
});

test("draining passes over an ending that the handler has taken", async () => {
  const client = await connect();
  const ids: string[] = [];
  const seen: unknown[] = [];
  while (ids.length < 3) {
    ids.push(await startInBackground(client, "true"));
    await client.wait({ taskIds: ids.slice(-1), peek: true });
  }
  await client.drainNotifications(({ task }) => {
    seen.push(task?.taskId);
    return client.wait({ taskIds: [ids[1]] });
  });
  assert.deepEqual(seen, [ids[0], ids[2]]);
});

test("notifications outlive the coordinator", async () => {
  const client = await connect();
  const ids = [await startInBackground(client, "true"), await startInBackground(client, GATED)];
  const seen: unknown[] = [];
  const watcher = client.handleNotifications(({ task }) => seen.push(task?.taskId));
  await until(async () => seen.length > 0 && (await waiting(client)) === 0);
  killCoordinatorAndOpenGate();
  await until(async () => seen.length > 1 && (await waiting(client)) === 0);
  client.close();
  await assert.rejects(watcher, /closed/);
  assert.deepEqual(seen, ids);
});

// The real server takes 600 s to answer like this, so a stand-in does.
test("long calls are repeated and input and tokens are not", async (t) => {
  const standIn = new grpc.Server();
  t.after(() => standIn.forceShutdown());
  const answer = (method: DescMethod, ...replies: Record<string, unknown>[]) => {
    const seen: Record<string, unknown>[] = [];
    const handle: grpc.handleUnaryCall<Record<string, unknown>, Record<string, unknown>> = ({ request }, reply) => {
      const next = replies[seen.push(request) - 1];
      reply(next ? null : { code: grpc.status.UNAVAILABLE }, next);
    };
    standIn.register(
      `/${method.parent.typeName}/${method.name}`,
      handle,
      (reply) => Buffer.from(toBinary(method.output, create(method.output, reply))),
      (bytes) => fromBinary(method.input, bytes) as Record<string, unknown>,
      "unary",
    );
    return seen;
  };
  const starts = answer(tasks.startTask, { task: { status: RUNNING } }, { task: { status: COMPLETED } });
  const tools = answer(v1.ToolService.method.callTool, { pending: true }, { text: "done" });
  const waits = answer(
    tasks.waitFor,
    { outcome: v1.WaitOutcome.TIMED_OUT, ended: [{ task: { taskId: "a" } }], running: [{ taskId: "b" }] },
    { outcome: v1.WaitOutcome.ENDED, ended: [{ task: { taskId: "b" } }] },
  );
  const inputs = answer(tasks.writeInput);
  const tokens = answer(admin.issueToken);
  const port = await promisify(standIn.bindAsync.bind(standIn))("127.0.0.1:0", grpc.ServerCredentials.createInsecure());

  const client = await connect({ address: `127.0.0.1:${port}` });
  assert.equal((await client.start("x")).task?.status, COMPLETED);
  assert.equal((await client.callTool("Bash", {})).text, "done");
  const { ended } = await client.wait({ taskIds: ["a", "b"], all: true });
  await assert.rejects(client.call(tasks.writeInput, {}), { reason: "UNAVAILABLE" });
  await assert.rejects(client.call(admin.issueToken, {}), { reason: "UNAVAILABLE" });
  assert.equal(tokens.length, 1);
  for (const [first, again] of [starts, tools]) {
    assert(first?.requestId);
    assert.deepEqual(again, first);
  }
  assert.deepEqual([ended.map(({ task }) => task?.taskId), waits[1]?.taskIds, inputs.length], [["a", "b"], ["b"], 1]);
  assert.notEqual(waits[1]?.requestId, waits[0]?.requestId);
});
