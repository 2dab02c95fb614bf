"""The local server: its folder, its socket, and starting it on demand."""

import os
import socket
import subprocess
import time
from pathlib import Path

from .errors import UnavailableError

_STARTUP = 20
# The server is shared, so it must not stay this process's descendant: some hosts end all of those. A shell stands
# between the two, to tell of a failed start by exiting, and is killed once the server answers.
_GO_BETWEEN = ["/bin/sh", "-c", '"$@"; exit', "sh"]


def default_state_dir() -> Path:
    if chosen := os.environ.get("SIDEWORK_STATE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sidework"


def socket_in(folder: int) -> str:
    """A name that fits `sun_path`, however long the folder's real one is."""
    return f"/proc/self/fd/{folder}/sidework.sock"


def ensure_server(state_dir: Path, program: str | os.PathLike[str] | None) -> None:
    if _answers(state_dir):
        return
    if program is None:
        raise UnavailableError(f"no server answers in {state_dir}")
    try:
        _start(os.fspath(program), state_dir)
    except OSError as error:
        raise UnavailableError(f"cannot start a server in {state_dir}: {error}") from error


def _answers(state_dir: Path) -> bool:
    try:
        folder = os.open(state_dir, os.O_RDONLY)
    except OSError:
        return False
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(socket_in(folder)) == 0
    finally:
        os.close(folder)


def _start(program: str, state_dir: Path) -> None:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    program = os.path.abspath(program) if "/" in program else program
    env = dict(os.environ)
    if config := env.get("SIDEWORK_CONFIG"):
        env["SIDEWORK_CONFIG"] = os.path.abspath(config)
    with open(state_dir / "server.log", "a+b") as log:
        if log.tell() > 8 << 20:
            log.truncate(0)
        first_line = log.seek(0, os.SEEK_END)
        shell = subprocess.Popen(
            [*_GO_BETWEEN, program, "serve", "--listen", "none", "--state-dir", str(state_dir)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=env,
            # The server must not depend on the folder or the terminal of whoever happened to start it.
            cwd=Path.home() if Path.home().is_dir() else "/",
            start_new_session=True,
        )
        deadline = time.monotonic() + _STARTUP
        try:
            while True:
                # If several clients start one at once, the others' servers give up and the winner's answers.
                exited = shell.poll() is not None
                if _answers(state_dir):
                    return
                log.seek(first_line)
                said = log.read().decode(errors="replace").strip()
                failed = any(line.startswith("sidework:") and "already uses" not in line for line in said.splitlines())
                if (exited and (failed or "already uses" not in said)) or time.monotonic() > deadline:
                    raise OSError(said or "it did not answer")
                time.sleep(0.005)
        finally:
            shell.kill()
            shell.wait()
