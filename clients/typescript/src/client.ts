import { randomUUID } from "node:crypto";
import { closeSync } from "node:fs";
import { resolve } from "node:path";

import {
  clone,
  create,
  type DescMessage,
  type DescMethod,
  type DescMethodServerStreaming,
  type DescMethodUnary,
  fromBinary,
  type JsonObject,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { durationFromMs } from "@bufbuild/protobuf/wkt";
import type { ServiceError } from "@grpc/grpc-js";

import { connect, type Connection, type ConnectOptions } from "./connect.js";
import { localEnv, localUmask } from "./env.js";
import { NotSentError, SideworkError, typed, unavailable } from "./error.js";
import * as v1 from "./gen/v1.js";
import { isRepeatable, Outage } from "./retry.js";

const tasks = v1.TaskService.method;
const sessions = v1.SessionService.method;
const tools = v1.ToolService.method;

/** The tools that hold a task in the foreground. Aborting any other only drops the call. */
const TASK_TOOLS = new Set(["Bash", "Agent", "AskUserQuestion"]);

type Init<T extends DescMessage> = MessageInitShape<T>;
type Fields<T extends DescMessage> = Extract<Init<T>, { $typeName?: undefined }>;

export interface Abortable {
  signal?: AbortSignal;
}
/** A string is a shell command. */
export type StartRequest = string | Fields<typeof v1.StartTaskRequestSchema>;
export type WaitRequest = Omit<Fields<typeof v1.WaitForRequestSchema>, "timeout"> & { timeoutMs?: number };
export type ToolOptions = Abortable & Pick<Fields<typeof v1.CallToolRequestSchema>, "history" | "requestId">;
export type NotificationHandler = (notification: v1.Notification) => unknown;

/** One call across its tries, and what an abort needs to know of it. */
interface Progress extends Abortable {
  maybeSent?: boolean;
  task?: v1.Task;
}

export class Client {
  readonly #connection: Connection;
  readonly #sessionId: string;
  readonly #patienceMs: number;
  readonly #inFlight = new Set<() => void>();
  #closed = false;
  #workspace = "";

  private constructor(connection: Connection, options: ConnectOptions) {
    this.#connection = connection;
    this.#sessionId = options.sessionId ?? "";
    this.#patienceMs = options.patienceMs ?? 30_000;
  }

  /** Uses `SIDEWORK_ADDR` if that is set, and else the local server, which it starts if need be. */
  static async connect(options: ConnectOptions = {}): Promise<Client> {
    return new Client(await connect(options), options);
  }

  /** Disconnects, and fails the calls under way. The session and its tasks go on. */
  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    for (const cancel of this.#inFlight) cancel();
    this.#connection.channel.close();
    if (this.#connection.folder !== undefined) closeSync(this.#connection.folder);
  }

  /**
   * Makes any unary call: `call(v1.TaskService.method.getTask, { taskId })`. It fills in the session and a
   * request id, and repeats the call while the server restarts, if that is safe.
   */
  async call<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    init: Init<I>,
    { signal }: Abortable = {},
  ): Promise<MessageShape<O>> {
    const request = this.#filled(method.input, init);
    return this.#retry(method, () => request, { signal });
  }

  /** Reads any streaming call. A disconnect throws `UNAVAILABLE`. */
  async *stream<I extends DescMessage, O extends DescMessage>(
    method: DescMethodServerStreaming<I, O>,
    init: Init<I>,
    { signal }: Abortable = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    this.#check(signal);
    const { channel, metadata } = this.#connection;
    const call = channel.makeServerStreamRequest(...codec(method), this.#filled(method.input, init), metadata);
    // Cancelling emits an error, by when the loop below may no longer listen.
    call.on("error", () => undefined);
    const release = this.#track(call, signal);
    try {
      for await (const message of call) {
        this.#check(signal);
        yield message as MessageShape<O>;
      }
    } catch (error) {
      this.#check(signal);
      throw typed(error as ServiceError);
    } finally {
      release();
      call.cancel();
    }
  }

  /** Creates, reopens or updates the session. On a local server the workspace is this folder by default. */
  async openSession(
    init: Fields<typeof v1.OpenSessionRequestSchema> = {},
    options?: Abortable,
  ): Promise<v1.OpenSessionResponse> {
    const workspace = this.#local ? resolve(init.workspace || this.#workspace) : init.workspace;
    const response = await this.call(sessions.openSession, { ...init, workspace }, options);
    if (!init.sessionId) this.#workspace = response.session?.workspace ?? "";
    return response;
  }

  /** Stops the session's tasks, unless they are kept alive. */
  closeSession(options?: Abortable): Promise<v1.CloseSessionResponse> {
    return this.call(sessions.closeSession, {}, options);
  }

  /** Resolves when the task has ended or is in the background. An abort stops the task. */
  async start(init: StartRequest, { signal }: Abortable = {}): Promise<v1.StartTaskResponse> {
    const request = this.#startRequest(init);
    const progress: Progress = { signal };
    try {
      for (;;) {
        const response = await this.#retry(tasks.startTask, () => request, progress);
        progress.task = response.task;
        if (response.task?.status !== v1.TaskStatus.RUNNING || response.task.background) return response;
      }
    } catch (error) {
      if (signal?.aborted) await this.#abandon(progress, () => this.#taskOfStart(request));
      throw error;
    }
  }

  /** The task, its live output, then the end or the detach. An abort, or leaving the loop early, stops the task. */
  async *run(init: StartRequest, { signal }: Abortable = {}): AsyncGenerator<v1.RunTaskResponse, void> {
    const start = this.#startRequest(init);
    const request = convert(v1.StartTaskRequestSchema, start, v1.RunTaskRequestSchema);
    const progress: Progress = { signal };
    let over = false;
    let stopping: Promise<void> | undefined;
    const stop = () => {
      if (!over) stopping ??= this.#abandon(progress, () => this.#taskOfStart(start));
    };
    // The reader may be busy with an event when the abort comes.
    signal?.addEventListener("abort", stop);
    try {
      for await (const message of this.#resume(tasks.runTask, request, progress)) {
        if (message.nextOffset > request.offset) request.offset = message.nextOffset;
        over = message.output !== undefined;
        // Every reconnect begins with the task again.
        if (message.task && progress.task && !over) continue;
        progress.task ??= message.task;
        yield message;
        if (over) return;
      }
    } catch (error) {
      over ||= error instanceof SideworkError;
      throw error;
    } finally {
      signal?.removeEventListener("abort", stop);
      stop();
      await stopping;
    }
  }

  /** Output from `offset` with no gap or repeat, and last the ended task. Leaving early stops nothing. */
  async *follow(
    taskId: string,
    { offset = 0n, signal }: Abortable & { offset?: bigint } = {},
  ): AsyncGenerator<v1.FollowOutputResponse, void> {
    const request = create(v1.FollowOutputRequestSchema, { taskId, offset });
    for await (const message of this.#resume(tasks.followOutput, request, { signal })) {
      request.offset = message.nextOffset;
      yield message;
      if (message.task) return;
    }
  }

  /** `WaitFor` with any timeout, or with none for ever. */
  async wait(
    { timeoutMs = Infinity, ...init }: WaitRequest = {},
    { signal }: Abortable = {},
  ): Promise<v1.WaitForResponse> {
    const request = this.#filled(v1.WaitForRequestSchema, init);
    const deadline = performance.now() + timeoutMs;
    const left = () => Math.min(Math.max(Math.ceil(deadline - performance.now()), 0), 600_000);
    const ended: v1.EndedTask[] = [];
    for (;;) {
      const response = await this.#retry(tasks.waitFor, () => ({ ...request, timeout: durationFromMs(left()) }), {
        signal,
      });
      ended.push(...response.ended);
      if (response.outcome !== v1.WaitOutcome.TIMED_OUT || left() === 0) return { ...response, ended };
      // The endings so far have been handed over, so the next call is a new one, for the rest.
      request.taskIds = response.running.map((task) => task.taskId);
      request.requestId = randomUUID();
    }
  }

  /** Stops a task and all under it, and resolves once they are gone. */
  stop(init: string | Fields<typeof v1.StopTaskRequestSchema>, options?: Abortable): Promise<v1.StopTaskResponse> {
    return this.call(tasks.stopTask, typeof init === "string" ? { taskId: init } : init, options);
  }

  async listTools(options?: Abortable): Promise<v1.Tool[]> {
    return (await this.call(tools.listTools, {}, options)).tools;
  }

  /** The tool's result, however long its task takes. `input` may be the model's JSON text. An abort stops the task. */
  async callTool(
    name: string,
    input: JsonObject | string,
    { signal, ...init }: ToolOptions = {},
  ): Promise<v1.CallToolResponse> {
    const parsed = typeof input === "string" ? parseObject(input || "{}") : input;
    if (!parsed) {
      const text = "INVALID_ARGUMENT: the arguments must be one JSON object";
      return create(v1.CallToolResponseSchema, { text, isError: true });
    }
    const request = this.#filled(v1.CallToolRequestSchema, { ...init, name, arguments: parsed });
    const progress: Progress = { signal };
    try {
      for (;;) {
        const response = await this.#retry(tools.callTool, () => request, progress);
        if (!response.pending) return response;
      }
    } catch (error) {
      if (signal?.aborted && TASK_TOOLS.has(name)) await this.#abandon(progress, () => this.#taskOfTool(request));
      throw error;
    }
  }

  /** Gives `handle` each notification that is waiting, and acknowledges it only once `handle` has succeeded. */
  async drainNotifications(handle: NotificationHandler, options?: Abortable): Promise<void> {
    for (;;) {
      // Listed afresh for each: while `handle` was busy, a wait may have taken the next.
      const [next] = (await this.call(sessions.listNotifications, { limit: 1 }, options)).notifications;
      if (!next) return;
      await handle(next);
      // It has been handled, so an abort must not keep this back.
      await this.call(sessions.ackNotifications, { ids: [next.id] });
    }
  }

  /** As `drainNotifications`, then for each new one, until an abort, `handle` throws or the server stays away. */
  async handleNotifications(handle: NotificationHandler, { signal }: Abortable = {}): Promise<void> {
    const wakeups = this.#resume(sessions.watchNotifications, create(v1.WatchNotificationsRequestSchema), { signal });
    try {
      while (!(await wakeups.next()).done) await this.drainNotifications(handle, { signal });
    } finally {
      await wakeups.return();
    }
  }

  get #local(): boolean {
    return this.#connection.folder !== undefined;
  }

  #check(signal?: AbortSignal): void {
    signal?.throwIfAborted();
    if (this.#closed) throw new Error("the client is closed");
  }

  /** Cancels `call` on an abort or a close, until the function that it returns is called. */
  #track(call: { cancel(): void }, signal?: AbortSignal): () => void {
    const cancel = () => {
      call.cancel();
    };
    this.#inFlight.add(cancel);
    signal?.addEventListener("abort", cancel);
    return () => {
      this.#inFlight.delete(cancel);
      signal?.removeEventListener("abort", cancel);
    };
  }

  #filled<T extends DescMessage>(schema: T, init: Init<T>): MessageShape<T> {
    const request = clone(schema, create(schema, init));
    if ("sessionId" in request) request.sessionId ||= this.#sessionId;
    if ("requestId" in request) request.requestId ||= randomUUID();
    return request;
  }

  #startRequest(init: StartRequest): v1.StartTaskRequest {
    const request = this.#filled(
      v1.StartTaskRequestSchema,
      typeof init === "string" ? { spec: { case: "process", value: { command: init } } } : init,
    );
    const spec = request.spec.value;
    if (this.#local && spec && "cwd" in spec) {
      spec.cwd = resolve(this.#workspace, spec.cwd);
      if (Object.keys(request.baseEnv).length === 0) request.baseEnv = localEnv();
      if (request.spec.case === "process") request.spec.value.umask ??= localUmask();
    }
    return request;
  }

  #send<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: MessageShape<I>,
    signal?: AbortSignal,
  ): Promise<MessageShape<O>> {
    const { channel, metadata } = this.#connection;
    return new Promise((succeed, fail) => {
      const call = channel.makeUnaryRequest(...codec(method), request, metadata, (error, response) => {
        release();
        if (response && !error) succeed(response);
        else fail(error ? typed(error) : unavailable("the server sent no response"));
      });
      const release = this.#track(call, signal);
    });
  }

  async #retry<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: () => MessageShape<I>,
    progress: Progress,
  ): Promise<MessageShape<O>> {
    const outage = new Outage(this.#patienceMs);
    for (;;) {
      this.#check(progress.signal);
      const [attempt, sentBefore] = [request(), progress.maybeSent];
      progress.maybeSent = true;
      try {
        return await this.#send(method, attempt, progress.signal);
      } catch (error) {
        if (error instanceof NotSentError) progress.maybeSent = sentBefore;
        this.#check(progress.signal);
        if (!(error instanceof NotSentError) && !isRepeatable(attempt)) throw error;
        await outage.endure(error);
      }
    }
  }

  /** Opens a stream again after each break. The reader moves `request` on, and leaves at the last message. */
  async *#resume<I extends DescMessage, O extends DescMessage>(
    method: DescMethodServerStreaming<I, O>,
    request: MessageShape<I>,
    progress: Progress = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    let outage = new Outage(this.#patienceMs);
    for (;;) {
      this.#check(progress.signal);
      const sentBefore = progress.maybeSent;
      progress.maybeSent = true;
      try {
        for await (const message of this.stream(method, request as Init<I>, progress)) {
          outage = new Outage(this.#patienceMs);
          yield message;
        }
        throw unavailable("the server ended the stream early");
      } catch (error) {
        if (error instanceof NotSentError) progress.maybeSent = sentBefore;
        this.#check(progress.signal);
        await outage.endure(error);
      }
    }
  }

  /** Stops the task of a start that was aborted. */
  async #abandon(progress: Progress, find: () => Promise<v1.Task | undefined>): Promise<void> {
    if (!progress.maybeSent) return;
    try {
      const task = progress.task ?? (await find());
      if (task?.status !== v1.TaskStatus.RUNNING) return;
      await this.stop({ taskId: task.taskId, reason: "aborted by the host", suppressNotification: true });
    } catch {
      // This must not hide the abort. The server detaches the task, so its ending is still notified.
    }
  }

  // A unary call tells its task only at the end. Repeated as a stream, it tells it first.

  async #taskOfStart(request: v1.StartTaskRequest): Promise<v1.Task | undefined> {
    const repeat = convert(v1.StartTaskRequestSchema, request, v1.RunTaskRequestSchema);
    for await (const { task } of this.#resume(tasks.runTask, repeat)) return task;
  }

  async #taskOfTool(request: v1.CallToolRequest): Promise<v1.Task | undefined> {
    const repeat = convert(v1.CallToolRequestSchema, request, v1.StreamToolRequestSchema);
    for await (const { event } of this.#resume(tools.streamTool, repeat)) {
      return event.case === "task" ? event.value : undefined;
    }
  }
}

function codec<I extends DescMessage, O extends DescMessage>(
  method: Pick<DescMethod, "parent" | "name"> & { input: I; output: O },
) {
  return [
    `/${method.parent.typeName}/${method.name}`,
    (request: MessageShape<I>) => Buffer.from(toBinary(method.input, request)),
    (bytes: Buffer) => fromBinary(method.output, bytes),
  ] as const;
}

/** Between a unary request and its streaming twin, which share their field numbers. */
function convert<A extends DescMessage, B extends DescMessage>(
  from: A,
  message: MessageShape<A>,
  to: B,
): MessageShape<B> {
  return fromBinary(to, toBinary(from, message));
}

function parseObject(text: string): JsonObject | undefined {
  try {
    const value: unknown = JSON.parse(text);
    return value instanceof Object && !Array.isArray(value) ? (value as JsonObject) : undefined;
  } catch {
    return undefined;
  }
}
