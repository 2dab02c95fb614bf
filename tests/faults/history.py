"""What a run records. The order of the events is the order in which the host learned of them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from sidework import v1

FULL_DISK = "fill the disk"
UNREAD = "?"
"""In a model's answer: it was shown a command's ending while the runner, which has the output, was away."""


class Ending(NamedTuple):
    status: str
    exit_code: int | None = None
    stopped_by: str = ""

    @staticmethod
    def of(task: v1.Task) -> "Ending":
        status = v1.TaskStatus.Name(task.status).removeprefix("TASK_STATUS_").lower()
        # A stopped shell may exit with any code, or none.
        has_code = task.process.HasField("exit_code") and not task.stopped_by
        return Ending(status, task.process.exit_code if has_code else None, task.stopped_by)


@dataclass(slots=True)
class Planned:
    """What must become of a task, whoever starts it. The name is its description."""

    name: str
    ending: Ending
    output: str | None
    """None where the product chooses the words."""
    early: bool = False
    """It may be stopped before it has run, or printed everything."""
    optional: bool = False
    """Its parent may be stopped before starting it."""
    hears: tuple[str, ...] = ()
    """For an agent: the tasks and messages that its model must be shown."""


@dataclass(slots=True)
class Accepted:
    name: str
    task_id: str


@dataclass(slots=True)
class Handed:
    """A reply gave the owner this ending."""

    task_id: str
    ending: Ending


@dataclass(slots=True)
class Offered:
    task_id: str
    ending: Ending
    notification_id: str
    asked: int
    """The length of the history when the call or stream began."""


@dataclass(slots=True)
class Acknowledged:
    task_id: str


@dataclass(slots=True)
class Read:
    """A task's output from its start to its end, as pieces at their offsets."""

    task_id: str
    pieces: list[tuple[int, str]]
    total: int


@dataclass(slots=True)
class Stored:
    """A task as the server has it after the run."""

    task_id: str
    name: str
    kind: str
    owner: str
    ending: Ending
    stop_reason: str
    background: bool
    began: float
    ended: float


@dataclass(slots=True)
class Ran:
    """A command's own word that it began."""

    name: str


@dataclass(slots=True)
class Probed:
    """What was alive of a task just after it read as stopped."""

    name: str
    survivors: list[str]


@dataclass(slots=True)
class Left:
    """Something that still ran after the last job."""

    what: str


@dataclass(slots=True)
class Searched:
    """A place where the provider's key must not be."""

    place: str
    has_key: bool


@dataclass(slots=True)
class Finished:
    job: str
    sort: str
    seconds: float


@dataclass(slots=True)
class Hung:
    job: str
    where: str


@dataclass(slots=True)
class Broke:
    """A refusal that no retry can cure, a panic, or an exit that nobody asked for."""

    what: str


@dataclass(slots=True)
class Fault:
    name: str
    began: float
    ended: float


Event = TypeVar("Event")


class History(list):
    def of(self, sort: type[Event]) -> list[Event]:
        return [event for event in self if type(event) is sort]

    def save(self, path: Path) -> None:
        with path.open("w") as file:
            file.writelines(json.dumps({"event": type(event).__name__, **asdict(event)}) + "\n" for event in self)
