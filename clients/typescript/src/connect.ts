// Finding the server, and starting a local one on demand.

import { spawn } from "node:child_process";
import { closeSync, existsSync, fstatSync, ftruncateSync, mkdirSync, openSync, readFileSync } from "node:fs";
import { createConnection } from "node:net";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import * as grpc from "@grpc/grpc-js";

import { SideworkError, unavailable } from "./error.js";

const STARTUP_MS = 20_000;
const CHANNEL: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": 64 << 20,
  // A service is back within a second, while gRPC's own pauses grow to minutes.
  "grpc.initial_reconnect_backoff_ms": 20,
  "grpc.max_reconnect_backoff_ms": 250,
  // The shared pool goes by address, and a descriptor's number may come to mean another folder.
  "grpc.use_local_subchannel_pool": 1,
  "grpc.enable_http_proxy": 0,
  // Its own repeats would hide whether a call was sent.
  "grpc.enable_retries": 0,
};

export interface ConnectOptions {
  /** For every request that names none. Default: `default`. */
  sessionId?: string;
  /** `host:port`. Default: `SIDEWORK_ADDR`, and without that the local server. */
  address?: string;
  /** Goes with `address`. Default: `SIDEWORK_TOKEN`. */
  token?: string;
  /** The local server's folder. Default: `SIDEWORK_STATE_DIR`, or `sidework` in the user's state folder. */
  stateDir?: string;
  /** What to start if no local server runs; `null` starts nothing. Default: `sidework` on `PATH`. */
  program?: string | null;
  /** How long the server may stay away before a call gives up. Default: 30 s. */
  patienceMs?: number;
}

export interface Connection {
  channel: grpc.Client;
  metadata: grpc.Metadata;
  /** The state folder's descriptor, if the server is local. */
  folder?: number;
}

export async function connect(options: ConnectOptions): Promise<Connection> {
  const [metadata, plain] = [new grpc.Metadata(), grpc.credentials.createInsecure()];
  const address = (options.address || (options.stateDir ? "" : process.env.SIDEWORK_ADDR))?.replace(/^http:\/\//, "");
  if (address) {
    const token = (options.token ?? process.env.SIDEWORK_TOKEN ?? "").trim();
    const invalid = (message: string) => new SideworkError("INVALID_ARGUMENT", grpc.status.INVALID_ARGUMENT, message);
    if (/[^ -~]/.test(token)) throw invalid("the token must be plain ASCII");
    if (address.includes("://")) throw invalid(`"${address}" is not a host:port address`);
    metadata.set("authorization", `Bearer ${token}`);
    // Pings find a server that vanished in the middle of a long wait.
    return { channel: new grpc.Client(address, plain, { ...CHANNEL, "grpc.keepalive_time_ms": 30_000 }), metadata };
  }
  const states = process.env.XDG_STATE_HOME || join(homedir(), ".local/state");
  const stateDir = resolve(options.stateDir || process.env.SIDEWORK_STATE_DIR || join(states, "sidework"));
  if (!(await answers(stateDir))) {
    if (options.program === null) throw unavailable(`no server answers in ${stateDir}`);
    await start(options.program ?? "sidework", stateDir).catch((error: unknown) => {
      throw error instanceof SideworkError
        ? error
        : unavailable(`cannot start a server in ${stateDir}: ${String(error)}`);
    });
  }
  const folder = openSync(stateDir, "r");
  return { channel: new grpc.Client(`unix:${socketIn(folder)}`, plain, CHANNEL), metadata, folder };
}

/** A name that fits `sun_path`, however long the folder's real one is. */
function socketIn(folder: number): string {
  return `/proc/self/fd/${String(folder)}/sidework.sock`;
}

async function answers(stateDir: string): Promise<boolean> {
  let folder: number;
  try {
    folder = openSync(stateDir, "r");
  } catch {
    return false;
  }
  const probe = createConnection(socketIn(folder));
  await new Promise((settled) => probe.once("connect", settled).once("error", settled));
  const connected = !probe.destroyed;
  probe.destroy();
  closeSync(folder);
  return connected;
}

async function start(program: string, stateDir: string): Promise<void> {
  mkdirSync(stateDir, { recursive: true, mode: 0o700 });
  const logPath = join(stateDir, "server.log");
  const log = openSync(logPath, "a");
  if (fstatSync(log).size > 8 << 20) ftruncateSync(log);
  const firstLine = fstatSync(log).size;
  const config = process.env.SIDEWORK_CONFIG;
  const command = program.includes("/") ? resolve(program) : program;
  const server = spawn(command, ["serve", "--listen", "none", "--state-dir", stateDir], {
    stdio: ["ignore", "ignore", log],
    env: config ? { ...process.env, SIDEWORK_CONFIG: resolve(config) } : process.env,
    // The server must not depend on the folder or the terminal of whoever happened to start it.
    cwd: existsSync(homedir()) ? homedir() : "/",
    detached: true,
  });
  closeSync(log);
  server.unref();
  await new Promise((spawned, failed) => server.once("spawn", spawned).once("error", failed));
  const deadline = performance.now() + STARTUP_MS;
  for (;;) {
    // If several clients start one at once, the others' servers give up and the winner's answers.
    const exited = server.exitCode !== null || server.signalCode !== null;
    if (await answers(stateDir)) return;
    const said = readFileSync(logPath).subarray(firstLine).toString().trim();
    const failed = /^sidework:(?!.*already uses)/m.test(said) || !said.includes("already uses");
    if ((exited && failed) || performance.now() > deadline) {
      throw unavailable(`the server did not start: ${said}`);
    }
    await sleep(5);
  }
}
