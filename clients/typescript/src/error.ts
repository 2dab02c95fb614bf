import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import { type ServiceError, status } from "@grpc/grpc-js";

import type { Reason } from "./gen/reason.js";

/** A failed call. The message begins with the reason and says what to do next. */
export class SideworkError extends Error {
  override readonly name = "SideworkError";

  constructor(
    /** A newer server may give one that this type does not list. */
    readonly reason: Reason,
    /** The gRPC status code. */
    readonly code: status,
    message: string,
    options?: ErrorOptions,
  ) {
    super(`${reason}: ${message}`, options);
  }
}

/** There was no connection, so the server cannot have seen this try. */
export class NotSentError extends SideworkError {}

export function unavailable(message: string): SideworkError {
  return new SideworkError("UNAVAILABLE", status.UNAVAILABLE, message);
}

export function typed(cause: ServiceError): SideworkError {
  const reason = reasonOf(cause);
  if (reason) return new SideworkError(reason, cause.code, cause.details.replace(`${reason}: `, ""), { cause });
  // No service gave this status, so the transport did.
  switch (cause.code) {
    case status.OUT_OF_RANGE:
    case status.RESOURCE_EXHAUSTED:
      return new SideworkError("TOO_LARGE", status.INVALID_ARGUMENT, cause.details, { cause });
    case status.DEADLINE_EXCEEDED:
      return new SideworkError("TIMED_OUT", cause.code, cause.details, { cause });
    case status.UNIMPLEMENTED:
      return new SideworkError("INTERNAL", status.INTERNAL, cause.details, { cause });
    default: {
      const Kind = cause.details.startsWith("No connection established") ? NotSentError : SideworkError;
      return new Kind("UNAVAILABLE", status.UNAVAILABLE, cause.details, { cause });
    }
  }
}

/** `google.rpc.Status.details` (3) holds `Any` values (type 1, bytes 2); an `ErrorInfo` has its reason in field 1. */
function reasonOf(error: ServiceError): Reason | undefined {
  const text = (bytes?: Uint8Array) => new TextDecoder().decode(bytes);
  const [details] = error.metadata.get("grpc-status-details-bin");
  const info = fields(details instanceof Uint8Array ? details : undefined, 3).find((any) =>
    text(fields(any, 1)[0]).endsWith("/google.rpc.ErrorInfo"),
  );
  return info && (text(fields(fields(info, 2)[0], 1)[0]) as Reason);
}

function fields(message: Uint8Array | undefined, wanted: number): Uint8Array[] {
  const reader = new BinaryReader(message ?? new Uint8Array());
  const found = [];
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    if (number === wanted && type === WireType.LengthDelimited) found.push(reader.bytes());
    else reader.skip(type, number);
  }
  return found;
}
