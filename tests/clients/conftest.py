import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest


def until(condition):
    deadline = time.monotonic() + 20
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Server:
    """The local server of one test, whoever starts it."""

    def __init__(self, state: Path):
        self.state = state

    def processes(self) -> dict[int, list[str]]:
        found = {}
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                argv = path.read_text(errors="replace").split("\0")
                if "serve" in argv and str(self.state) in argv:
                    found[int(path.parent.name)] = argv
        return found

    def listen(self, host: str = "127.0.0.1", **settings: str) -> tuple[subprocess.Popen[bytes], str]:
        """Starts it on a free TCP port, and gives its process and its address once that is open."""
        with socket.create_server((host, 0)) as free:
            port = free.getsockname()[1]
        command = ["sidework", "serve", "--listen", f"{host}:{port}", "--state-dir", str(self.state)]
        process = subprocess.Popen(command, cwd="/", env=os.environ | settings)

        def is_open() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((host, port)) == 0

        until(lambda: is_open() and (self.state / "token").exists() and (self.state / "sidework.sock").exists())
        return process, f"{host}:{port}"

    def kill_coordinator(self):
        [pid] = [pid for pid, argv in self.processes().items() if "coordinator" in argv]
        os.kill(pid, signal.SIGKILL)

    def shut_down(self):
        if self.processes():
            subprocess.run(["sidework", "--state-dir", self.state, "shutdown"], check=True)
            until(lambda: not self.processes())


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    # Longer than a socket's address may be, and with characters that a URL would escape.
    server = Server(tmp_path / ("long %20?#" * 12))
    monkeypatch.setenv("SIDEWORK_STATE_DIR", str(server.state))
    monkeypatch.chdir(tmp_path)
    yield server
    monkeypatch.undo()
    server.shut_down()
