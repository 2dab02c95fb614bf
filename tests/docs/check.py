#!/usr/bin/env -S python3 -B
"""Runs the manual's examples as they are written: check.py BINARY [PAGE...].

A page's `sh test` blocks run in one shell, against a server of their own. Each line of a `text expect`
block must be part of a line that the block before it printed. grpcurl, jq and git must be on PATH.
"""

import argparse
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import provider

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_PORT = "7433"
PATIENCE = 60
MARK = "--- end of block ---\n"
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# Each of these must fail, or a pass would mean nothing.
BAD_PAGES = {
    "a failing command": "```sh test\nsidework run 'exit 3' | cat\necho fine\n```",
    "another block's output": "```sh test\necho one\n```\n```sh test\necho two\n```\n```text expect\none\n```",
}


class Failure(Exception):
    """A page is not true, or could not be tried."""


@dataclass
class Block:
    line: int
    code: str
    expected: list[str] = field(default_factory=list)


def parse(page: str) -> list[Block]:
    blocks: list[Block] = []
    for fence in FENCE.finditer(page):
        line = page.count("\n", 0, fence.start()) + 1
        if fence[1] == "sh test":
            blocks.append(Block(line, fence[2]))
        elif fence[1] == "text expect":
            if not blocks:
                raise Failure(f"line {line}: no `sh test` block comes before this")
            blocks[-1].expected += [text.strip() for text in fence[2].splitlines()]
    return blocks


def model(request: provider.Json) -> str | provider.Call | None:
    """Plays every agent that the manual starts."""
    messages = request["messages"]
    told = "\n".join(message["content"] for message in messages if message["role"] == "user")
    if any(tool["function"]["name"] == "StructuredOutput" for tool in request.get("tools", [])):
        finding = {"place": "examples/external-task.sh:1", "problem": "A scripted finding."}
        return provider.Call("StructuredOutput", {"findings": [finding]})
    if not any(message["role"] == "tool" for message in messages):
        return provider.Call("Glob", {"pattern": "examples/**"})
    # The reviewer stays at work until it has both the narrowing message and the one that continues it.
    if "You review code" in messages[0]["content"] and not ("Only" in told and "Carry on" in told):
        return None
    return "A scripted answer."


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def make_workspace(scratch: Path, binary: Path, base_url: str) -> tuple[Path, dict[str, str]]:
    """A git repository with the examples, and an environment that holds nothing of the user's but PATH."""
    for name in ("bin", "home", "repo"):
        (scratch / name).mkdir()
    (scratch / "bin/sidework").symlink_to(binary)
    env = {
        "PATH": f"{scratch / 'bin'}:{os.environ['PATH']}",
        "HOME": str(scratch / "home"),
        "SIDEWORK_STATE_DIR": str(scratch / "state"),
        "OPENAI_BASE_URL": base_url,
        "OPENAI_MODEL": "scripted",
    }
    repo = scratch / "repo"
    shutil.copytree(ROOT / "examples", repo / "examples")
    git = ["git", "-c", "user.name=Docs", "-c", "user.email=docs@example.invalid"]
    for words in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Add the examples"]):
        subprocess.run(git + words, cwd=repo, env=env, check=True)
    return repo, env


@contextmanager
def server(scratch: Path, env: dict[str, str]) -> Iterator[int]:
    """Gives the port of a server that is ready. Leaving stops it with all its tasks."""
    port, log = free_port(), scratch / "server.log"
    address = f"127.0.0.1:{port}"
    with log.open("w") as sink:
        serve = ["sidework", "serve", "--listen", address]
        process = subprocess.Popen(serve, cwd=scratch, env=env, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
    try:
        # Health needs no token but reflection does, and the token is made as the server starts.
        token, deadline = scratch / "state/token", time.monotonic() + PATIENCE
        while not (token.exists() and is_serving(address, token.read_text().strip(), env)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield port
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise Failure(f"the server did not stop:\n{log.read_text()}") from None
        finally:
            # Had the server died, the page's next command would have started another.
            subprocess.run(["sidework", "shutdown"], env=env, capture_output=True, timeout=PATIENCE, check=False)


def is_serving(address: str, token: str, env: dict[str, str]) -> bool:
    ask = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {token}", address, "grpc.health.v1.Health/Check"]
    return b'"SERVING"' in subprocess.run(ask, env=env, capture_output=True, timeout=PATIENCE, check=False).stdout


def run_shell(script: str, repo: Path, env: dict[str, str]) -> tuple[str, str]:
    """How the shell ended, and what it printed. A file takes the output, since a stray child would hold a pipe open."""
    with tempfile.TemporaryFile("a+", errors="replace") as sink:
        bash = ["bash", "-euo", "pipefail", "-c", script]
        shell = subprocess.Popen(
            bash, cwd=repo, env=env, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
        )
        try:
            ending = f"exited with code {shell.wait(PATIENCE)}"
        except subprocess.TimeoutExpired:
            ending = f"still ran after {PATIENCE} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
        sink.seek(0)
        return ending, sink.read()


def check(blocks: list[Block], binary: Path, base_url: str, verbose: bool = False) -> list[str]:
    """What is wrong with each block that ran."""
    with tempfile.TemporaryDirectory(prefix="sidework-docs-") as folder:
        repo, env = make_workspace(Path(folder), binary, base_url)
        with server(Path(folder), env) as port:
            script = "".join(f"{block.code}printf %s '{MARK}'\n" for block in blocks)
            ending, printed = run_shell(script.replace(DEFAULT_PORT, str(port)), repo, env)
    if verbose:
        print(printed)
    *outputs, unfinished = printed.split(MARK)
    faults = [
        f"line {block.line}: expected {text!r} in:\n{output}"
        for block, output in zip(blocks, outputs, strict=False)
        for text in block.expected
        if text not in output
    ]
    if len(outputs) < len(blocks):
        faults.append(f"line {blocks[len(outputs)].line}: the shell {ending}:\n{unfinished}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("pages", type=Path, nargs="*", help="default: README.md and docs/*.md")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what the examples print")
    options = parser.parse_args()
    for program in (options.binary.resolve(), "bash", "git", "grpcurl", "jq"):
        if not shutil.which(program):
            parser.error(f"cannot run {program}")
    binary = options.binary.resolve()
    results: list[bool] = []

    def report(name: str, faults: list[str]) -> None:
        print(f"{'FAIL' if faults else 'ok  '} {name}", *faults, sep="\n", flush=True)
        results.append(not faults)

    with provider.serve(model) as base_url:
        for page in options.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
            try:
                if blocks := parse(page.read_text(encoding="utf-8")):
                    report(page.name, check(blocks, binary, base_url, options.verbose))
            except (Failure, OSError) as failure:
                report(page.name, [str(failure)])
        if not results:
            report("the pages", ["none has a `sh test` block"])
        for name, text in BAD_PAGES.items():
            try:
                faults = [] if check(parse(text), binary, base_url) else ["it passed"]
            except (Failure, OSError) as failure:
                faults = [str(failure)]
            report(f"the check notices {name}", faults)
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
