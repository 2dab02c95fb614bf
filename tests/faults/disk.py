"""A tmpfs that can be filled in a moment."""

import errno
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from processes import execute

ROOMY = "50%"
HEADROOM = 16 << 20


class Disk:
    def __init__(self, path: Path) -> None:
        self.path = path

    async def mount(self) -> None:
        await execute("mount", "-t", "tmpfs", "-o", f"size={ROOMY},nr_inodes=0", "tmpfs", self.path)

    async def unmount(self) -> None:
        await execute("umount", "--lazy", self.path)

    async def resize(self, size: int | str) -> None:
        await execute("mount", "-o", f"remount,size={size}", self.path)

    @asynccontextmanager
    async def full(self) -> AsyncIterator[None]:
        """Shrinks it to little more than it holds, and writes a file over the rest."""
        filler = self.path / "filler"
        await self.resize(shutil.disk_usage(self.path).used + HEADROOM)
        try:
            with filler.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        try:
            yield
        finally:
            await self.resize(ROOMY)
            filler.unlink()
