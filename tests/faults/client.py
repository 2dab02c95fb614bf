"""The generated stubs, with the retries that the manual asks of a host and no others.

No attempt has a deadline: a retry after one would hide a wake-up that never came.
"""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import cycle
from typing import Any

import grpc

from sidework import v1

Address = tuple[str, int]

CURABLE = {"UNAVAILABLE", "STORE_UNAVAILABLE", "DISK_FULL", "STORE_WRITE_FAILURE", "WATCH_LAGGED"}
STUBS = [v1.TaskServiceStub, v1.SessionServiceStub, v1.AgentServiceStub, v1.QuestionServiceStub, v1.AdminServiceStub]
OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 20),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
PAUSE = 0.04


class Refused(Exception):
    def __init__(self, method: str, reason: str, message: str) -> None:
        super().__init__(f"{method}: {message}")
        self.reason = reason


class Client:
    """Sends each attempt to the next of its addresses."""

    def __init__(self, addresses: list[Address], token: str, authority: bytes | None = None) -> None:
        self.addresses = addresses
        self.metadata = (("authorization", f"Bearer {token}"),)
        targets = [f"ipv4:{host}:{port}" for host, port in addresses]
        if authority:
            credentials = grpc.ssl_channel_credentials(authority)
            self.channels = [grpc.aio.secure_channel(target, credentials, OPTIONS) for target in targets]
        else:
            self.channels = [grpc.aio.insecure_channel(target, OPTIONS) for target in targets]
        self.methods = cycle(
            [{name: call for stub in STUBS for name, call in vars(stub(channel)).items()} for channel in self.channels]
        )

    async def close(self) -> None:
        for channel in self.channels:
            await channel.close()

    def attempt(self, method: str, **fields: Any) -> Any:
        return next(self.methods)[method](getattr(v1, f"{method}Request")(**fields), metadata=self.metadata)

    async def call(self, method: str, **fields: Any) -> Any:
        while True:
            try:
                return await self.attempt(method, **fields)
            except grpc.aio.AioRpcError as error:
                await recover(method, error)

    async def stream(self, method: str, resume: Callable[[], dict] = dict, **fields: Any) -> AsyncIterator[Any]:
        """`resume` gives the fields that differ from one attempt to the next."""
        while True:
            call = self.attempt(method, **fields, **resume())
            try:
                async for message in call:
                    yield message
                return
            except grpc.aio.AioRpcError as error:
                await recover(method, error)
            finally:
                call.cancel()

    def cut(self) -> int:
        """Shuts this process's connections to the addresses under gRPC's feet, and says how many there were."""
        count = 0
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                    continue
                with socket.socket(fileno=os.dup(int(descriptor))) as connection:
                    peer = connection.getpeername()
                    if isinstance(peer, tuple) and (peer[0].removeprefix("::ffff:"), peer[1]) in self.addresses:
                        connection.shutdown(socket.SHUT_RDWR)
                        count += 1
        return count


async def recover(method: str, error: grpc.aio.AioRpcError) -> None:
    """Pauses if the call may be repeated, and raises if not. An error without a reason is the transport's."""
    message = error.details() or ""
    reason = re.match(r"([A-Z_]{4,}|task\.\w+):", message)
    if reason and reason[1] not in CURABLE:
        raise Refused(method, reason[1], message) from None
    await asyncio.sleep(PAUSE)
