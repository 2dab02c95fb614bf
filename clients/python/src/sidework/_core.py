"""All that the two clients do, written once as coroutines over four primitives.

`AsyncClient` gives it primitives that suspend. `Client` gives it ones that block, so its coroutines finish in one step.
"""

import asyncio
import copy
import json
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, cast

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from . import v1
from ._connect import ConnectOptions, Target
from ._env import local_env, local_umask
from ._retry import NotSentError, Outage, is_repeatable, typed
from .errors import SideworkError, UnavailableError

Q = TypeVar("Q", bound=Message)
R = TypeVar("R")
# Quoted, because these classes are generic only to a type checker.
Unary: TypeAlias = "grpc.UnaryUnaryMultiCallable[Q, R] | grpc.aio.UnaryUnaryMultiCallable[Q, R]"
Streaming: TypeAlias = "grpc.UnaryStreamMultiCallable[Q, R] | grpc.aio.UnaryStreamMultiCallable[Q, R]"
Spec: TypeAlias = str | v1.ProcessSpec | v1.AgentSpec | v1.QuestionSpec | v1.WorkflowSpec | v1.ExternalSpec

_ABORTS = (KeyboardInterrupt, SystemExit, asyncio.CancelledError)
_SPEC_FIELDS = {
    v1.ProcessSpec: "process",
    v1.AgentSpec: "agent",
    v1.QuestionSpec: "question",
    v1.WorkflowSpec: "workflow",
    v1.ExternalSpec: "external",
}
# The tools that hold a task in the foreground. Aborting any other only drops the call.
_TASK_TOOLS = {"Bash", "Agent", "AskUserQuestion"}


class StartOptions(TypedDict, total=False):
    """The fields of `StartTaskRequest`, with spans in seconds."""

    run_in_background: bool
    timeout: float
    detach_after: float
    description: str
    request_id: str


@dataclass
class _Progress:
    """What an abort needs to know of a start."""

    maybe_sent: bool = False
    failed: bool = False
    task: v1.Task | None = None


def _span(seconds: float | None) -> Any:
    # Protobuf takes a timedelta for a Duration, which its type stubs do not know.
    return None if seconds is None else timedelta(seconds=seconds)


def _whole_numbers(value: Any) -> Any:
    """A `Struct` has only floats, and some providers refuse `"minLength": 1.0`."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Stubs:
    """The generated stubs, whose methods `call` and `stream` take."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel) -> None:
        # `call` and `stream` need only each method's message types, which both kinds of channel share.
        channel = cast(grpc.Channel, channel)
        self.tasks = v1.TaskServiceStub(channel)
        self.sessions = v1.SessionServiceStub(channel)
        self.tools = v1.ToolServiceStub(channel)
        self.agents = v1.AgentServiceStub(channel)
        self.questions = v1.QuestionServiceStub(channel)
        self.workflows = v1.WorkflowServiceStub(channel)
        self.workers = v1.WorkerServiceStub(channel)
        self.server = v1.ServerServiceStub(channel)
        self.admin = v1.AdminServiceStub(channel)


