"""Reading a failure, and deciding whether to try again."""

import time
from typing import Any, cast

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from . import errors, v1
from .errors import SideworkError

_BY_REASON = {kind.reason: kind for kind in SideworkError.__subclasses__()}
_FROM_TRANSPORT: dict[grpc.StatusCode, type[SideworkError]] = {
    grpc.StatusCode.OUT_OF_RANGE: errors.TooLargeError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.TimedOutError,
    grpc.StatusCode.UNIMPLEMENTED: errors.InternalError,
}


class NotSentError(errors.UnavailableError):
    """There was no connection, so the server cannot have seen this try."""


def typed(failure: grpc.RpcError) -> SideworkError:
    code, message = failure.code(), failure.details() or ""
    trailers: dict[str, Any] = {key: value for key, value in cast(Any, failure.trailing_metadata()) or ()}
    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        if detail.Unpack(info):
            error = _BY_REASON.get(info.reason, SideworkError)(message.removeprefix(f"{info.reason}: "))
            error.reason, error.code = info.reason, code
            return error
    # No service gave this status, so the transport did.
    if message.startswith("failed to connect"):
        return NotSentError(message)
    return _FROM_TRANSPORT.get(code, errors.UnavailableError)(message)


def is_repeatable(request: Message) -> bool:
    if isinstance(request, v1.AppendOutputRequest):
        return request.HasField("offset")
    return not isinstance(request, v1.WriteInputRequest | v1.SignalTaskRequest | v1.IssueTokenRequest)


class Outage:
    """Paces the tries of one call while the server is away."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._began: float | None = None
        self._last_failure = time.monotonic()

    def pause_after(self, error: SideworkError) -> float:
        """Seconds until the next try. Raises `error` if there should be none."""
        now = time.monotonic()
        # A try that lasted longer than its failure takes to show had got through, so this is a new outage.
        slowest = 90 if isinstance(error, errors.StoreUnavailableError) else 15
        if self._began is None or (now - self._last_failure > slowest and not isinstance(error, NotSentError)):
            self._began = now
        self._last_failure = now
        if error.code != grpc.StatusCode.UNAVAILABLE or now - self._began >= self._patience:
            raise error
        return min(max((now - self._began) / 2, 0.005), 0.25)
