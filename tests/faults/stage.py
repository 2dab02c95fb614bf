"""Plays scripted scenes in turn on one cluster. The checker then reads their history as it would a trial's."""

import asyncio
import itertools
import time
import traceback
from collections.abc import Awaitable, Callable
from random import Random

import report
import workspace
from audit import audit
from cluster import COORDINATORS, Cluster
from history import Ending, Planned
from host import Host
from jobs import Job, exited
from sidework import v1
from waiting import whereabouts

PATIENCE = 90


class Stage:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.clients = {name: cluster.connect([name], cluster.token) for name in COORDINATORS}
        self.numbers = itertools.count()
        self.hosts: list[Host] = []
        self.watchers: dict[Host, asyncio.Task] = {}

    def name(self) -> str:
        return f"t{next(self.numbers)}"

    async def host(self, through: str = "c1", /, **labels: str) -> Host:
        """Opens a new session, and watches its notifications."""
        host = self.cluster.host(f"s{len(self.hosts)}", self.clients[through])
        await host.open(runner_labels=labels)
        self.hosts.append(host)
        self.watchers[host] = asyncio.create_task(host.watch())
        return host

    def through(self, coordinator: str, host: Host) -> Host:
        """The same session, by way of another coordinator."""
        return self.cluster.host(host.session, self.clients[coordinator])

    def job(self, host: Host) -> Job:
        return Job(host, self.name(), Random(0))

    def plan(self, name: str, ending: Ending, output: str | None, **leeway: object) -> None:
        self.cluster.history.append(Planned(name, ending, output, **leeway))

    def gated(self, name: str, code: int = 0) -> dict:
        command = workspace.gated(name, code)
        self.plan(name, exited(code), command.output)
        return {"command": command.line}

    async def linger(self, host: Host, ending: Ending, **fields: object) -> v1.Task:
        """Starts a command that never ends by itself, and returns once it runs."""
        command = workspace.lingering(name := self.name())
        self.plan(name, ending, command.output)
        task = await host.start(name, process={"command": command.line}, **fields)
        await host.printed(task)
        return task

    async def where(self, host: Host) -> str:
        """The runner on which a command of this session really runs. The task must name the same one."""
        self.plan(name := self.name(), exited(0), None)
        task = await host.run(name, process={"command": f"echo {name} >>runs; printf $MACHINE"})
        machine = (await host.call("GetTaskOutput", task_id=task.task_id)).output.text
        assert task.process.runner_id == (await self.cluster.runners())[machine].runner_id
        return machine

    async def clear(self) -> None:
        """Closes the scene's sessions, so that they weigh on no runner in the next."""
        for host, watcher in self.watchers.items():
            watcher.cancel()
            assert not (await host.call("CloseSession")).running
        self.watchers.clear()


Scene = Callable[[Stage], Awaitable[None]]


async def perform(cluster: Cluster, scenes: list[Scene], wanted: str) -> bool:
    if not (scenes := [scene for scene in scenes if wanted in scene.__name__]):
        raise SystemExit(f"no scene has {wanted} in its name")
    cluster.late = ["r3"] if "joins_late" in scenes[0].__name__ else []
    async with cluster:
        stage = Stage(cluster)
        for scene in scenes:
            if not await play(stage, scene):
                cluster.history.save(cluster.folder / "history.jsonl")
                return False
        await asyncio.wait_for(audit(cluster, stage.hosts), PATIENCE)
    return not report.judge(cluster)


async def play(stage: Stage, scene: Scene) -> bool:
    async def whole() -> None:
        await stage.cluster.recovered()
        await scene(stage)
        await stage.clear()

    title, began, playing = scene.__name__.replace("_", " "), time.monotonic(), asyncio.create_task(whole())
    await asyncio.wait([playing], timeout=PATIENCE)
    if playing.done() and not playing.exception():
        print(f"{title} ({time.monotonic() - began:.0f} s)")
        return True
    cause = "".join(traceback.format_exception(playing.exception())) if playing.done() else whereabouts(playing)
    print(f"FAILED: {title}\n{cause}")
    for task in [playing, *stage.watchers.values()]:
        task.cancel()
    await asyncio.wait([playing])
    return False
