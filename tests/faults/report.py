"""Says what a run broke, and gives its figures as a Markdown table."""

from collections import Counter

from checker import Violation, check, has_gaps
from deployment import Deployment
from history import Fault, Finished, Probed, Read, Stored

Figures = dict[str, str]

KINDS = {"process": "Commands", "question": "Questions", "agent": "Agent turns", "workflow": "Workflows"}
SHOWN_OF_EACH_SORT = 5


def judge(deployment: Deployment) -> list[Violation]:
    """Prints the first violations of each sort, and saves a history that has any."""
    violations, shown = check(deployment.history), Counter()
    for sort, detail in violations:
        shown[sort] += 1
        if shown[sort] <= SHOWN_OF_EACH_SORT:
            print(f"VIOLATION, {sort}: {detail}")
    if violations:
        deployment.history.save(deployment.folder / "history.jsonl")
    return violations


def figures(deployment: Deployment, violations: list[Violation], seconds: float) -> Figures:
    history = deployment.history
    kinds = Counter(task.kind for task in history.of(Stored))
    faults = Counter(fault.name.split()[0].rstrip(":") for fault in history.of(Fault))
    counts = {
        "Tasks": kinds.total(),
        **{f"… {title.lower()}": kinds[kind] for kind, title in KINDS.items()},
        "Faults": faults.total(),
        "… kills": faults["kill"],
        "… freezes": faults["freeze"],
        "… cuts of the host's connections": faults["cut"],
        "… full disks": faults["fill"],
        "… spells of provider failure": faults["provider"],
        "… partitions": faults["partition"],
        "… database restarts": faults["database"],
        "Model requests that failed": deployment.provider.failed.total(),
        "Stops checked for survivors": len(history.of(Probed)),
        "Logs with a counted gap from a full disk": len({read.task_id for read in history.of(Read) if has_gaps(read)}),
    }
    return {
        **{title: f"{count:,}" for title, count in counts.items()},
        "Slowest job": f"{max((job.seconds for job in history.of(Finished)), default=0):.1f} s",
        "Time": f"{seconds:.0f} s",
        "Violations": f"{len(violations):,}",
    }


def table(columns: dict[str, Figures]) -> str:
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    for title in next(iter(columns.values())):
        cells = [column[title] for column in columns.values()]
        if set(cells) != {"0"} or title == "Violations":
            rows.append([title, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
