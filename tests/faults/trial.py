"""Runs the workload on a deployment while faults strike it. The seed fixes each session's jobs and the faults."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

import jobs
from client import Refused
from deployment import Deployment
from history import Broke, Fault, Finished, Hung
from host import Host
from waiting import whereabouts


@dataclass
class Size:
    tasks: int
    faults: int
    sessions: int = 12
    mix: dict = field(default_factory=lambda: jobs.mix(cheap_share=0.4))
    patience: float = 90
    """The seconds after which a job counts as hung."""


class Trial:
    def __init__(self, deployment: Deployment, size: Size, seed: int) -> None:
        self.deployment = deployment
        self.history = deployment.history
        self.size = size
        self.seed = seed
        self.hosts = [deployment.host(f"s{number}") for number in range(size.sessions)]
        self.tasks = 0
        self.over = False
        self.progress = asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(*(host.open() for host in self.hosts))
        async with asyncio.TaskGroup() as watching:
            watchers = [watching.create_task(host.watch()) for host in self.hosts]
            await asyncio.gather(self.strike(), *map(self.work, self.hosts))
            for watcher in watchers:
                watcher.cancel()

    async def work(self, host: Host) -> None:
        sorts, weights = list(self.size.mix), list(itertools.accumulate(self.size.mix.values()))
        random = Random(f"{self.seed} {host.session}")
        for number in itertools.count():
            if self.over:
                return
            (sort,) = random.choices(sorts, cum_weights=weights)
            job, began = jobs.Job(host, f"{host.session}j{number}", random), time.monotonic()
            running = asyncio.create_task(sort(job))
            await asyncio.wait([running], timeout=self.size.patience)
            if not running.done() or isinstance(running.exception(), TimeoutError):
                self.give_up(Hung(f"{job.name} ({sort.__name__})", whereabouts(running) or str(running.exception())))
                running.cancel()
            elif isinstance(running.exception(), Refused):
                self.give_up(Broke(f"{job.name} ({sort.__name__}) was refused: {running.exception()}"))
            else:
                running.result()
                self.history.append(Finished(job.name, sort.__name__, time.monotonic() - began))
            self.tasks += job.tasks
            self.progress.set()

    def give_up(self, event: Hung | Broke) -> None:
        self.history.append(event)
        self.over = True

    async def reach(self, tasks: float) -> None:
        while self.tasks < tasks and not self.over:
            self.progress.clear()
            await self.progress.wait()

    async def strike(self) -> None:
        """Paces the faults by the tasks that end, so that as much work lies between them on any machine."""
        random, struck = Random(self.seed), 0
        names, gap = self.deal(random), self.size.tasks / (self.size.faults + 1)
        while struck < self.size.faults and not self.over:
            together = list(dict.fromkeys(itertools.islice(names, random.choice([1, 1, 1, 2, 3]))))
            struck += len(together)
            await self.reach(max(self.tasks + gap / 4, gap * (struck - random.random())))
            await asyncio.gather(*[self.inflict(name, Random(random.random())) for name in together])
        await self.reach(max(self.size.tasks, self.tasks + gap))
        self.over = True

    def deal(self, random: Random) -> Iterator[str]:
        """Every sort of fault once, so that a short run misses none, and then by weight."""
        weights = {name: weight for name, (weight, _) in self.deployment.faults().items()}
        yield from random.sample(list(weights), len(weights))
        while True:
            yield from random.choices(list(weights), list(weights.values()))

    async def inflict(self, name: str, random: Random) -> None:
        await asyncio.sleep(random.uniform(0, 0.03))
        began, (_, fault) = time.time(), self.deployment.faults()[name]
        await fault(random)
        self.history.append(Fault(name, began, time.time()))
