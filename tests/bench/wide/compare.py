"""Times each feature through each interface, on both stores, at a usual size and at ten times that."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from random import Random

import model
import servers
from cli_host import CliHost
from features import FEATURES, Feature, Trial
from host import Host, NotOffered
from mcp_host import McpHost
from python_host import AsyncioHost, PythonHost
from sidework import Client, v1
from table import figure, print_table
from typescript_host import TypeScriptHost

HOSTS: dict[str, Callable[[str], Host]] = {
    "Python": PythonHost,
    "asyncio": AsyncioHost,
    "TypeScript": TypeScriptHost,
    "CLI": CliHost,
    "MCP": McpHost,
}
MOST_TRIALS = 9
SECONDS_FOR_TRIALS = 0.3
LEGEND = """\
Median milliseconds at the size given, then how many times longer ten times that size takes.
`!` marks a time that grew over half again as fast as its job, and `-` what an interface does not offer.
"""


def median_seconds(feature: Feature, host: Host, helper: Client, size: int) -> float:
    times: list[float] = []
    deadline = time.monotonic() + SECONDS_FOR_TRIALS
    while not times or (len(times) < MOST_TRIALS and time.monotonic() < deadline):
        trial = Trial(host, helper, size, Random(f"{feature.title} {size} {len(times)}"))
        feature.trial(trial)
        times.append(trial.seconds)
        dismiss_notifications(helper)
    return statistics.median(times)


def dismiss_notifications(helper: Client) -> None:
    """One trial's endings must not burden the next."""
    while waiting := helper.call(helper.sessions.ListNotifications, v1.ListNotificationsRequest()).notifications:
        helper.call(helper.sessions.AckNotifications, v1.AckNotificationsRequest(ids=[item.id for item in waiting]))


def cell(feature: Feature, host: Host, helper: Client) -> str:
    try:
        usual, large = (median_seconds(feature, host, helper, size) for size in (feature.size, 10 * feature.size))
    except NotOffered:
        return "-"
    return f"{figure(1000 * usual)} x{large / usual:.1f}{'!' * (large / usual > 1.5 * feature.growth)}"


def column(name: str, features: list[Feature]) -> list[str]:
    with closing(HOSTS[name](name)) as host, Client.connect(session_id=name, program=None) as helper:
        host.run("true")
        return [name, *(cell(feature, host, helper) for feature in features)]


def main() -> None:
    words = sys.argv[1:] or [""]
    features = [feature for feature in FEATURES if any(word in feature.title for word in words)]
    if not features:
        sys.exit(f"no feature is called {' or '.join(words)}")
    work = Path.cwd()
    (work / "workspace").mkdir()
    os.chdir("workspace")
    print(LEGEND)
    with model.serve() as base_url:
        for store, settings in {
            "SQLite": {},
            "PostgreSQL": {"SIDEWORK_STORE_URL": servers.new_database("wide")},
        }.items():
            os.environ["SIDEWORK_STATE_DIR"] = str(work / store)
            with servers.serve(work / store, settings | servers.provider_settings(base_url)):
                titles = [store, *(feature.title.format(feature.size) for feature in features)]
                columns = [column(name, features) for name in HOSTS]
            print_table([list(row) for row in zip(titles, *columns, strict=True)])


if __name__ == "__main__":
    main()
