"""What the two topologies share: a scratch folder, a workspace, a provider, and the faults that need no server."""

import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from random import Random
from typing import Self

import processes
from client import Client
from history import History
from host import Host
from provider import FAILURES, KEY, Provider
from waiting import until
from workspace import Workspace

Faults = dict[str, tuple[float, Callable[[Random], Awaitable[None]]]]
"""By name: a weight, and a function that returns once the fault is over."""

SETTINGS = {
    "SIDEWORK_TASKS_KILL_GRACE": "200ms",
    "SIDEWORK_TASKS_LOST_CALLER_GRACE": "500ms",
    # No turn may fail because the faults outlasted a cap.
    "SIDEWORK_SUBAGENTS_RETRY_DELAY": "10ms",
    "SIDEWORK_SUBAGENTS_MAX_RETRY_DELAY": "200ms",
    "SIDEWORK_SUBAGENTS_MAX_ATTEMPTS": "1000",
    "SIDEWORK_SUBAGENTS_MAX_REPEATS": "1000",
    "SIDEWORK_SUBAGENTS_MAX_STEPS": "1000",
}


class Deployment:
    client: Client

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary = binary
        self.folder = folder
        self.logs = folder / "logs"
        self.logs.mkdir(parents=True)
        self.history = History()
        self.workspace = Workspace(folder / "workspace")
        self.provider = Provider()
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), **SETTINGS}
        self.undo = AsyncExitStack()

    async def set_up(self) -> None:
        raise NotImplementedError

    def keyless(self) -> list[int]:
        """The services that must not have the provider's key, and their keepers."""
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        try:
            await self.set_up()
        except BaseException:
            await self.undo.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.undo.aclose()

    async def start_provider(self, host: str) -> dict[str, str]:
        """Returns the variables that lead a subagent service to it."""
        await self.provider.listen(host)
        self.undo.push_async_callback(self.provider.close)
        return {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": self.provider.url, "OPENAI_MODEL": "scripted"}

    def host(self, session: str, client: Client | None = None) -> Host:
        return Host(session, client or self.client, self.history, self.workspace, self.provider)

    def named(self, name: str) -> list[int]:
        return [pid for pid in processes.working_in(self.folder) if name.encode() in processes.read(pid, "comm")]

    def keepers(self) -> list[int]:
        return self.named("sidework-keeper")

    def kill_remains(self) -> None:
        """Ends the keepers and commands, which are made to outlive their server."""
        for pid in [*self.keepers(), *processes.working_in(self.workspace.path)]:
            processes.send(pid, signal.SIGKILL)

    def faults(self) -> Faults:
        failures = {f"provider: {failure}": (1, partial(self.fail_provider, failure)) for failure in FAILURES}
        return {"cut the host's connections": (3, self.cut), **failures}

    async def cut(self, _: Random) -> None:
        await until(self.client.cut)

    async def fail_provider(self, failure: str, random: Random) -> None:
        self.provider.owed += [failure] * random.randint(1, 6)
