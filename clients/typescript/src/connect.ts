// Finding the server, and opening a channel to it.

import { existsSync, openSync, readFileSync } from "node:fs";
import { isIP } from "node:net";
import { resolve } from "node:path";
import { checkServerIdentity } from "node:tls";

import * as grpc from "@grpc/grpc-js";

import { SideworkError } from "./error.js";
import { defaultStateDir, ensureServer, socketIn } from "./local.js";

/** Where Debian, Fedora, SUSE and Alpine keep their roots. Node would use those that it ships with. */
const SYSTEM_ROOTS = [
  "/etc/ssl/certs/ca-certificates.crt",
  "/etc/pki/tls/certs/ca-bundle.crt",
  "/etc/ssl/ca-bundle.pem",
  "/etc/ssl/cert.pem",
];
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
  /** `host:port`, or `https://host:port` for TLS. Default: `SIDEWORK_ADDR`, and without that the local server. */
  address?: string;
  /** Goes with `address`. Default: `SIDEWORK_TOKEN`. */
  token?: string;
  /** A PEM file to trust in place of the system's roots. It turns TLS on for `host:port`. Default: `SIDEWORK_CA`. */
  ca?: string;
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
  const address = options.address || (options.stateDir ? "" : process.env.SIDEWORK_ADDR);
  if (address) return connectRemote(address, options);
  const stateDir = resolve(options.stateDir || defaultStateDir());
  await ensureServer(stateDir, options.program);
  const folder = openSync(stateDir, "r");
  const channel = new grpc.Client(`unix:${socketIn(folder)}`, grpc.credentials.createInsecure(), CHANNEL);
  return { channel, metadata: new grpc.Metadata(), folder };
}

function connectRemote(address: string, options: ConnectOptions): Connection {
  const token = (options.token ?? process.env.SIDEWORK_TOKEN ?? "").trim();
  if (/[^ -~]/.test(token)) throw invalid("the token must be plain ASCII");
  const metadata = new grpc.Metadata();
  metadata.set("authorization", `Bearer ${token}`);
  const target = address.replace(/^https?:\/\/|\/$/g, "");
  if (target.includes("://")) throw invalid(`"${address}" is not a host:port address`);
  const ca = options.ca || process.env.SIDEWORK_CA;
  const secure = address.startsWith("https://") || (ca && !address.startsWith("http://"));
  // Pings find a server that vanished in the middle of a long wait.
  const settings = { ...CHANNEL, "grpc.keepalive_time_ms": 30_000 };
  if (secure) return { channel: secureChannel(target, roots(ca), settings), metadata };
  return { channel: new grpc.Client(target, grpc.credentials.createInsecure(), settings), metadata };
}

function secureChannel(target: string, trusted: Buffer | undefined, settings: grpc.ChannelOptions): grpc.Client {
  const host = target.replace(/:\d+$/, "").replace(/^\[|\]$/g, "");
  const credentials = grpc.credentials.createSsl(trusted, null, null, {
    checkServerIdentity: (_, certificate) => checkServerIdentity(host, certificate),
  });
  // gRPC would send an IP address as the server's name, which TLS forbids and Node objects to.
  const name = isIP(host) ? { "grpc.ssl_target_name_override": "sidework.invalid" } : {};
  return new grpc.Client(target, credentials, { ...settings, ...name });
}

function roots(ca?: string): Buffer | undefined {
  const path = ca || process.env.SSL_CERT_FILE || SYSTEM_ROOTS.find((file) => existsSync(file));
  if (!path) return undefined;
  let pem: Buffer;
  try {
    pem = readFileSync(path);
  } catch (error) {
    throw invalid(`cannot read the certificate authority: ${(error as Error).message}`);
  }
  if (!pem.includes("-----BEGIN CERTIFICATE-----")) throw invalid(`${path} holds no PEM certificate`);
  return pem;
}

function invalid(message: string): SideworkError {
  return new SideworkError("INVALID_ARGUMENT", grpc.status.INVALID_ARGUMENT, message);
}
