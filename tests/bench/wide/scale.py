"""Throughput with more runners and coordinators, and what one command and one subagent step cost."""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

import costs
import model
from cluster import Cluster, cluster
from sidework import AsyncClient, v1
from table import figure, print_table

SHAPES = [(1, 1), (1, 3), (2, 3)]
SESSIONS = 48
IN_FLIGHT = 16
SECONDS = 8
STEPS = 20
LEGEND = f"""\
Columns are coordinators + runners, all on this machine's {os.cpu_count()} cores.
{SESSIONS} sessions are spread over the coordinators, with {IN_FLIGHT} calls in flight for {SECONDS} s.
A subagent takes {STEPS} steps, which share the cost of its start and its end. Each but the last reads a file.
"""

Job = Callable[[AsyncClient], Awaitable[int]]
"""Does some work, and gives the number of tasks or steps in it."""

random = Random(0)


async def command(client: AsyncClient) -> int:
    task = (await client.start(v1.ProcessSpec(argv=["sh", "-c", "true"]))).task
    assert task.status == v1.TASK_STATUS_COMPLETED, task
    return 1


async def subagent(client: AsyncClient) -> int:
    word = f"w{random.getrandbits(64):x}"
    done = await client.start(v1.AgentSpec(prompt=model.prompt(word, STEPS)))
    assert model.answer(word) in done.output.text and done.task.agent.usage.steps == STEPS, done
    return STEPS


async def load(job: Job, clients: list[AsyncClient], seconds: float) -> int:
    deadline = time.monotonic() + seconds

    async def work(own: list[AsyncClient]) -> int:
        turns = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(own))
        return sum([await job(client) for client in turns])

    return sum(await asyncio.gather(*(work(clients[first::IN_FLIGHT]) for first in range(IN_FLIGHT))))


async def measure(job: Job, deployed: Cluster) -> dict[str, float]:
    async with AsyncExitStack() as connected:
        clients: list[AsyncClient] = []
        for number, address in zip(range(SESSIONS), itertools.cycle(deployed.addresses)):
            client = await AsyncClient.connect(
                address=address, ca=deployed.ca, token=deployed.token, session_id=f"scale-{number}"
            )
            clients.append(await connected.enter_async_context(client))
            await client.open_session(Path.cwd())
        await load(job, clients, 1)
        postmaster, position = costs.find_postmaster(), costs.log_position()
        before, began = costs.cpu_seconds(deployed.pids, postmaster), time.monotonic()
        count = await load(job, clients, SECONDS)
        seconds, after = time.monotonic() - began, costs.cpu_seconds(deployed.pids, postmaster)
    totals = {f"CPU ms, {role}": 1000 * (after[role] - before[role]) for role in after} | costs.writes_since(position)
    return {"a second": count / seconds} | {name: total / count for name, total in totals.items()}


def main() -> None:
    work = Path.cwd()
    (work / "workspace").mkdir()
    os.chdir("workspace")
    print(LEGEND)
    jobs: dict[str, Job] = {"`sh -c true`": command, "A subagent's step": subagent}
    columns: dict[str, list[dict[str, float]]] = {title: [] for title in jobs}
    with model.serve() as base_url:
        for coordinators, runners in SHAPES:
            with cluster(work / f"scale_{coordinators}_{runners}", coordinators, runners, base_url) as deployed:
                for title, job in jobs.items():
                    columns[title].append(asyncio.run(measure(job, deployed)))
    for title, results in columns.items():
        rows = [[name, *(figure(result[name]) for result in results)] for name in results[0]]
        print_table([[title, *(f"{coordinators} + {runners}" for coordinators, runners in SHAPES)], *rows])


if __name__ == "__main__":
    main()
