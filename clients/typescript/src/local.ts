// The local server: its folder, its socket, and starting it on demand.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, existsSync, fstatSync, ftruncateSync, mkdirSync, openSync, readFileSync } from "node:fs";
import { createConnection } from "node:net";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { unavailable } from "./error.js";

const STARTUP_MS = 20_000;
// The server is shared, so it must not stay this process's descendant: some hosts end all of those. A shell stands
// between the two, to tell of a failed start by exiting, and is killed once the server answers.
const GO_BETWEEN = ["-c", '"$@"; exit', "sh"];

export function defaultStateDir(): string {
  const states = process.env.XDG_STATE_HOME || join(homedir(), ".local/state");
  return process.env.SIDEWORK_STATE_DIR || join(states, "sidework");
}

/** A name that fits `sun_path`, however long the folder's real one is. */
export function socketIn(folder: number): string {
  return `/proc/self/fd/${String(folder)}/sidework.sock`;
}

export async function ensureServer(stateDir: string, program: string | null = "sidework"): Promise<void> {
  if (await answers(stateDir)) return;
  if (program === null) throw unavailable(`no server answers in ${stateDir}`);
  try {
    await start(program, stateDir);
  } catch (error) {
    throw unavailable(`cannot start a server in ${stateDir}: ${(error as Error).message}`);
  }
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
  const shell = spawn("/bin/sh", [...GO_BETWEEN, command, "serve", "--listen", "none", "--state-dir", stateDir], {
    stdio: ["ignore", "ignore", log],
    env: config ? { ...process.env, SIDEWORK_CONFIG: resolve(config) } : process.env,
    // The server must not depend on the folder or the terminal of whoever happened to start it.
    cwd: existsSync(homedir()) ? homedir() : "/",
    detached: true,
  });
  closeSync(log);
  await once(shell, "spawn");
  const exit = once(shell, "exit");
  const deadline = performance.now() + STARTUP_MS;
  try {
    for (;;) {
      // If several clients start one at once, the others' servers give up and the winner's answers.
      const exited = shell.exitCode !== null || shell.signalCode !== null;
      if (await answers(stateDir)) return;
      const said = readFileSync(logPath).subarray(firstLine).toString().trim();
      const failed = /^sidework:(?!.*already uses)/m.test(said) || !said.includes("already uses");
      if ((exited && failed) || performance.now() > deadline) throw new Error(said || "it did not answer");
      await sleep(5);
    }
  } finally {
    shell.kill("SIGKILL");
    await exit;
  }
}
