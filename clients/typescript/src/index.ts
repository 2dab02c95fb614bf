export { Client } from "./client.js";
export type { Abortable, NotificationHandler, StartRequest, ToolOptions, WaitRequest } from "./client.js";
export type { ConnectOptions } from "./connect.js";
export { localEnv } from "./env.js";
export { SideworkError } from "./error.js";
export type { Reason } from "./gen/reason.js";
export * as v1 from "./gen/v1.js";
export { durationFromMs } from "@bufbuild/protobuf/wkt";
