import { setTimeout as sleep } from "node:timers/promises";

import { isMessage, type Message } from "@bufbuild/protobuf";
import { status } from "@grpc/grpc-js";

import { NotSentError, SideworkError } from "./error.js";
import * as v1 from "./gen/v1.js";

const ONCE_ONLY = [v1.WriteInputRequestSchema, v1.SignalTaskRequestSchema, v1.IssueTokenRequestSchema];

export function isRepeatable(request: Message): boolean {
  if (isMessage(request, v1.AppendOutputRequestSchema)) return request.offset !== undefined;
  return !ONCE_ONLY.some((schema) => isMessage(request, schema));
}

/** Paces the tries of one call while the server is away. */
export class Outage {
  #began?: number;
  #lastFailure = performance.now();

  constructor(private readonly patienceMs: number) {}

  /** Pauses if trying again makes sense, and else throws. */
  async endure(error: unknown): Promise<void> {
    const now = performance.now();
    // A try that lasted longer than its failure takes to show had got through, so this is a new outage.
    const slowest = error instanceof SideworkError && error.reason === "STORE_UNAVAILABLE" ? 90_000 : 15_000;
    if (now - this.#lastFailure > slowest && !(error instanceof NotSentError)) this.#began = undefined;
    this.#lastFailure = now;
    const lasted = now - (this.#began ??= now);
    if (!(error instanceof SideworkError) || error.code !== status.UNAVAILABLE || lasted >= this.patienceMs)
      throw error;
    await sleep(Math.min(Math.max(lasted / 2, 5), 250));
  }
}
