"""Two coordinators, two subagent services and three runners on PostgreSQL, and the faults that befall them."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path

import network
import processes
from client import Client
from deployment import Deployment, Faults
from network import Network
from postgres import Postgres
from processes import Daemon, execute
from sidework import v1
from waiting import until

COORDINATORS, WORKERS, RUNNERS = ["c1", "c2"], ["s1", "s2"], ["r1", "r2", "r3"]
ROLES = {"coordinator": COORDINATORS, "subagent": WORKERS, "runner": RUNNERS}
NODES = [*COORDINATORS, *WORKERS, *RUNNERS]
PUBLIC_PORT = 7433
PING, LEASE = 1, 3
# One that nobody notices, and one that outlasts the pings and the lease.
OUTAGES = [0.3, LEASE + 1.5]

Outage = Callable[[str], AbstractAsyncContextManager]


class Cluster(Deployment):
    def __init__(self, binary: Path, folder: Path) -> None:
        super().__init__(binary, folder)
        self.network = Network(["db", *NODES])
        self.certificates = folder / "certificates"
        address = (self.network.addresses["db"], 5432)
        self.database = Postgres(folder / "postgres", address, self.logs / "postgres.log", self.network.enter("db"))
        self.nodes: dict[str, Daemon] = {}
        self.busy = {name: asyncio.Lock() for name in self.network.addresses}
        self.late: list[str] = []
        """Runners that are not started with the rest."""

    async def set_up(self) -> None:
        await self.network.create()
        self.undo.push_async_callback(self.network.remove)
        self.undo.push_async_callback(self.database.stop)
        await self.database.create()
        hosts = [f"--host={self.network.addresses[name]}" for name in COORDINATORS]
        await execute(self.binary, "certs", self.certificates, *hosts, env=self.env)
        provider = await self.start_provider(network.HOST)
        self.undo.callback(self.kill_remains)
        for role, names in ROLES.items():
            for name in names:
                env = self.env | self.settings(role, name) | (provider if role == "subagent" else {})
                argv = [*self.network.enter(name), self.binary, "serve", role]
                self.nodes[name] = Daemon(argv, env, self.folder, self.logs / f"{name}.log", self.history)
                self.undo.push_async_callback(self.nodes[name].kill)
        await self.start(*(name for name in NODES if name not in self.late))
        self.token = await self.issue_token("host")
        self.client = self.connect(COORDINATORS, self.token)
        operator = await self.issue_token("operator")
        self.operators = {name: self.connect([name], operator) for name in COORDINATORS}
        await self.recovered()

    def settings(self, role: str, name: str) -> dict[str, str]:
        def addresses(names: list[str], port: int) -> str:
            return ",".join(f"{self.network.addresses[name]}:{port}" for name in names)

        common = {
            "STATE_DIR": self.folder / name,
            "CLUSTER_CREDENTIALS": self.certificates / ("runner-local" if role == "runner" else role),
            "CLUSTER_PING": f"{PING}s",
        }
        own = {
            "coordinator": {
                "STORE_URL": self.database.url(),
                "SERVER_LISTEN": f"0.0.0.0:{PUBLIC_PORT}",
                "SERVER_TLS_CERT": self.certificates / "public/tls.crt",
                "SERVER_TLS_KEY": self.certificates / "public/tls.key",
                "CLUSTER_LISTEN": "0.0.0.0:7434",
                "CLUSTER_SUBAGENTS": addresses(WORKERS, 7436),
                "CLUSTER_LEASE": f"{LEASE}s",
            },
            "subagent": {"STORE_URL": self.database.url(), "CLUSTER_COORDINATORS": addresses(COORDINATORS, 7434)},
            "runner": {
                "CLUSTER_COORDINATORS": addresses(COORDINATORS, 7434),
                "RUNNER_LABELS": f"name={name},size={'small' if name == 'r1' else 'large'}",
            },
        }
        # A command inherits MACHINE, and so can say where it really ran.
        return {"MACHINE": name} | {f"SIDEWORK_{key}": str(value) for key, value in (common | own[role]).items()}

    async def sidework(self, name: str, *arguments: object) -> str:
        """Runs the CLI beside a service."""
        env = self.env | {"SIDEWORK_STATE_DIR": self.nodes[name].env["SIDEWORK_STATE_DIR"]}
        return (await execute(*self.network.enter(name), self.binary, *arguments, env=env)).strip()

    async def issue_token(self, role: str) -> str:
        return await self.sidework("c1", "token", "issue", "--role", role)

    def connect(self, coordinators: list[str], token: str) -> Client:
        addresses = [(self.network.addresses[name], PUBLIC_PORT) for name in coordinators]
        client = Client(addresses, token, (self.certificates / "ca.crt").read_bytes())
        self.undo.push_async_callback(client.close)
        return client

    async def start(self, *names: str) -> None:
        """Returns once they are serving."""
        for name in names:
            await self.nodes[name].start()
        await self.serving(*names)

    async def serving(self, *names: str) -> None:
        for name in names:
            await until(partial(self.sickness, name), lambda sickness: not sickness)

    async def sickness(self, name: str) -> str:
        try:
            await self.sidework(name, "health")
        except ChildProcessError as error:
            return str(error)
        return ""

    async def runners(self, through: str = "c1") -> dict[str, v1.Runner]:
        listed = await self.operators[through].call("ListRunners")
        return {runner.labels["name"]: runner for runner in listed.runners}

    async def connected(self, *names: str) -> None:
        """Waits until every coordinator reaches these runners."""

        def all_there(runners: dict[str, v1.Runner]) -> bool:
            return all(name in runners and runners[name].state == v1.RUNNER_STATE_CONNECTED for name in names)

        for coordinator in COORDINATORS:
            await until(partial(self.runners, coordinator), all_there)

    async def recovered(self) -> None:
        """Waits until all that has been started is at work."""
        started = [name for name, node in self.nodes.items() if node.process]
        await self.serving(*started)
        await self.connected(*(name for name in started if name in RUNNERS))

    async def reconfigure(self, names: list[str], **variables: str) -> None:
        for name in names:
            async with self.dead(name):
                self.nodes[name].env |= variables
        await self.recovered()

    async def back_up_and_restore(self) -> None:
        """Backs up while running, loses every process, state folder and table, and starts again from the copy."""
        backup = self.folder / "backup"
        backup.mkdir()
        await self.database.run("pg_dump", "--format=custom", "--file=dump", self.database.url())
        for name in NODES:
            await self.sidework(name, "backup", backup / name)
        for node in self.nodes.values():
            await node.kill()
        self.kill_remains()
        maintenance = f"--maintenance-db={self.database.url('template1')}"
        await self.database.run("dropdb", maintenance, "--force", "postgres")
        await self.database.run("createdb", maintenance, "postgres")
        await self.database.run("pg_restore", f"--dbname={self.database.url()}", "dump")
        for name in NODES:
            shutil.rmtree(self.folder / name)
            await self.sidework(name, "restore", backup / name)
        await self.start(*NODES)
        await self.recovered()

    def keyless(self) -> list[int]:
        return [self.nodes[name].pid for name in [*COORDINATORS, *RUNNERS]] + self.keepers()

    @asynccontextmanager
    async def dead(self, name: str) -> AsyncIterator[None]:
        await self.nodes[name].kill()
        try:
            yield
        finally:
            await self.nodes[name].start()

    @asynccontextmanager
    async def frozen(self, name: str) -> AsyncIterator[None]:
        with processes.frozen([self.nodes[name].pid]):
            yield

    @asynccontextmanager
    async def database_down(self, mode: str) -> AsyncIterator[None]:
        await self.database.stop(mode)
        try:
            yield
        finally:
            await self.database.start()

    def faults(self) -> Faults:
        def on_one(outage: Outage, names: list[str]) -> Callable:
            return lambda random: self.suffer(outage, random.choice(names), random.choice(OUTAGES))

        def on_database(mode: str) -> Callable:
            return lambda random: self.suffer(lambda _: self.database_down(mode), "db", random.uniform(0, 1))

        return {
            **super().faults(),
            **{f"kill a {role}": (3, on_one(self.dead, names)) for role, names in ROLES.items()},
            **{f"freeze a {role}": (2, on_one(self.frozen, names)) for role, names in ROLES.items()},
            "kill both coordinators": (
                1,
                lambda _: asyncio.gather(*(self.suffer(self.dead, n, 0) for n in COORDINATORS)),
            ),
            "partition a runner": (3, on_one(self.network.partition, RUNNERS)),
            "partition a subagent service": (1, on_one(self.network.partition, WORKERS)),
            "database: restart": (3, on_database("fast")),
            "database: crash": (3, on_database("immediate")),
        }

    async def suffer(self, outage: Outage, name: str, seconds: float) -> None:
        async with self.busy[name], outage(name):
            await asyncio.sleep(seconds)
