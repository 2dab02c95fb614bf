"""The services apart on loopback, with PostgreSQL, mutual TLS between them and TLS for the clients."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import servers
from sidework import Client, v1


class Cluster(NamedTuple):
    addresses: list[str]
    """The coordinators' public ones."""
    ca: Path
    token: str
    pids: dict[str, list[int]]
    """By service."""


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{free.getsockname()[1]}" for free in sockets]


def _sees_runners(state: Path, count: int) -> bool:
    with Client.connect(state_dir=state, program=None) as owner:
        runners = owner.call(owner.admin.ListRunners, v1.ListRunnersRequest()).runners
    return sum(runner.state == v1.RUNNER_STATE_CONNECTED for runner in runners) == count


@contextmanager
def cluster(folder: Path, coordinators: int, runners: int, base_url: str) -> Iterator[Cluster]:
    """It has one subagent service. The current folder is the runners' workspace."""
    certs = folder / "certs"
    subprocess.run(["sidework", "certs", certs], check=True, stdout=subprocess.DEVNULL)
    store = {"SIDEWORK_STORE_URL": servers.new_database(folder.name)}
    free = _free_addresses(2 * coordinators + runners + 1)
    subagent, public, internal = free.pop(), free[:coordinators], free[coordinators : 2 * coordinators]
    joining = {"SIDEWORK_CLUSTER_COORDINATORS": ",".join(internal)}
    pids: dict[str, list[int]] = {"coordinator": [], "runner": [], "subagent": []}

    with ExitStack() as running:

        def start(service: str, settings: dict[str, str]) -> Path:
            state = folder / f"{service}-{len(pids[service])}"
            credentials = {"SIDEWORK_CLUSTER_CREDENTIALS": str(certs / service.replace("runner", "runner-local"))}
            pids[service].append(running.enter_context(servers.serve(state, settings | credentials, service)))
            return state

        coordinating = store | {
            "SIDEWORK_SERVER_TLS_CERT": str(certs / "public/tls.crt"),
            "SIDEWORK_SERVER_TLS_KEY": str(certs / "public/tls.key"),
            "SIDEWORK_CLUSTER_SUBAGENTS": subagent,
        }
        states = [
            start("coordinator", coordinating | {"SIDEWORK_LISTEN": outer, "SIDEWORK_CLUSTER_LISTEN": inner})
            for outer, inner in zip(public, internal, strict=True)
        ]
        for address in free[2 * coordinators :]:
            start("runner", joining | {"SIDEWORK_RUNNER_LISTEN": address})
        listening = {"SIDEWORK_SUBAGENTS_LISTEN": subagent}
        start("subagent", joining | store | listening | servers.provider_settings(base_url))
        for state in states:
            servers.until(partial(_sees_runners, state, runners), "the runners to join")
        with Client.connect(state_dir=states[0], program=None) as owner:
            token = owner.call(owner.admin.IssueToken, v1.IssueTokenRequest(role=v1.ROLE_HOST)).secret
        yield Cluster(public, certs / "ca.crt", token, pids)
