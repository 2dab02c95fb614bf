"""Bugs planted in the real server's store, files, processes and programs, each of which the checker must report."""

import asyncio
import os
import signal
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import processes
from audit import audit
from checker import check
from jobs import Job
from processes import Daemon
from provider import KEY
from single import Single
from trial import Size, Trial

Tamper = Callable[[Single], Awaitable[None]]


def in_store(statement: str, store: str = "coordinator") -> Tamper:
    async def tamper(server: Single) -> None:
        await server.halt()
        with closing(sqlite3.connect(server.state / f"{store}.db", timeout=30)) as database:
            database.executescript(statement)
        await server.launcher.start()

    return tamper


def trigger(when: str, action: str) -> Tamper:
    return in_store(f"CREATE TRIGGER planted {when} BEGIN {action}; END")


def in_logs(change: Callable[[bytes], bytes]) -> Tamper:
    async def tamper(server: Single) -> None:
        log = next(server.state.glob("commands/*.log"))
        log.write_bytes(change(log.read_bytes()))

    return tamper


async def restart_with(server: Single, **variables: str) -> None:
    await server.halt()
    server.launcher.env |= variables
    await server.launcher.start()


def replace_program(name: str, script: str) -> Tamper:
    async def tamper(server: Single) -> None:
        (program := server.folder / "bin" / name).parent.mkdir()
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        await restart_with(server, PATH=f"{program.parent}:{server.env['PATH']}")

    return tamper


async def let_children_escape(server: Single) -> None:
    """`setsid` hands its command to a daemon outside the keeper's tree, and waits until that has started it."""
    os.mkfifo(server.folder / "orders")
    serve = "exec 3<>orders; while read -r order <&3; do (cd workspace && exec $order) & done"
    daemon = Daemon(["sh", "-c", serve], server.env, server.folder, server.logs / "daemon.log", server.history)
    await daemon.start()
    server.undo.push_async_callback(daemon.kill)
    await replace_program("setsid", 'echo "$@" >../orders')(server)


async def freeze_keepers(server: Single) -> None:
    for pid in server.keepers():
        processes.send(pid, signal.SIGSTOP)


async def nothing(_: Single) -> None:
    pass


@dataclass
class Plant:
    bug: str
    caught_as: set[str]
    job: Callable
    before: Tamper = nothing
    after: Tamper = nothing
    patience: float = 60


PLANTS = [
    Plant(
        "the store forgets request ids",
        {"ran twice"},
        Job.repeated,
        before=trigger("AFTER INSERT ON tasks", "UPDATE tasks SET request = NULL WHERE id = NEW.id"),
    ),
    Plant(
        "the shell runs each command twice",
        {"ran twice"},
        Job.foreground,
        before=replace_program("sh", '/bin/sh "$@" >/dev/null; exec /bin/sh "$@"'),
    ),
    Plant("the shell runs nothing", {"never ran"}, Job.foreground, before=replace_program("sh", "true")),
    Plant("the store loses a task", {"lost"}, Job.foreground, after=in_store("DELETE FROM tasks WHERE rowid = 1")),
    Plant("a log loses its last byte", {"output"}, Job.followed, after=in_logs(lambda log: log[:-1])),
    Plant("a log has a wrong byte", {"output"}, Job.followed, after=in_logs(lambda log: b"x" + log[1:])),
    Plant(
        "the store turns timeouts into successes",
        {"untrue"},
        Job.timed_out,
        after=in_store("UPDATE tasks SET life = replace(life, 'TimedOut', 'Completed')"),
    ),
    Plant(
        "the host's inbox drops endings",
        {"never told"},
        Job.detached,
        before=trigger("BEFORE INSERT ON inbox", "SELECT RAISE(IGNORE)"),
        patience=3,
    ),
    Plant(
        "an agent's inbox drops messages",
        {"never told"},
        Job.messaged_agent,
        before=trigger("BEFORE INSERT ON inbox WHEN instr(CAST(NEW.body AS TEXT), '.m:said')", "SELECT RAISE(IGNORE)"),
    ),
    Plant(
        "the inbox keeps what was acknowledged or handed over",
        {"told twice"},
        Job.background,
        before=trigger("BEFORE DELETE ON inbox", "SELECT RAISE(IGNORE)"),
    ),
    Plant("children escape their keeper", {"survived", "left running"}, Job.stopped, before=let_children_escape),
    Plant("the keepers stand still", {"hung"}, Job.foreground, before=freeze_keepers, patience=2),
    Plant(
        "the key is passed on under another name",
        {"key"},
        Job.streamed,
        before=lambda server: restart_with(server, GREETING=KEY),
    ),
]


async def is_caught(plant: Plant, binary: Path, folder: Path, seed: int) -> bool:
    async with Single(binary, folder, "sqlite") as server:
        await plant.before(server)
        trial = Trial(server, Size(tasks=16, faults=0, sessions=4, mix={plant.job: 1}, patience=plant.patience), seed)
        await trial.run()
        await plant.after(server)
        await asyncio.wait_for(audit(server, trial.hosts), 60)
    found = {sort: detail for sort, detail in check(server.history)}
    for sort in sorted(plant.caught_as):
        print(f"{plant.bug}: " + (f"caught as '{sort}': {found[sort]}" if sort in found else f"MISSED, with {found}"))
    return plant.caught_as <= found.keys()
