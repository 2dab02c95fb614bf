"""Runs the real binary through faults, and checks its promises. See docs/faults.md."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path

import jobs
import planted
import report
import scenes
import stage
from audit import audit
from cluster import Cluster
from deployment import Deployment
from single import Single
from trial import Size, Trial

PARTS = ["sqlite", "postgres", "planted", "cluster", "scenes"]
TITLES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "cluster": "Cluster"}
SHORT = Size(tasks=800, faults=32)
LONG = Size(tasks=100_000, faults=1_000, sessions=32, mix=jobs.mix(cheap_share=0.95))
CLUSTER = Size(tasks=600, faults=20)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/faults/run", description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","), help=f"some of {','.join(PARTS)}")
    parser.add_argument("--long", action="store_true", help="1,000 faults and 100,000 tasks on each store")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=int, help="at least this many in each run")
    parser.add_argument("--faults", type=int, help="at least this many in each run")
    parser.add_argument("--scene", default="", help="only the scenes with this in their names")
    # From `run`: this process is root, in mount, network and pid namespaces of its own.
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.only = options.only or (["scenes"] if options.scene else PARTS[:2] if options.long else PARTS)
    if unknown := set(options.only) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    return options


class Suite:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.binary = options.binary.resolve()
        self.scratch = scratch
        self.columns: dict[str, report.Figures] = {}

    async def run(self, part: str) -> bool:
        folder = self.scratch / part
        if part == "planted":
            plants = enumerate(planted.PLANTS)
            seed = self.options.seed
            return all([await planted.is_caught(plant, self.binary, folder / str(n), seed) for n, plant in plants])
        if part in ("sqlite", "postgres"):
            server = Single(self.binary, folder, part, may_mount=self.options.private)
            return await self.trial(part, server, LONG if self.options.long else SHORT)
        if not self.options.private:
            print("skipped: it needs root and network namespaces")
            return True
        if part == "cluster":
            return await self.trial(part, Cluster(self.binary, folder), CLUSTER)
        return await stage.perform(Cluster(self.binary, folder), scenes.SCENES, self.options.scene)

    async def trial(self, part: str, deployment: Deployment, size: Size) -> bool:
        size.tasks, size.faults = self.options.tasks or size.tasks, self.options.faults or size.faults
        began = time.monotonic()
        try:
            async with deployment:
                trial = Trial(deployment, size, self.options.seed)
                await trial.run()
                print(f"{trial.tasks:,} tasks in {time.monotonic() - began:.0f} s; reading them back")
                await asyncio.wait_for(audit(deployment, trial.hosts), size.patience + size.tasks / 100)
        except BaseException:
            deployment.history.save(deployment.folder / "history.jsonl")
            raise
        violations = report.judge(deployment)
        self.columns[TITLES[part]] = report.figures(deployment, violations, time.monotonic() - began)
        return not violations


async def main() -> int:
    options, began = parse_options(), time.monotonic()
    scratch = Path(tempfile.mkdtemp(prefix="faults.")).resolve()
    # PostgreSQL runs as its own user.
    scratch.chmod(0o711)
    suite, failed = Suite(options, scratch), []
    try:
        for part in options.only:
            print(f"== {part}, seed {options.seed} (at {time.monotonic() - began:.0f} s)")
            failed.append(part)
            if await suite.run(part):
                failed.pop()
    finally:
        if failed:
            print(f"== FAILED: {', '.join(failed)}; the logs and histories are in {scratch}")
        else:
            print(f"== passed (at {time.monotonic() - began:.0f} s)")
            shutil.rmtree(scratch)
    if suite.columns:
        print(f"\n{report.table(suite.columns)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
