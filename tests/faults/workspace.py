"""The commands of the workload, and the traces that they leave outside the server's reach."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from provider import mark


class Command(NamedTuple):
    line: str
    output: str


def brief(name: str, code: int = 0, middle: str = "") -> Command:
    """Without a `middle` it needs only the shell's built-ins."""
    # A model is shown command lines too, so the mark must not stand in one.
    disguised = mark(name).replace(":", "\\:")
    return Command(f"echo {name} >>runs; {middle}echo {disguised}; exit {code}", f"{mark(name)}\n")


def wordy(name: str, code: int, lines: int) -> Command:
    """Prints to both streams, with a pause for a fault to fall into."""
    middle = f"seq {lines // 2}; sleep 0.03; seq {lines // 2 + 1} {lines} >&2; env >>environments; "
    line, last = brief(name, code, middle)
    return Command(line, "".join(f"{number}\n" for number in range(1, lines + 1)) + last)


def gated(name: str, code: int = 0) -> Command:
    """Runs for as long as `Workspace.gate` is held."""
    line, last = brief(name, code, f"echo waiting; flock -s gates/{name} true; ")
    return Command(line, f"waiting\n{last}")


def lingering(name: str, stubborn: bool = False) -> Command:
    """Never ends, nor does its child in another session. Each holds a lock, which only its death releases."""
    escapee = f"(setsid flock -s locks/{name} sleep 900 &)"
    deaf = "trap '' TERM; " if stubborn else ""
    line = f"echo {name} >>runs; {deaf}exec 9>>locks/{name} 2>&-; flock -s 9; {escapee}; echo ready; sleep 900"
    return Command(line, "ready\n")


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path = path
        for folder in ["gates", "locks"]:
            (path / folder).mkdir(parents=True)
        for file in ["runs", "environments"]:
            (path / file).touch()

    @contextmanager
    def gate(self, name: str) -> Iterator[IO]:
        """Holds a gated command back until the block ends or the file is closed."""
        with (self.path / "gates" / name).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def is_alive(self, name: str) -> bool:
        """Whether any process of a lingering command lives."""
        with (self.path / "locks" / name).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    def runs(self) -> list[str]:
        return (self.path / "runs").read_text().split()

    def environments(self) -> bytes:
        return (self.path / "environments").read_bytes()
