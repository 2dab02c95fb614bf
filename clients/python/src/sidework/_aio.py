import asyncio
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, Self, Unpack

import grpc
from google.protobuf.message import Message

from ._connect import ConnectOptions, Target
from ._core import Core


class AsyncClient(Core):
    """The client for asyncio: `async with await AsyncClient.connect() as client`."""

    def __init__(self, target: Target, options: ConnectOptions) -> None:
        self._channel = target.channel(grpc.aio.insecure_channel, grpc.aio.secure_channel)
        self._cleanups: set[asyncio.Task[None]] = set()
        super().__init__(self._channel, target, options)

    @classmethod
    async def connect(cls, **options: Unpack[ConnectOptions]) -> Self:
        """Uses `SIDEWORK_ADDR` if that is set, and else the local server, which it starts if need be."""
        return cls(await asyncio.to_thread(Target, options), options)

    async def close(self) -> None:
        """Disconnects. The session and its background tasks go on."""
        await asyncio.gather(*self._cleanups)
        self._closed = True
        await self._channel.close(None)
        self._target.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, method: Any, request: Message) -> Any:
        return await method(request, metadata=self._target.metadata)

    async def _read(self, method: Any, request: Message) -> AsyncGenerator[Any, None]:
        call = method(request, metadata=self._target.metadata)
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                yield message
        finally:
            call.cancel()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _shield(self, cleanup: Coroutine[Any, Any, None]) -> None:
        # A second cancellation must not leave the task running.
        task = asyncio.create_task(cleanup)
        self._cleanups.add(task)
        task.add_done_callback(self._cleanups.discard)
        await asyncio.shield(task)
