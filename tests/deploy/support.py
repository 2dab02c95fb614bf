"""What the deployment tests share. `run` provides the environment."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from provider import Json

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
SCRATCH = Path(os.environ["SCRATCH"])
PATIENCE = 90

T = TypeVar("T")


def attempt(*argv: str | Path, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, **(env or {})}
    return subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE)


def run(*argv: str | Path, env: dict[str, str] | None = None) -> str:
    """The output of a program that must succeed."""
    done = attempt(*argv, env=env)
    assert done.returncode == 0, f"{argv} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def until(what: str, probe: Callable[[], T]) -> T:
    """Repeats `probe` while it is false or fails an assertion."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if last := probe():
                return last
        except AssertionError as error:
            last = error
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}; last saw {last}"
        time.sleep(0.2)


def logs(container: str) -> str:
    done = attempt("podman", "logs", container)
    return done.stdout + done.stderr


def healthy(container: str) -> bool:
    """Runs the image's health check, which podman does not do by itself without systemd."""
    return attempt("podman", "healthcheck", "run", container).returncode == 0


def await_health(*containers: str) -> None:
    def check(container: str) -> bool:
        assert healthy(container), logs(container)
        return True

    for container in containers:
        until(f"{container} to be healthy", lambda container=container: check(container))


def remove(container: str) -> None:
    run("podman", "rm", "--force", "--volumes", "--time=0", container)


@dataclass
class Process:
    pid: int
    parent: int
    state: str
    command: str


def processes(container: str) -> list[Process]:
    rows = run("podman", "top", container, "pid", "ppid", "state", "args").splitlines()[1:]
    fields = (row.strip().split(maxsplit=3) for row in rows)
    return [Process(int(pid), int(parent), state, command) for pid, parent, state, command in fields]


@dataclass
class Api:
    """The public port, through grpcurl."""

    ca: Path
    token: str

    def __call__(self, method: str, **request: object) -> Json:
        header = f"authorization: Bearer {self.token}"
        options = ["-cacert", self.ca, "-H", header, "-d", json.dumps(request)]
        return json.loads(run("grpcurl", *options, "127.0.0.1:7433", f"sidework.v1.{method}"))

    def shell(self, command: str) -> str:
        """What a command prints, whatever its exit code."""
        return self("TaskService/StartTask", process={"command": command})["output"].get("text", "").strip()

    def start(self, command: str) -> str:
        """The id of a background command, once it has printed `started`."""
        spec = {"command": f"echo started; {command}"}
        task_id = self("TaskService/StartTask", run_in_background=True, process=spec)["task"]["taskId"]
        outcome = self("TaskService/WaitFor", task_ids=[task_id], pattern="started")["outcome"]
        assert outcome == "WAIT_OUTCOME_MATCHED", outcome
        return task_id

    def ending(self, task_id: str) -> tuple[str, str]:
        """The status and the output that a task ends with."""
        self("TaskService/WaitFor", task_ids=[task_id], timeout="60s")
        reply = self("TaskService/GetTaskOutput", task_id=task_id)
        return reply["task"]["status"].removeprefix("TASK_STATUS_"), reply["output"].get("text", "").strip()

    def tool(self, name: str, **arguments: object) -> str:
        return self("ToolService/CallTool", name=name, arguments=arguments)["text"]
