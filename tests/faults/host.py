"""One session of a careful host, which records all that it is told."""

import asyncio
from collections import defaultdict
from contextlib import aclosing, suppress
from datetime import timedelta
from typing import Any

from client import Client
from history import Accepted, Acknowledged, Ending, Handed, History, Offered, Probed, Read
from provider import Provider
from sidework import v1
from waiting import until
from workspace import Workspace

# A frozen worker cannot hang up on its model until it wakes.
HANG_UP_PATIENCE = 20


def span(seconds: float) -> timedelta:
    return timedelta(seconds=seconds)


def is_running(task: v1.Task) -> bool:
    return task.status == v1.TASK_STATUS_RUNNING


class Pieces:
    """Gathers the chunks of one reading of an output."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, str]] = []
        self.offset = 0

    def add(self, chunk: Any) -> None:
        if chunk.data:
            self.pieces.append((self.offset + chunk.skipped_bytes, chunk.data.decode("latin-1")))
        self.offset = chunk.next_offset

    def resume(self) -> dict:
        return {"offset": self.offset}


class Host:
    def __init__(
        self, session: str, client: Client, history: History, workspace: Workspace, provider: Provider
    ) -> None:
        self.session = session
        self.client = client
        self.history = history
        self.workspace = workspace
        self.provider = provider
        self.offers: dict[str, asyncio.Future] = defaultdict(asyncio.Future)

    async def call(self, method: str, **fields: Any) -> Any:
        return await self.client.call(method, session_id=self.session, **fields)

    async def open(self, **fields: Any) -> v1.Session:
        return (await self.call("OpenSession", workspace=str(self.workspace.path), **fields)).session

    async def get(self, task: v1.Task) -> v1.Task:
        return (await self.call("GetTask", task_id=task.task_id)).task

    async def watch(self) -> None:
        """Acknowledges nothing itself, so a notification that should have been withdrawn stays to be seen."""
        asked = 0

        def resume() -> dict:
            nonlocal asked
            asked = len(self.history)
            return {}

        while True:
            async for batch in self.client.stream("WatchNotifications", resume, session_id=self.session):
                for notification in batch.notifications:
                    self.record_offer(notification, asked)
                    if not (offer := self.offers[notification.task.task_id]).done():
                        offer.set_result(notification)

    async def list_notifications(self) -> list[v1.Notification]:
        asked = len(self.history)
        notifications = (await self.call("ListNotifications")).notifications
        for notification in notifications:
            self.record_offer(notification, asked)
        return list(notifications)

    def record_offer(self, notification: v1.Notification, asked: int) -> None:
        self.history.append(Offered(notification.task.task_id, Ending.of(notification.task), notification.id, asked))

    def record_handover(self, task: v1.Task, output: v1.Output | None = None) -> None:
        self.history.append(Handed(task.task_id, Ending.of(task)))
        if output and not output.truncated and not output.notice:
            self.history.append(Read(task.task_id, [(0, output.text)], output.total_bytes))

    async def start(self, name: str, **fields: Any) -> v1.Task:
        """Starts a task in the background."""
        reply = await self.call("StartTask", request_id=name, description=name, run_in_background=True, **fields)
        self.history.append(Accepted(name, reply.task.task_id))
        return reply.task

    async def run(self, name: str, **fields: Any) -> v1.Task:
        """Starts a task in the foreground, and sees it to its end even if it is detached."""
        reply = await self.call("StartTask", request_id=name, description=name, **fields)
        self.history.append(Accepted(name, reply.task.task_id))
        return await self.conclude(reply)

    async def run_streaming(self, name: str, **fields: Any) -> v1.Task:
        read = Pieces()
        fields |= {"session_id": self.session, "request_id": name, "description": name}
        async for message in self.client.stream("RunTask", read.resume, **fields):
            read.add(message)
        self.history.append(Accepted(name, message.task.task_id))
        if not message.task.background:
            self.history.append(Read(message.task.task_id, read.pieces, read.offset))
        return await self.conclude(message)

    async def abandon(self, name: str, **fields: Any) -> v1.Task:
        """Starts a task in the foreground, and hangs up as soon as it has an id."""
        stream = self.client.stream("RunTask", session_id=self.session, request_id=name, description=name, **fields)
        async with aclosing(stream):
            task = (await anext(stream)).task
        self.history.append(Accepted(name, task.task_id))
        return task

    async def conclude(self, reply: Any) -> v1.Task:
        if is_running(reply.task):
            return await self.notified(reply.task)
        self.record_handover(reply.task, reply.output)
        return reply.task

    async def notified(self, task: v1.Task) -> v1.Task:
        notification = await self.offers[task.task_id]
        await self.call("AckNotifications", ids=[notification.id])
        self.history.append(Acknowledged(task.task_id))
        del self.offers[task.task_id]
        return notification.task

    async def wait(self, task: v1.Task) -> v1.Task:
        (ended,) = (await self.call("WaitFor", task_ids=[task.task_id], request_id=f"wait {task.task_id}")).ended
        self.record_handover(ended.task, ended.output)
        return ended.task

    async def peek(self, task: v1.Task, **fields: Any) -> v1.WaitForResponse:
        return await self.call("WaitFor", task_ids=[task.task_id], peek=True, **fields)

    async def printed(self, task: v1.Task) -> None:
        """Waits for its first output. A full disk may swallow the bytes, so no pattern will do."""
        await until(
            lambda: self.call("GetTaskOutput", task_id=task.task_id),
            lambda seen: seen.output.total_bytes or not is_running(seen.task),
        )

    async def follow(self, task: v1.Task) -> None:
        read = Pieces()
        async for chunk in self.client.stream("FollowOutput", read.resume, task_id=task.task_id):
            read.add(chunk)
        self.history.append(Read(task.task_id, read.pieces, read.offset))

    async def read(self, task_id: str) -> Read:
        read = Pieces()
        while True:
            before = read.offset
            chunk = await self.call("ReadOutput", task_id=task_id, offset=before)
            read.add(chunk)
            if read.offset in (before, chunk.total_bytes):
                self.history.append(found := Read(task_id, read.pieces, chunk.total_bytes))
                return found

    async def stop(self, task: v1.Task, **fields: Any) -> v1.Task:
        """Returns the moment that the task reads as ended."""
        task = (await self.call("StopTask", task_id=task.task_id, **fields)).task
        return (await self.peek(task)).ended[0].task if is_running(task) else task

    async def probe(self, name: str, commands: list[str], agents: list[str]) -> None:
        """Looks for what lives on of a task that has just read as stopped."""
        survivors = [f"a process of {command}" for command in commands if self.workspace.is_alive(command)]
        for agent in agents:
            requests = self.provider.scripts[agent].open_requests
            with suppress(TimeoutError):
                await until(requests.copy, lambda still_open: not still_open, HANG_UP_PATIENCE)
            survivors += [f"a model request of {agent}" for _ in requests]
        self.history.append(Probed(name, survivors))
