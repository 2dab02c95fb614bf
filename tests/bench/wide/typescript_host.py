"""The TypeScript package: each method runs in host.ts, so a time includes a trip through a pipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from host import Answer, Host
from lines import Child

# `run` compiles it there, and starts the benchmark beside that folder.
PROGRAM = Path("app/host.js").absolute()


def _remote(name: str) -> Callable[..., Any]:
    def call(self: "TypeScriptHost", *arguments: object) -> Any:
        self.node.send([name, *arguments])
        return self.node.receive()

    return call


class TypeScriptHost(Host):
    def __init__(self, session: str) -> None:
        self.node = Child("node", str(PROGRAM), session)

    def close(self) -> None:
        self.node.close()

    run = _remote("run")
    start = _remote("start")
    follow = _remote("follow")
    converse = _remote("converse")
    wait = _remote("wait")
    wait_for = _remote("waitFor")
    stop = _remote("stop")
    newest = _remote("newest")
    notifications = _remote("notifications")
    ask = _remote("ask")
    answer = _remote("answer")
    report = _remote("report")
    message = _remote("message")
    workflow = _remote("workflow")
    tool = _remote("tool")

    def agent(self, prompt: str) -> Answer:
        return Answer(*_remote("agent")(self, prompt))
