"""Machines as network namespaces on one bridge. The caller is in a private namespace, and is the bridge's own host."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from processes import execute

BRIDGE = "bridge0"
HOST = "10.77.0.1"


async def ip(line: str) -> None:
    await execute("ip", *line.split())


class Network:
    def __init__(self, machines: list[str]) -> None:
        self.addresses = {machine: f"10.77.0.{number}" for number, machine in enumerate(machines, 10)}

    async def create(self) -> None:
        # Without an address of its own a bridge borrows a port's, and changes it when that port leaves.
        await ip(f"link add {BRIDGE} address 02:00:00:00:00:01 up type bridge")
        await ip(f"address add {HOST}/24 dev {BRIDGE}")
        for machine, address in self.addresses.items():
            await ip(f"netns add {machine}")
            await ip(f"link add to-{machine} master {BRIDGE} up type veth peer name eth0 netns {machine}")
            await ip(f"-n {machine} address add {address}/24 dev eth0")
            await ip(f"-n {machine} link set eth0 up")
            await ip(f"-n {machine} link set lo up")

    async def remove(self) -> None:
        for machine in self.addresses:
            await ip(f"link delete to-{machine}")
            await ip(f"netns delete {machine}")
        await ip(f"link delete {BRIDGE}")

    def enter(self, machine: str) -> tuple[str, ...]:
        return "nsenter", f"--net=/run/netns/{machine}"

    @asynccontextmanager
    async def partition(self, machine: str) -> AsyncIterator[None]:
        """Its packets vanish both ways, and neither side is told."""
        await ip(f"link set to-{machine} nomaster")
        try:
            yield
        finally:
            await ip(f"link set to-{machine} master {BRIDGE}")
