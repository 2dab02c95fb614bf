"""A PostgreSQL server of the run's own, which it may restart and crash."""

import os
import shutil
from pathlib import Path

from processes import execute


class Postgres:
    def __init__(self, folder: Path, address: tuple[str, int], log: Path, enter: tuple[str, ...] = ()) -> None:
        """`enter` is a command that runs the server in its network namespace."""
        self.folder = folder
        self.host, self.port = address
        self.log = log
        self.enter = enter
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))

    def url(self, database: str = "postgres") -> str:
        return f"postgres://postgres@{self.host}:{self.port}/{database}"

    async def run(self, program: str, *arguments: object) -> str:
        # PostgreSQL refuses to run as root.
        as_owner = ["setpriv", "--reuid=postgres", "--regid=postgres", "--init-groups"] if os.geteuid() == 0 else []
        return await execute(*self.enter, *as_owner, self.programs / program, *arguments, cwd=self.folder)

    async def create(self) -> None:
        self.folder.mkdir()
        self.log.touch()
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
            shutil.chown(self.log, "postgres")
        await self.run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        with (self.folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '{self.host}'\nport = {self.port}\nunix_socket_directories = ''\n")
        (self.folder / "data/pg_hba.conf").write_text("host all all samenet trust\n")
        await self.start()

    async def start(self) -> None:
        await self.run("pg_ctl", "start", "-D", "data", "--wait", "--log", self.log)

    async def stop(self, mode: str = "immediate") -> None:
        """`immediate` is a crash: the next start replays the write-ahead log."""
        if (self.folder / "data/postmaster.pid").exists():
            await self.run("pg_ctl", "stop", "-D", "data", "--wait", "--mode", mode)
