"""What the processes have spent: CPU from /proc, and PostgreSQL's writes from its log."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from servers import sql

TICKS = os.sysconf("SC_CLK_TCK")


class _Process(NamedTuple):
    parent: int
    own: float
    """Seconds of CPU."""
    reaped: float
    """The same, of the children that it has waited for."""


def _processes() -> dict[int, _Process]:
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            user, system, reaped_user, reaped_system = (int(field) / TICKS for field in fields[11:15])
            found[int(path.parent.name)] = _Process(int(fields[1]), user + system, reaped_user + reaped_system)
    return found


def cpu_seconds(services: dict[str, list[int]], postmaster: int) -> dict[str, float]:
    """By role. Under a runner are the keepers, and the commands are what those have waited for."""
    processes = _processes()

    def under(ancestor: int) -> Iterator[_Process]:
        for pid, process in processes.items():
            if process.parent == ancestor:
                yield process
                yield from under(pid)

    keepers = [keeper for runner in services["runner"] for keeper in under(runner)]
    spent = {role: sum(processes[pid].own for pid in pids) for role, pids in services.items()}
    return spent | {
        "keepers": sum(keeper.own for keeper in keepers),
        "commands": sum(keeper.reaped for keeper in keepers),
        "PostgreSQL": sum(process.own + process.reaped for process in [processes[postmaster], *under(postmaster)]),
        "client and model": processes[os.getpid()].own,
    }


def find_postmaster() -> int:
    return int(sql("SELECT pg_read_file('postmaster.pid')").split()[0])


def log_position() -> str:
    sql("SET client_min_messages = warning; CREATE EXTENSION IF NOT EXISTS pg_walinspect")
    return sql("SELECT pg_current_wal_flush_lsn()")


def writes_since(position: str) -> dict[str, float]:
    """The statistics views lag by seconds, while the log is exact. Reading it takes PostgreSQL 15."""
    totals = sql(f"""
        SELECT sum(count) FILTER (WHERE kind = 'Transaction/COMMIT'),
               sum(count) FILTER (WHERE kind ~ '^Heap/(INSERT|UPDATE|HOT_UPDATE|DELETE)'),
               sum(combined_size)
        FROM pg_get_wal_stats('{position}', pg_current_wal_flush_lsn(), true) AS stats(kind)""")
    return dict(zip(["commits that write", "rows written", "WAL bytes"], map(float, totals.split("|")), strict=True))
