"""Reads a history and says which promises it breaks. It knows nothing of the topology, and calls no server."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from history import (
    FULL_DISK,
    UNREAD,
    Accepted,
    Acknowledged,
    Broke,
    Fault,
    Handed,
    History,
    Hung,
    Left,
    Offered,
    Planned,
    Probed,
    Ran,
    Read,
    Searched,
    Stored,
)

# The server's times are whole milliseconds, and a keeper drains the pipe for up to 250 ms after the exit.
SLACK = 0.3


class Violation(NamedTuple):
    sort: str
    detail: str


Violations = Iterator[Violation]


def check(history: History) -> list[Violation]:
    checker = Checker(history)
    rules = [checker.starts, checker.outputs, checker.endings, checker.tellings, checker.hearings, checker.remains]
    return [violation for rule in rules for violation in rule()]


class Checker:
    def __init__(self, history: History) -> None:
        self.history = history
        self.full = [fault for fault in history.of(Fault) if fault.name == FULL_DISK]
        self.plans = {plan.name: plan for plan in history.of(Planned)}
        self.stored = {task.task_id: task for task in history.of(Stored)}
        self.accepted = {start.task_id: start.name for start in history.of(Accepted)}
        self.reads: dict[str, list[Read]] = defaultdict(list)
        for read in history.of(Read):
            self.reads[read.task_id].append(read)
        self.refused = {self.name(task) for task in self.stored.values() if self.was_refused(task)}
        self.tasks: dict[str, list[Stored]] = defaultdict(list)
        for task in self.stored.values():
            if not self.was_refused(task):
                self.tasks[self.name(task)].append(task)

    def name(self, task: Stored) -> str:
        return self.accepted.get(task.task_id, task.name)

    def disk_was_full(self, began: float, ended: float) -> bool:
        return any(fault.began - SLACK <= ended and began <= fault.ended + SLACK for fault in self.full)

    def was_refused(self, task: Stored) -> bool:
        """A command that was accepted while its runner was away fails if the runner then has no room for it."""
        failed = task.kind == "process" and task.ending.status == "failed" and "DISK_FULL" in task.stop_reason
        return failed and self.disk_was_full(task.began, task.ended)

    def planned_tasks(self) -> Iterator[tuple[Planned, Stored]]:
        return ((plan, task) for plan in self.plans.values() for task in self.tasks.get(plan.name, []))

    def starts(self) -> Violations:
        runs = Counter(run.name for run in self.history.of(Ran))
        for task_id in self.accepted.keys() - self.stored.keys():
            yield Violation("lost", f"{self.accepted[task_id]} was accepted as {task_id}, which is not stored")
        for name in (self.tasks.keys() | runs.keys()) - self.plans.keys():
            yield Violation("ran twice", f"nobody asked for {name}")
        for name, plan in self.plans.items():
            tasks = self.tasks.get(name, [])
            if len(tasks) > 1 or runs[name] > 1:
                yield Violation("ran twice", f"{name} ran {runs[name]} times, as {[task.task_id for task in tasks]}")
            elif not tasks and runs[name]:
                yield Violation("lost", f"{name} ran, but no task says so")
            elif not tasks and not plan.optional and name not in self.refused:
                yield Violation("never ran", f"{name} has no task")
            elif tasks and tasks[0].kind == "process" and not runs[name] and not plan.early:
                yield Violation("never ran", f"{name} ({tasks[0].task_id}) left no trace")

    def outputs(self) -> Violations:
        for plan, task in self.planned_tasks():
            if plan.output is None:
                continue
            if not self.reads[task.task_id]:
                yield Violation("output", f"{plan.name} ({task.task_id}) could not be read")
            for read in self.reads[task.task_id]:
                if flaw := self.flaw(plan, task, read):
                    yield Violation("output", f"{plan.name} ({task.task_id}) {flaw}")

    def flaw(self, plan: Planned, task: Stored, read: Read) -> str | None:
        if task.kind == "agent":
            # The rest of an answer is what the model heard.
            said = text(read).partition("\n")[0]
            return None if said == plan.output else f"answered {said!r}"
        for offset, piece in read.pieces:
            if not plan.output.startswith(piece, offset):
                return f"has wrong bytes in the piece at {offset}: {piece[:40]!r}"
        if read.total != len(plan.output) and not plan.early:
            return f"has {read.total} of {len(plan.output)} bytes"
        if has_gaps(read) and not (task.kind == "process" and self.disk_was_full(task.began, task.ended)):
            return f"gave {len(text(read))} of its {read.total} bytes, though the disk had room"
        return None

    def endings(self) -> Violations:
        for plan, task in self.planned_tasks():
            if task.ending != plan.ending:
                found = f"{task.ending} {task.stop_reason!r}"
                yield Violation("untrue", f"{plan.name} ({task.task_id}) is {found}, not {plan.ending}")
        for told in [*self.history.of(Handed), *self.history.of(Offered)]:
            if (task := self.stored.get(told.task_id)) and told.ending != task.ending:
                yield Violation("untrue", f"{told} differs from the stored {task.ending}")
            if type(told) is Offered and told.notification_id != f"task:{told.task_id}:{told.ending.status}":
                yield Violation("untrue", f"{told} has the wrong id")

    def tellings(self) -> Violations:
        """A notification may be on offer until it is acknowledged or its ending is handed over, and no longer."""
        settled: dict[str, int] = {}
        offers: set[tuple[str, int]] = set()
        for position, event in enumerate(self.history):
            if type(event) in (Handed, Acknowledged):
                settled.setdefault(event.task_id, position)
            elif type(event) is Offered:
                task = self.stored.get(event.task_id)
                if settled.get(event.task_id, event.asked) < event.asked:
                    yield Violation("told twice", f"{event.notification_id} was offered after its owner had it")
                elif (event.task_id, event.asked) in offers:
                    yield Violation("told twice", f"{event.notification_id} came twice in one call")
                elif task and (task.owner or not task.background):
                    yield Violation("told twice", f"{event.notification_id} was offered, but was another's to hear")
                offers.add((event.task_id, event.asked))
        told = settled.keys() | {task_id for task_id, _ in offers}
        for task in self.stored.values():
            if not task.owner and task.ending.status != "running" and task.task_id not in told:
                yield Violation("never told", f"{self.name(task)} ({task.task_id}) ended unheard")

    def hearings(self) -> Violations:
        """The same for owners that are agents, whose scripted model answers with the names of all that it was shown."""
        for plan, task in self.planned_tasks():
            if task.kind != "agent" or task.ending.status != "completed" or not self.reads[task.task_id]:
                continue
            heard = Counter(text(self.reads[task.task_id][-1]).partition("\n")[2].split())
            commands = [name for name in plan.hears if any(t.kind == "process" for t in self.tasks.get(name, []))]
            heard.update(commands * heard.pop(UNREAD, 0))
            for name in heard - Counter(plan.hears):
                yield Violation("told twice", f"the model of {plan.name} was shown {name} {heard[name]} times")
            for name in Counter(plan.hears) - heard:
                reads = [read for child in self.tasks.get(name, []) for read in self.reads[child.task_id]]
                if name not in self.refused and not any(map(has_gaps, reads)):
                    yield Violation("never told", f"the model of {plan.name} ({task.task_id}) was not shown {name}")

    def remains(self) -> Violations:
        for event in self.history:
            match event:
                case Probed(name, [_, *_] as survivors):
                    yield Violation("survived", f"{name} read as stopped while {', '.join(survivors)} lived")
                case Left(what):
                    yield Violation("left running", what)
                case Searched(place, True):
                    yield Violation("key", f"the provider's key is in {place}")
                case Hung(job, where):
                    yield Violation("hung", f"{job} stood at {where}")
                case Broke(what):
                    yield Violation("broke", what)


def text(read: Read) -> str:
    return "".join(piece for _, piece in read.pieces)


def has_gaps(read: Read) -> bool:
    return sum(len(piece) for _, piece in read.pieces) != read.total
