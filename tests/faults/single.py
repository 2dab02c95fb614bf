"""One `sidework serve` on either store, and the faults that befall it."""

import asyncio
import signal
import socket
from functools import partial
from pathlib import Path
from random import Random

import processes
from client import Address, Client
from deployment import Deployment, Faults
from disk import Disk
from history import FULL_DISK
from postgres import Postgres
from processes import Daemon
from waiting import until

SERVICES = ["coordinator", "runner", "subagent"]


def free_address() -> Address:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


class Single(Deployment):
    def __init__(self, binary: Path, folder: Path, store: str, may_mount: bool = False) -> None:
        super().__init__(binary, folder)
        self.store = store
        self.state = folder / "disk/state"
        self.disk = Disk(self.state.parent) if may_mount else None
        self.restarting = asyncio.Lock()

    async def set_up(self) -> None:
        self.state.parent.mkdir()
        if self.disk:
            await self.disk.mount()
            self.undo.push_async_callback(self.disk.unmount)
        if self.store == "postgres":
            database = Postgres(self.folder / "postgres", free_address(), self.logs / "postgres.log")
            self.undo.push_async_callback(database.stop)
            await database.create()
            self.env["SIDEWORK_STORE_URL"] = database.url()
        self.env |= await self.start_provider("127.0.0.1")
        host, port = free_address()
        argv = [self.binary, "serve", "--state-dir", self.state, "--listen", f"{host}:{port}"]
        self.launcher = Daemon(argv, self.env, self.folder, self.logs / "sidework.log", self.history)
        self.undo.callback(self.kill_remains)
        self.undo.push_async_callback(self.launcher.kill)
        await self.launcher.start()
        await until(lambda: "is serving" in self.launcher.log.read_text())
        self.client = Client([(host, port)], (self.state / "token").read_text().strip())
        self.undo.push_async_callback(self.client.close)

    def services(self) -> dict[str, int]:
        titles = {pid: processes.title(pid) for pid in processes.children(self.launcher.pid)}
        return {name: pid for pid, title in titles.items() for name in SERVICES if f"serve {name}" in title}

    async def pids(self, names: list[str]) -> list[int]:
        """Waits for any that is between two lives."""
        found = await until(self.services, lambda found: found.keys() >= set(names))
        return [found[name] for name in names]

    def keyless(self) -> list[int]:
        services = self.services()
        return [services["coordinator"], services["runner"], *self.keepers()]

    def faults(self) -> Faults:
        return {
            **super().faults(),
            **{f"kill the {name}": (2, partial(self.kill, [name])) for name in SERVICES},
            "kill two services": (1, lambda random: self.kill(random.sample(SERVICES, 2), random)),
            "kill the launcher": (0.5, partial(self.kill_launcher, [])),
            "kill everything": (1, partial(self.kill_launcher, SERVICES)),
            "kill a workflow's script": (0.5, self.kill_script),
            "freeze services": (3, self.freeze),
            **({FULL_DISK: (1, self.fill_disk)} if self.disk else {}),
        }

    async def kill(self, names: list[str], _: Random) -> None:
        for pid in await self.pids(names):
            processes.send(pid, signal.SIGKILL)

    async def kill_script(self, _: Random) -> None:
        scripts = await until(lambda: self.named("sidework-script"))
        processes.send(scripts[0], signal.SIGKILL)

    async def kill_launcher(self, along_with: list[str], random: Random) -> None:
        async with self.restarting:
            await self.kill(along_with, random)
            await self.halt()
            await self.launcher.start()

    async def halt(self) -> None:
        """Kills the launcher. Its services must follow by themselves, and hold the port until they have."""
        processes.send(self.launcher.pid, signal.SIGSTOP)
        services = processes.children(self.launcher.pid)
        await self.launcher.kill()
        await until(lambda: all(map(processes.is_gone, services)))

    async def freeze(self, random: Random) -> None:
        with processes.frozen(await self.pids(random.sample(SERVICES, random.choice([1, 1, 2, 3])))):
            await asyncio.sleep(random.choice([0.02, 0.05, 0.1, 0.1, 0.6]))

    async def fill_disk(self, random: Random) -> None:
        # A launcher that cannot start its services says so and exits, which is no fault of its own.
        async with self.restarting, self.disk.full():
            await asyncio.sleep(random.uniform(0.05, 0.3))
