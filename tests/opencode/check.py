"""Tests sidework with the real opencode: check.py OPENCODE BINARY [TEST...]. Start it through `run`.

Every assertion about what opencode heard is made on the requests that its model provider gets.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import provider
from provider import Call, Json

PATIENCE = 45
OFFLINE = {
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_PURE": "1",
    "npm_config_offline": "true",
}

T = TypeVar("T")
Dialogue = Generator[str | Call, Json, None]
"""The model's side of a conversation: it yields each reply and is sent the request that follows."""


class Failure(Exception):
    """Something is not as it should be."""


def expect(text: str, *parts: str) -> None:
    for part in parts:
        if part not in text:
            raise Failure(f"expected {part!r} in:\n{text}")


def until(what: str, probe: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {PATIENCE} s for {what}")
        time.sleep(0.1)
    return found


def said(request: Json, role: str) -> list[str]:
    """The text of each message that has this role."""
    contents = (message.get("content") or "" for message in request["messages"] if message["role"] == role)
    return [text if isinstance(text, str) else "\n".join(part.get("text", "") for part in text) for text in contents]


def result(request: Json) -> str:
    """What the latest tool call gave."""
    return said(request, "tool")[-1]


def task_id(request: Json) -> str:
    if not (found := re.search(r"^task_id: (\S+)", result(request), re.MULTILINE)):
        raise Failure(f"no task id in:\n{result(request)}")
    return found[1]


class Machine:
    """A scratch home, workspace and state folder, and an environment with nothing of the user's but PATH."""

    def __init__(self, scratch: Path, opencode: Path, binary: Path) -> None:
        self.home, self.workspace = scratch / "home", scratch / "workspace"
        for folder in (scratch / "bin", scratch / "tmp", self.home / ".config/opencode", self.workspace):
            folder.mkdir(parents=True)
        (scratch / "bin/opencode").symlink_to(opencode)
        (scratch / "bin/sidework").symlink_to(binary)
        self.env = OFFLINE | {
            "PATH": f"{scratch / 'bin'}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "TMPDIR": str(scratch / "tmp"),
            "SIDEWORK_STATE_DIR": str(scratch / "state"),
        }

    def run(self, *argv: str) -> str:
        """What it printed. Files take the output, since a stray child would hold a pipe open."""
        with tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
            process = subprocess.Popen(
                argv, cwd=self.workspace, env=self.env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
            try:
                ending = f"exited with code {process.wait(PATIENCE)}"
            except subprocess.TimeoutExpired:
                ending = f"still ran after {PATIENCE} s"
            finally:
                process.kill()
                process.wait()
            out.seek(0)
            err.seek(0)
            if process.returncode != 0:
                raise Failure(f"`{' '.join(argv)}` {ending}:\n{out.read()}{err.read()}")
            return out.read().strip()

    def ask(self, *words: str) -> Json:
        answer: Json = json.loads(self.run("sidework", "--json", *words))
        return answer

    def has_ended(self, task: str) -> bool:
        return "endedAt" in json.dumps(self.ask("tasks", task))

    def processes(self) -> dict[int, str]:
        """The name of each process that this test started, known by its scratch home."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"HOME={self.home}".encode() in (folder / "environ").read_bytes().split(b"\0"):
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def shut_down(self) -> None:
        try:
            with suppress(Failure):  # A test that failed early has no server.
                self.run("sidework", "shutdown")
            until("every process to end", lambda: not self.processes())
        finally:
            for pid, name in self.processes().items():
                print(f"killing {name} ({pid}), which was left running")
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    @contextmanager
    def model(self, dialogue: Dialogue, **settings: Json) -> Iterator[None]:
        """Gives opencode these settings and a model that speaks `dialogue`, which must reach its end."""
        faults: list[Exception] = []
        next(dialogue)

        def script(request: Json) -> str | Call:
            if not request.get("tools"):
                return "A title"
            try:
                return dialogue.send(request)
            except StopIteration:
                faults.append(Failure(f"one request too many, ending in {request['messages'][-1]}"))
            except Exception as fault:
                faults.append(fault)
            return "The script has failed."

        with provider.serve(script) as base_url:
            local = {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": base_url, "apiKey": "unused"},
                "models": {"scripted": {}},
            }
            config = {
                "autoupdate": False,
                "share": "disabled",
                "enabled_providers": ["local"],
                "model": "local/scripted",
                "provider": {"local": local},
            }
            (self.home / ".config/opencode/opencode.json").write_text(json.dumps(config | settings))
            try:
                yield
            finally:
                # The model's complaint is the cause of whatever went wrong after it.
                if faults:
                    raise faults[0]
        if next(dialogue, None) is not None:
            raise Failure("the conversation ended early")


def mcp_host(machine: Machine) -> None:
    """opencode starts background commands through `sidework mcp` and hears of each ending once."""
    os.mkfifo(machine.workspace / "gate")
    left: dict[str, str] = {}

    def background(command: str) -> Call:
        return Call("sidework_Bash", {"command": command, "run_in_background": True})

    def dialogue() -> Dialogue:
        request = yield ""
        offered = " ".join(tool["function"]["name"] for tool in request["tools"])
        expect(offered, "sidework_Bash", "sidework_WaitFor", "sidework_TaskList")
        # The server has no provider, and opencode cannot put a question to its user.
        if "sidework_Agent" in offered or "sidework_AskUserQuestion" in offered:
            raise Failure(f"a tool that cannot work is offered: {offered}")

        # The output is computed, so that it cannot be mistaken for an echo of the command line.
        request = yield background("read -r _ <gate; echo built $((6 * 7)) in $PWD; exit 3")
        expect(result(request), "status: running", "WaitFor")
        first = task_id(request)
        machine.run("sh", "-c", "echo >gate")
        until("the first command to end", lambda: machine.has_ended(first))
        request = yield Call("sidework_TaskList", {})
        expect(result(request), f"task:{first}:failed", "exit code 3", f"built 42 in {machine.workspace}")

        request = yield background("read -r _ <gate; echo tested $((7 * 8))")
        second = task_id(request)
        machine.run("sh", "-c", "echo >gate")
        request = yield Call("sidework_WaitFor", {"task_id": second, "timeout": 30})
        expect(result(request), "wait_status: completed", "exit_code: 0", "tested 56")

        request = yield background("sleep 600")
        left.update(own=task_id(request), bystander=machine.run("sidework", "start", "sleep 600"))
        results = "\n".join(said(request, "tool"))
        if (results.count("built 42"), results.count("tested 56")) != (1, 1):
            raise Failure(f"an ending was told twice:\n{results}")
        yield "Both have ended."

    with machine.model(dialogue(), mcp={"sidework": {"type": "local", "command": ["sidework", "mcp"]}}):
        expect(machine.run("opencode", "run", "Build it and test it."), "Both have ended.")
    until("opencode's exit to stop the command that it left", lambda: machine.has_ended(left["own"]))
    expect(json.dumps(machine.ask("tasks", left["own"])), "TASK_STATUS_KILLED", "session_close")
    # opencode signals its MCP servers' descendants as it exits, and the bridge started the server that all share.
    expect(json.dumps(machine.ask("tasks", left["bystander"])), "TASK_STATUS_RUNNING")


def acp_subagent(machine: Machine) -> None:
    """opencode answers as a subagent, continues with its history, and asks permission through a question."""
    definition = machine.workspace / ".claude/agents/outsider.md"
    definition.parent.mkdir(parents=True)
    definition.write_text("---\nname: outsider\ndescription: opencode\nacp: opencode acp\n---\nYou keep secrets.\n")

    def dialogue() -> Dialogue:
        request = yield ""
        expect(said(request, "user")[-1], "You keep secrets.", "The word is heron.")
        request = yield "I have noted it."

        first, second = said(request, "user")
        expect(first, "The word is heron.")
        expect("\n".join(said(request, "assistant")), "I have noted it.")
        if second.strip() != "Write it down.":
            raise Failure(f"the second prompt should be the message alone:\n{second}")
        request = yield Call("bash", {"command": "echo heron | tee word", "description": "Writes the word down"})
        expect(result(request), "heron")
        yield "It is written."

    def answer_of(turn: str, answer: str) -> None:
        machine.run("sidework", "wait", turn)
        # Loading a session replays its history, none of which belongs in the new answer.
        if (output := machine.run("sidework", "output", turn)) != answer:
            raise Failure(f"expected the answer {answer!r}, not {output!r}")
        if "opencode" in machine.processes().values():
            raise Failure("opencode outlived its turn")

    with machine.model(dialogue(), permission={"bash": "ask"}):
        agent = machine.run("sidework", "agents", "start", "-t", "outsider", "--background", "The word is heron.")
        answer_of(agent, "I have noted it.")

        turn = machine.run("sidework", "agents", "send", agent, "Write it down.")
        pending = until("a question", lambda: machine.ask("questions").get("questions"))
        expect(json.dumps(pending), "echo heron | tee word")
        if (machine.workspace / "word").exists():
            raise Failure("the command ran before it was allowed")
        machine.run("sidework", "answer", pending[0]["taskId"], "1")
        answer_of(turn, "It is written.")
    expect((machine.workspace / "word").read_text(), "heron")


def main() -> int:
    tests = {test.__name__: test for test in (mcp_host, acp_subagent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("opencode", type=Path)
    parser.add_argument("binary", type=Path)
    parser.add_argument("tests", nargs="*", help=f"default: {' '.join(tests)}")
    options = parser.parse_args()
    if unknown := set(options.tests) - set(tests):
        parser.error(f"no such test: {', '.join(sorted(unknown))}")
    # Being told to stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    results: list[bool] = []
    for name in options.tests or tests:
        began, fault = time.monotonic(), ""
        with tempfile.TemporaryDirectory(prefix="sidework-opencode-") as folder:
            machine = Machine(Path(folder).resolve(), options.opencode.resolve(), options.binary.resolve())
            try:
                try:
                    tests[name](machine)
                finally:
                    machine.shut_down()
            except Exception:
                fault = "\n" + traceback.format_exc()
        print(f"{'FAIL' if fault else 'ok  '} {name} ({time.monotonic() - began:.0f} s){fault}", flush=True)
        results.append(not fault)
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
