"""Finding the server, and starting a local one on demand."""

import os
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import TypedDict

from .errors import InvalidArgumentError, UnavailableError

_STARTUP = 20
_MAX_MESSAGE = 64 << 20


class ConnectOptions(TypedDict, total=False):
    session_id: str
    """For every request that names none. Default: `default`."""
    address: str
    """`host:port`. Default: `SIDEWORK_ADDR`, and without that the local server."""
    token: str
    """Goes with `address`. Default: `SIDEWORK_TOKEN`."""
    state_dir: str | os.PathLike[str]
    """The local server's folder. Default: `SIDEWORK_STATE_DIR`, or `sidework` in the user's state folder."""
    program: str | os.PathLike[str] | None
    """What to start if no local server runs; `None` starts nothing. Default: `sidework` on `PATH`."""
    patience: float
    """Seconds that the server may stay away before a call gives up. Default: 30."""


class Target:
    """What a channel needs to reach the server. Making one blocks while a local server starts."""

    def __init__(self, options: ConnectOptions) -> None:
        self.metadata: tuple[tuple[str, str], ...] = ()
        self.options: list[tuple[str, str | int]] = [
            ("grpc.max_receive_message_length", _MAX_MESSAGE),
            # A service is back within a second, while gRPC's own pauses grow to minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 250),
            # The shared pool goes by address, and a descriptor's number may come to mean another folder.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        self._folder: int | None = None
        address = options.get("address") or (None if "state_dir" in options else os.environ.get("SIDEWORK_ADDR"))
        self.local = not address
        if address:
            token = options.get("token", os.environ.get("SIDEWORK_TOKEN", "")).strip()
            if not (token.isascii() and token.isprintable()):
                raise InvalidArgumentError("the token must be plain ASCII")
            self.address = address.removeprefix("http://")
            if "://" in self.address:
                raise InvalidArgumentError(f"{address!r} is not a host:port address")
            self.metadata = (("authorization", f"Bearer {token}"),)
            # Pings find a server that vanished in the middle of a long wait.
            self.options += [("grpc.keepalive_time_ms", 30_000), ("grpc.http2.max_pings_without_data", 0)]
            return
        state_dir = Path(options.get("state_dir") or _default_state_dir()).absolute()
        if not _answers(state_dir):
            program = options.get("program", "sidework")
            if program is None:
                raise UnavailableError(f"no server answers in {state_dir}")
            try:
                _start(os.fspath(program), state_dir)
            except OSError as error:
                raise UnavailableError(f"cannot start a server in {state_dir}: {error}") from error
        self._folder = os.open(state_dir, os.O_RDONLY)
        self.address = f"unix:{_socket_in(self._folder)}"
        # gRPC would send the escaped path, which the server refuses as an authority.
        self.options.append(("grpc.default_authority", "localhost"))

    def close(self) -> None:
        folder, self._folder = self._folder, None
        if folder is not None:
            os.close(folder)


def _default_state_dir() -> Path:
    if chosen := os.environ.get("SIDEWORK_STATE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sidework"


def _socket_in(folder: int) -> str:
    """A name that fits `sun_path`, however long the folder's real one is."""
    return f"/proc/self/fd/{folder}/sidework.sock"


def _answers(state_dir: Path) -> bool:
    try:
        folder = os.open(state_dir, os.O_RDONLY)
    except OSError:
        return False
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(_socket_in(folder)) == 0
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
        server = subprocess.Popen(
            [program, "serve", "--listen", "none", "--state-dir", str(state_dir)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=env,
            # The server must not depend on the folder or the terminal of whoever happened to start it.
            cwd=Path.home() if Path.home().is_dir() else "/",
            start_new_session=True,
        )
        # Reaps it, should it exit before this process does.
        threading.Thread(target=server.wait, daemon=True).start()
        deadline = time.monotonic() + _STARTUP
        while True:
            # If several clients start one at once, the others' servers give up and the winner's answers.
            exited = server.returncode is not None
            if _answers(state_dir):
                return
            log.seek(first_line)
            said = log.read().decode(errors="replace").strip()
            failed = any(line.startswith("sidework:") and "already uses" not in line for line in said.splitlines())
            if (exited and (failed or "already uses" not in said)) or time.monotonic() > deadline:
                raise UnavailableError(f"the server did not start: {said}")
            time.sleep(0.005)
