"""A child process that speaks one JSON value a line."""

import json
import subprocess
from typing import Any


class Child:
    def __init__(self, *argv: str) -> None:
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send(self, value: object) -> None:
        print(json.dumps(value), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"{self._process.args!r} exited with code {self._process.wait()}")

    def close(self) -> None:
        self._process.communicate()