class Core(Stubs, ABC):
    def __init__(self, channel: grpc.Channel | grpc.aio.Channel, target: Target, options: ConnectOptions) -> None:
        super().__init__(channel)
        self._target = target
        self._session_id = options.get("session_id", "")
        self._patience = options.get("patience", 30)
        self._workspace = ""
        self._closed = False

    @abstractmethod
    async def _send(self, method: Any, request: Message) -> Any: ...

    @abstractmethod
    def _read(self, method: Any, request: Message) -> AsyncGenerator[Any, None]: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def _shield(self, cleanup: Coroutine[Any, Any, None]) -> None: ...

    async def call(self, method: "Unary[Q, R]", request: Q) -> R:
        """Makes any unary call: `call(client.tasks.GetTask, v1.GetTaskRequest(task_id=...))`.

        It fills in the session and a request id, and repeats the call while the server restarts, if that is safe.
        """
        request = self._filled(request)
        return await self._retry(method, lambda: request)

    async def stream(self, method: "Streaming[Q, R]", request: Q) -> AsyncGenerator[R, None]:
        """Reads any streaming call. A disconnect raises `UnavailableError`."""
        self._check_open()
        try:
            async with aclosing(self._read(method, self._filled(request))) as messages:
                async for message in messages:
                    yield message
        except grpc.RpcError as failure:
            raise typed(failure) from None

    async def open_session(
        self,
        workspace: str | os.PathLike[str] = "",
        *,
        env: Mapping[str, str] | None = None,
        model: str = "",
        permission_mode: v1.PermissionMode.ValueType = v1.PERMISSION_MODE_UNSPECIFIED,
        keep_alive_on_exit: bool | None = None,
        idle_timeout: float | None = None,
        runner_labels: Mapping[str, str] | None = None,
    ) -> v1.OpenSessionResponse:
        """Creates, reopens or updates the session. On a local server the workspace is this folder by default."""
        request = v1.OpenSessionRequest(
            workspace=os.path.abspath(workspace or self._workspace) if self._target.local else os.fspath(workspace),
            env=env,
            model=model,
            permission_mode=permission_mode,
            keep_alive_on_exit=keep_alive_on_exit,
            idle_timeout=_span(idle_timeout),
            runner_labels=runner_labels,
        )
        response = await self.call(self.sessions.OpenSession, request)
        self._workspace = response.session.workspace
        return response

    async def close_session(self) -> v1.CloseSessionResponse:
        """Stops the session's tasks, unless they are kept alive."""
        return await self.call(self.sessions.CloseSession, v1.CloseSessionRequest())

    async def start(self, spec: Spec, **options: Unpack[StartOptions]) -> v1.StartTaskResponse:
        """Returns when the task has ended or is in the background. A string is a shell command.

        An interrupt or a cancellation stops the task.
        """
        request, progress = self._start_request(v1.StartTaskRequest, spec, options), _Progress()
        try:
            while True:
                response = await self._retry(self.tasks.StartTask, lambda: request, progress)
                progress.task = response.task
                if response.task.status != v1.TASK_STATUS_RUNNING or response.task.background:
                    return response
        except _ABORTS:
            # The two requests share their field numbers.
            repeat = v1.RunTaskRequest.FromString(request.SerializeToString())
            await self._shield(self._abandon(progress, self.tasks.RunTask, repeat))
            raise

    @asynccontextmanager
    async def run(
        self, spec: Spec, **options: Unpack[StartOptions]
    ) -> AsyncIterator[AsyncIterator[v1.RunTaskResponse]]:
        """The task, its live output, then the end or the detach. Leaving the block before that stops the task."""
        request, progress = self._start_request(v1.RunTaskRequest, spec, options), _Progress()
        finished = False

        async def read() -> AsyncGenerator[v1.RunTaskResponse, None]:
            nonlocal finished
            async with aclosing(self._resume(self.tasks.RunTask, request, progress)) as messages:
                while not finished:
                    message = await anext(messages)
                    request.offset = max(request.offset, message.next_offset)
                    finished = message.HasField("output")
                    if message.HasField("task"):
                        known, progress.task = progress.task, message.task
                        # Every reconnect begins with the task again.
                        if known is not None and not finished:
                            continue
                    yield message

        try:
            async with aclosing(read()) as events:
                yield events
        finally:
            if not finished:
                await self._shield(self._abandon(progress, self.tasks.RunTask, request))

    async def follow(self, task_id: str, offset: int = 0) -> AsyncGenerator[v1.FollowOutputResponse, None]:
        """Output from `offset` with no gap or repeat, and last the ended task. Leaving early stops nothing."""
        request = v1.FollowOutputRequest(task_id=task_id, offset=offset)
        async with aclosing(self._resume(self.tasks.FollowOutput, request, _Progress())) as messages:
            async for message in messages:
                request.offset = message.next_offset
                yield message
                if message.HasField("task"):
                    return

    async def wait(
        self,
        *task_ids: str,
        all: bool = False,
        timeout: float | None = None,
        pattern: str = "",
        offset: int = 0,
        port: int = 0,
        peek: bool = False,
    ) -> v1.WaitForResponse:
        """`WaitFor` with any timeout in seconds, or with none for ever."""
        request = v1.WaitForRequest(task_ids=task_ids, all=all, pattern=pattern, offset=offset, port=port, peek=peek)
        deadline = None if timeout is None else time.monotonic() + timeout

        def with_time_left() -> v1.WaitForRequest:
            if deadline is not None:
                request.timeout.FromTimedelta(timedelta(seconds=min(max(deadline - time.monotonic(), 0), 600)))
            return request

        ended: list[v1.EndedTask] = []
        while True:
            request = self._filled(request)
            response = await self._retry(self.tasks.WaitFor, with_time_left)
            ended += map(copy.copy, response.ended)
            if response.outcome != v1.WAIT_OUTCOME_TIMED_OUT or (deadline is not None and time.monotonic() >= deadline):
                del response.ended[:]
                response.ended.extend(ended)
                return response
            # The endings so far have been handed over, so the next call is a new one, for the rest.
            request.task_ids[:], request.request_id = [task.task_id for task in response.running], ""

    async def stop(
        self, task_id: str, *, reason: str = "", grace: float | None = None, suppress_notification: bool = False
    ) -> v1.Task:
        """Stops a task and all under it, and returns once they are gone."""
        request = v1.StopTaskRequest(
            task_id=task_id, reason=reason, grace=_span(grace), suppress_notification=suppress_notification
        )
        return (await self.call(self.tasks.StopTask, request)).task

    async def list_tools(self) -> list[dict[str, Any]]:
        """Each tool's `name`, `description` and `input_schema` as plain JSON, ready for a model's SDK."""
        tools = (await self.call(self.tools.ListTools, v1.ListToolsRequest())).tools
        return [_whole_numbers(MessageToDict(tool, preserving_proto_field_name=True)) for tool in tools]

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | str,
        *,
        history: Iterable[v1.HistoryMessage] = (),
        request_id: str = "",
    ) -> v1.CallToolResponse:
        """Returns the tool's result, however long its task takes. `arguments` may be the model's JSON text.

        An interrupt or a cancellation stops the task.
        """
        request = self._filled(v1.CallToolRequest(name=name, history=history, request_id=request_id))
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments or "{}")
            except ValueError:
                arguments = ""
        if not isinstance(arguments, Mapping):
            return v1.CallToolResponse(text="INVALID_ARGUMENT: the arguments must be one JSON object", is_error=True)
        request.arguments.update(arguments)
        progress = _Progress()
        try:
            while True:
                response = await self._retry(self.tools.CallTool, lambda: request, progress)
                if not response.pending:
                    return response
        except _ABORTS:
            if name in _TASK_TOOLS:
                repeat = v1.StreamToolRequest.FromString(request.SerializeToString())
                await self._shield(self._abandon(progress, self.tools.StreamTool, repeat))
            raise

    async def drain_notifications(self, handle: Callable[[v1.Notification], Awaitable[object]]) -> None:
        """Gives `handle` each notification that is waiting, and acknowledges it only once `handle` has returned."""
        # Listed afresh for each: while `handle` was busy, a wait may have taken the next.
        oldest = v1.ListNotificationsRequest(limit=1)
        while waiting := (await self.call(self.sessions.ListNotifications, oldest)).notifications:
            await handle(waiting[0])
            await self.call(self.sessions.AckNotifications, v1.AckNotificationsRequest(ids=[waiting[0].id]))

    async def handle_notifications(self, handle: Callable[[v1.Notification], Awaitable[object]]) -> None:
        """As `drain_notifications`, and then for each new one, until `handle` raises or the server stays away."""
        request = v1.WatchNotificationsRequest()
        async with aclosing(self._resume(self.sessions.WatchNotifications, request, _Progress())) as wakeups:
            async for _ in wakeups:
                await self.drain_notifications(handle)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the client is closed")

    def _filled(self, request: Q) -> Q:
        filled: Any = copy.copy(request)
        filled.session_id = filled.session_id or self._session_id
        if hasattr(filled, "request_id"):
            filled.request_id = filled.request_id or uuid.uuid4().hex
        return cast(Q, filled)

    def _start_request(self, kind: Callable[..., Q], spec: Spec, options: StartOptions) -> Q:
        spec = v1.ProcessSpec(command=spec) if isinstance(spec, str) else copy.copy(spec)
        fields: dict[str, Any] = {
            **options,
            "timeout": _span(options.get("timeout")),
            "detach_after": _span(options.get("detach_after")),
            _SPEC_FIELDS[type(spec)]: spec,
        }
        if self._target.local and isinstance(spec, v1.ProcessSpec | v1.AgentSpec | v1.WorkflowSpec):
            spec.cwd = os.path.abspath(os.path.join(self._workspace, spec.cwd))
            fields["base_env"] = local_env()
            if isinstance(spec, v1.ProcessSpec) and not spec.HasField("umask") and (mask := local_umask()) is not None:
                spec.umask = mask
        return self._filled(kind(**fields))

    async def _retry(self, method: "Unary[Q, R]", request: Callable[[], Q], progress: _Progress | None = None) -> R:
        outage, progress = Outage(self._patience), progress or _Progress()
        while True:
            self._check_open()
            sent_before, progress.maybe_sent, attempt = progress.maybe_sent, True, request()
            try:
                return cast(R, await self._send(method, attempt))
            except grpc.RpcError as failure:
                error = typed(failure)
            if isinstance(error, NotSentError):
                progress.maybe_sent = sent_before
            elif not is_repeatable(attempt):
                raise error
            await self._sleep(outage.pause_after(error))

    async def _resume(self, method: "Streaming[Q, R]", request: Q, progress: _Progress) -> AsyncGenerator[R, None]:
        """Opens a stream again after each break. The reader moves `request` on, and leaves at the last message."""
        outage = Outage(self._patience)
        while True:
            sent_before, progress.maybe_sent = progress.maybe_sent, True
            error: SideworkError = UnavailableError("the server ended the stream early")
            try:
                async with aclosing(self.stream(method, request)) as messages:
                    async for message in messages:
                        outage = Outage(self._patience)
                        yield message
            except SideworkError as failure:
                error = failure
            if isinstance(error, NotSentError):
                progress.maybe_sent = sent_before
            try:
                pause = outage.pause_after(error)
            except SideworkError:
                progress.failed = True
                raise
            await self._sleep(pause)

    async def _abandon(self, progress: _Progress, method: "Streaming[Q, Any]", repeat: Q) -> None:
        """Stops the task of a start that was aborted. Its own failure must not hide the abort."""
        if self._closed or progress.failed or not progress.maybe_sent:
            return
        with suppress(SideworkError):
            task = progress.task
            if task is None:
                # A unary call tells its task only at the end. Repeated as a stream, it tells it first.
                async with aclosing(self._resume(method, repeat, progress)) as messages:
                    task = (await anext(messages)).task
            if task.status == v1.TASK_STATUS_RUNNING:
                await self.stop(task.task_id, reason="aborted by the host", suppress_notification=True)
