"""The processes under measurement: sidework's, and the PostgreSQL server that `.ci/with-postgres` provides."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

POSTGRES = os.environ["SIDEWORK_TEST_POSTGRES"]


def sql(statement: str, url: str = POSTGRES) -> str:
    return subprocess.check_output(["psql", "-XAtq", "-c", statement, url], text=True).strip()


def new_database(name: str) -> str:
    """Gives its URL. The tests' server does not sync, so this turns that on."""
    sql("ALTER SYSTEM SET fsync = on")
    sql("SELECT pg_reload_conf()")
    until(lambda: sql("SHOW fsync") == "on", "PostgreSQL to sync")
    sql(f"CREATE DATABASE {name}")
    return f"{POSTGRES.rpartition('/')[0]}/{name}"


def until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)


def provider_settings(base_url: str) -> dict[str, str]:
    return {"OPENAI_BASE_URL": base_url, "OPENAI_MODEL": "scripted"}


@contextmanager
def serve(state: Path, settings: dict[str, str], *service: str) -> Iterator[int]:
    """Gives the pid of a server, or of one service, whose socket is open."""
    env = os.environ | {"SIDEWORK_STATE_DIR": str(state), "SIDEWORK_LISTEN": "none", "SIDEWORK_LOG": "error"} | settings
    with subprocess.Popen(["sidework", "serve", *service], env=env, stdin=subprocess.DEVNULL) as process:
        try:
            socket = "*.sock" if service else "sidework.sock"
            until(lambda: any(state.glob(socket)) or process.poll() is not None, f"a socket in {state}")
            if process.returncode is not None:
                raise RuntimeError(f"the server in {state} exited with code {process.returncode}")
            yield process.pid
        finally:
            process.terminate()
