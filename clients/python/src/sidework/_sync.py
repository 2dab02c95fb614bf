import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, Self, Unpack, cast

import grpc
from google.protobuf.message import Message

from . import v1
from ._connect import ConnectOptions, Target
from ._core import Core, Q, R, Spec, StartOptions, Streaming, Stubs, Unary

P = ParamSpec("P")


class _BlockingCore(Core):
    async def _send(self, method: Any, request: Message) -> Any:
        return method(request, metadata=self._target.metadata)

    async def _read(self, method: Any, request: Message) -> AsyncGenerator[Any, None]:
        call = method(request, metadata=self._target.metadata)
        try:
            for message in call:
                yield message
        finally:
            call.cancel()

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _shield(self, cleanup: Coroutine[Any, Any, None]) -> None:
        await cleanup


def _finish(step: Awaitable[R]) -> R:
    try:
        next(step.__await__())
    except StopIteration as done:
        return cast(R, done.value)
    raise AssertionError("a blocking call suspended")


def _iterate(messages: AsyncIterator[R]) -> Iterator[R]:
    while True:
        try:
            yield _finish(anext(messages))
        except StopAsyncIteration:
            return


def _generate(messages: AsyncGenerator[R, None]) -> Generator[R, None, None]:
    try:
        yield from _iterate(messages)
    finally:
        _finish(messages.aclose())


def _blocking(method: Callable[Concatenate[Core, P], Awaitable[R]]) -> Callable[Concatenate["Client", P], R]:
    def block(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _finish(method(self._core, *args, **kwargs))

    functools.update_wrapper(block, method)
    return block


def _awaitable(handle: Callable[[v1.Notification], object]) -> Callable[[v1.Notification], Awaitable[object]]:
    async def call(notification: v1.Notification) -> object:
        return handle(notification)

    return call


class Client(Stubs):
    """The blocking client: `with Client.connect() as client`. Threads may share one."""

    def __init__(self, target: Target, options: ConnectOptions) -> None:
        self._channel = target.channel(grpc.insecure_channel, grpc.secure_channel)
        self._core = _BlockingCore(self._channel, target, options)
        super().__init__(self._channel)

    @classmethod
    def connect(cls, **options: Unpack[ConnectOptions]) -> Self:
        """Uses `SIDEWORK_ADDR` if that is set, and else the local server, which it starts if need be."""
        return cls(Target(options), options)

    def close(self) -> None:
        """Disconnects. The session and its background tasks go on."""
        self._core._closed = True
        self._channel.close()
        self._core._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    open_session = _blocking(Core.open_session)
    close_session = _blocking(Core.close_session)
    start = _blocking(Core.start)
    wait = _blocking(Core.wait)
    stop = _blocking(Core.stop)
    list_tools = _blocking(Core.list_tools)
    call_tool = _blocking(Core.call_tool)

    def call(self, method: "Unary[Q, R]", request: Q) -> R:
        """Makes any unary call, with the session and a request id filled in, and repeats it if that is safe."""
        return _finish(self._core.call(method, request))

    def stream(self, method: "Streaming[Q, R]", request: Q) -> Generator[R, None, None]:
        """Reads any streaming call. A disconnect raises `UnavailableError`."""
        return _generate(self._core.stream(method, request))

    @contextmanager
    def run(self, spec: Spec, **options: Unpack[StartOptions]) -> Iterator[Iterator[v1.RunTaskResponse]]:
        """The task, its live output, then the end or the detach. Leaving the block before that stops the task."""
        block = self._core.run(spec, **options)
        events = _finish(block.__aenter__())
        try:
            yield _iterate(events)
        finally:
            _finish(block.__aexit__(None, None, None))

    def follow(self, task_id: str, offset: int = 0) -> Generator[v1.FollowOutputResponse, None, None]:
        """Output from `offset` with no gap or repeat, and last the ended task. Leaving early stops nothing."""
        return _generate(self._core.follow(task_id, offset))

    def drain_notifications(self, handle: Callable[[v1.Notification], object]) -> None:
        """Gives `handle` each notification that is waiting, and acknowledges it only once `handle` has returned."""
        _finish(self._core.drain_notifications(_awaitable(handle)))

    def handle_notifications(self, handle: Callable[[v1.Notification], object]) -> None:
        """As `drain_notifications`, and then for each new one, until `handle` raises or the server stays away."""
        _finish(self._core.handle_notifications(_awaitable(handle)))
