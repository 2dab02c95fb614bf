"""Starts the run's processes, finds their descendants, and signals them by pidfd."""

import asyncio
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from history import Broke, History


def read(pid: int, name: str) -> bytes:
    """A file of /proc, or nothing if the process has gone or hides it."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def everyone() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(parent: int) -> list[int]:
    return [pid for pid in everyone() if read(pid, "stat").rpartition(b") ")[2].split()[1:2] == [b"%d" % parent]]


def working_in(folder: Path) -> list[int]:
    """The processes whose working folder is this one, or lies in it."""
    found = []
    for pid in everyone():
        with suppress(OSError):
            if Path(os.readlink(f"/proc/{pid}/cwd")).is_relative_to(folder):
                found.append(pid)
    return found


def is_gone(pid: int) -> bool:
    """Whether its last thread has exited, and so let go of its files."""
    status = read(pid, "status")
    return not status or (b"State:\tZ" in status and b"Threads:\t1\n" in status)


def title(pid: int) -> str:
    return read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()[:100]


def holds(pid: int, secret: bytes) -> bool:
    """Searches the environment of a process and, where that is allowed, all its writable memory."""
    regions = re.findall(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) rw-p", read(pid, "maps"))
    with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in ((int(start, 16), int(end, 16)) for start, end in regions):
            with suppress(OSError):
                if secret in os.pread(memory.fileno(), end - start, start):
                    return True
    return secret in read(pid, "environ")


def send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


@contextmanager
def frozen(pids: list[int]) -> Iterator[None]:
    handles = []
    for pid in pids:
        with suppress(ProcessLookupError):
            handles.append(os.pidfd_open(pid))
            signal.pidfd_send_signal(handles[-1], signal.SIGSTOP)
    try:
        yield
    finally:
        for handle in handles:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGCONT)
            os.close(handle)


async def execute(*argv: object, **options: object) -> str:
    """Runs a program to its end, and returns what it printed."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*map(str, argv), stdout=pipe, stderr=pipe, **options)
    output, errors = await process.communicate()
    if process.returncode:
        raise ChildProcessError(f"{' '.join(map(str, argv))} gave {process.returncode}: {errors.decode()}")
    return output.decode()


class Daemon:
    """A server that should end only when it is killed. Any other exit is recorded, and it is started again."""

    def __init__(self, argv: list[object], env: dict[str, str], folder: Path, log: Path, history: History) -> None:
        self.argv = argv
        self.env = env
        self.folder = folder
        self.log = log
        self.history = history
        self.process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    async def start(self) -> None:
        with self.log.open("ab") as log:
            offset = log.tell()
            self.process = await asyncio.create_subprocess_exec(
                *map(str, self.argv),
                env=self.env,
                cwd=self.folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.watcher = asyncio.create_task(self.watch(offset))

    async def watch(self, offset: int) -> None:
        code = await self.process.wait()
        said = self.log.read_bytes()[offset:].decode(errors="replace")
        # A service that finds no database at its start says so, and leaves the next try to its supervisor.
        if "is serving" in said or "sidework: STORE_UNAVAILABLE" not in said:
            self.history.append(Broke(f"{self.log.stem} exited with {code}: {said.splitlines()[-2:]}"))
        await asyncio.sleep(0.2)
        await self.start()

    async def kill(self) -> None:
        if process := self.process:
            self.watcher.cancel()
            if process.returncode is None:
                send(process.pid, signal.SIGKILL)
            await process.wait()
