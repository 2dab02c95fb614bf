"""Each feature as one trial: it makes an input of the given size, times the work, and checks the result."""

import base64
import hashlib
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import NamedTuple

import model
from host import Host
from sidework import Client, v1


@dataclass
class Trial:
    host: Host
    helper: Client
    """In the host's session, for what is not timed."""
    size: int
    random: Random
    seconds: float = 0

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began

    def word(self) -> str:
        return f"w{self.random.getrandbits(64):016x}"

    def text(self, size: int) -> bytes:
        """About `size` bytes, in lines of 76 letters and digits."""
        return base64.encodebytes(self.random.randbytes(size // 77 * 57)).translate(bytes.maketrans(b"+/", b"ab"))

    def lines(self, count: int) -> list[str]:
        return self.text(77 * count).decode().splitlines(keepends=True)

    def log(self) -> Path:
        """A file of `size` MiB, which the trials share."""
        path = Path(f"{self.size}.log")
        if not path.exists():
            path.write_bytes(self.text(self.size << 20))
        return path

    def ended_tasks(self, commands: list[str], peek: bool) -> list[str]:
        ids = [self.helper.start(command, run_in_background=True).task.task_id for command in commands]
        self.helper.wait(*ids, all=True, peek=peek)
        return ids


def expect(text: str, *parts: str) -> None:
    for part in parts:
        if part not in text:
            raise AssertionError(f"expected {part[:200]!r} in {text[-2000:]!r}")


def command(trial: Trial) -> None:
    text = trial.text(trial.size << 10).decode()
    with trial.timed():
        output = trial.host.run(f"printf %s '{text}'")
    expect(output, text.strip())


def large_output(trial: Trial) -> None:
    log, last = trial.log(), trial.word()
    with trial.timed():
        output = trial.host.run(f"cat {log}; echo {last}")
    expect(output, last)


def follow(trial: Trial) -> None:
    log = trial.log()
    with trial.timed():
        crc = trial.host.follow(trial.host.start(f"cat {log}"))
    assert crc == zlib.crc32(log.read_bytes()), "the output differs"


def terminal_input(trial: Trial) -> None:
    lines = trial.lines(trial.size)
    with trial.timed():
        output = trial.host.converse(f"head -n {len(lines)} | sha256sum", lines)
    expect(output, hashlib.sha256("".join(lines).encode()).hexdigest())


def wait_on_pattern(trial: Trial) -> None:
    log, port = trial.log(), trial.random.randrange(10_000, 60_000)
    with trial.timed():
        task_id = trial.host.start(f"cat {log}; echo ready on $(({port - 1} + 1)); sleep 600")
        line = trial.host.wait_for(task_id, r"^ready on \d+$")
    trial.host.stop(task_id)
    expect(line, f"ready on {port}")


def list_tasks(trial: Trial) -> None:
    """It comes first, so that the session holds only these."""
    stored: list[str] = []
    request = v1.ListTasksRequest(active_only=False, limit=100)
    while True:
        page = trial.helper.call(trial.helper.tasks.ListTasks, request)
        stored += [task.task_id for task in page.tasks]
        request.page_token = page.next_page_token
        if not request.page_token:
            break
    while (missing := trial.size - len(stored)) > 0:
        stored[:0] = reversed(trial.ended_tasks([f"echo {trial.word()}" for _ in range(min(missing, 100))], peek=False))
    # The paging above grows with the size, and leaves the caches cold.
    trial.host.newest(20)
    with trial.timed():
        listed = trial.host.newest(20)
    expect(listed, *stored[:20])


def notifications(trial: Trial) -> None:
    trial.host.notifications()
    ids = trial.ended_tasks([f"echo {trial.word()}" for _ in range(trial.size)], peek=True)
    with trial.timed():
        texts = trial.host.notifications()
    expect(texts, *ids)


def questions(trial: Trial) -> None:
    labels = [[trial.word() for _ in range(3)] for _ in range(trial.size)]
    with trial.timed():
        ids = [trial.host.ask(f"Which {trial.word()}?", options) for options in labels]
        for task_id, options in zip(ids, labels, strict=True):
            trial.host.answer(task_id, options[-1])
        answers = [trial.host.wait(task_id) for task_id in ids]
    for task_id, options, answer in zip(ids, labels, answers, strict=True):
        expect(answer, options[-1])
        assert options[0] not in trial.helper.wait(task_id).ended[0].output.text, "the wrong option was chosen"


def external_task(trial: Trial) -> None:
    pieces = [trial.text(1 << 10).decode() for _ in range(trial.size)]
    with trial.timed():
        task_id = trial.host.report(pieces)
    expect(b"".join(message.data for message in trial.helper.follow(task_id)).decode(), "".join(pieces))


def subagent(trial: Trial) -> None:
    word = trial.word()
    with trial.timed():
        answer = trial.host.agent(model.prompt(word, trial.size))
    expect(answer.text, model.answer(word))
    agent = trial.helper.call(trial.helper.agents.GetAgent, v1.GetAgentRequest(agent_id=answer.agent_id)).agent
    assert agent.usage.steps == trial.size, f"it took {agent.usage.steps} steps"


def message(trial: Trial) -> None:
    agent_id, word = trial.host.agent(model.prompt(trial.word(), trial.size)).agent_id, trial.word()
    with trial.timed():
        answer = trial.host.message(agent_id, model.prompt(word))
    expect(answer, model.answer(word))


def workflow(trial: Trial) -> None:
    words = [trial.word() for _ in range(trial.size)]
    Path("flow.js").write_text(
        "export const meta = { name: 'flow', description: 'One agent for each word' }\n"
        f"return (await pipeline({[model.prompt(word) for word in words]}, (prompt) => agent(prompt))).join()"
    )
    with trial.timed():
        value = trial.host.workflow("flow.js")
    expect(value, ",".join(map(model.answer, words)))


def edit_file(trial: Trial) -> None:
    lines, word = trial.lines(trial.size), trial.word()
    old, file = trial.random.choice(lines).strip(), {"file_path": "edited.txt"}
    with trial.timed():
        trial.host.tool("Write", file | {"content": "".join(lines)})
        trial.host.tool("Edit", file | {"old_string": old, "new_string": word})
        read = trial.host.tool("Read", file)
    expect(read, lines[0].strip().replace(old, word))
    expect(Path("edited.txt").read_text(), "".join(lines).replace(old, word))


def search_files(trial: Trial) -> None:
    tree = Path(f"tree-{trial.size}")
    if not tree.exists():
        for number in range(trial.size):
            (tree / str(number // 20)).mkdir(parents=True, exist_ok=True)
            (tree / f"{number // 20}/{trial.word()}.txt").write_bytes(trial.text(4 << 10))
    file = trial.random.choice(sorted(tree.glob("*/*")))
    line = trial.random.choice(file.read_text().splitlines())
    with trial.timed():
        named = trial.host.tool("Glob", {"pattern": f"**/{file.stem}.*", "path": str(tree)})
        matched = trial.host.tool("Grep", {"pattern": line, "path": str(tree)})
    expect(named, file.name)
    expect(matched, file.name)


class Feature(NamedTuple):
    title: str
    """`{}` stands for the usual size."""
    size: int
    trial: Callable[[Trial], None]
    growth: int = 10
    """How many times the work grows with ten times the size."""


FEATURES = [
    Feature("list 20 of {} tasks", 50, list_tasks, growth=1),
    Feature("command that prints {} KiB", 2, command),
    Feature("large output, {} MiB", 4, large_output),
    Feature("follow {} MiB", 4, follow),
    Feature("terminal input, {} lines", 10, terminal_input),
    Feature("wait on a pattern after {} MiB", 4, wait_on_pattern),
    Feature("notifications, {} waiting", 20, notifications),
    Feature("questions, {} pending", 3, questions),
    Feature("external task, {} KiB by the KiB", 20, external_task),
    Feature("subagent, {} steps", 5, subagent),
    Feature("message after {} steps", 5, message),
    Feature("workflow, {} agents", 10, workflow),
    Feature("files: write, edit, read {} lines", 200, edit_file),
    Feature("files: glob and grep in {}", 200, search_files),
]
