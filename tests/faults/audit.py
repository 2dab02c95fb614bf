"""After the last job: adds to the history what the server, the workspace and the machine now show."""

import asyncio
import re
from collections.abc import AsyncIterator

import processes
from deployment import Deployment
from history import Broke, Ending, Left, Ran, Searched, Stored
from host import Host, is_running
from provider import KEY
from sidework import v1

CRASH = re.compile(r".*(?:panicked|SIGSEGV|SIGABRT|SIGBUS).*")


async def audit(deployment: Deployment, hosts: list[Host]) -> None:
    history, workspace = deployment.history, deployment.workspace
    await asyncio.gather(*map(audit_session, hosts))
    history += (Broke(f"a tool call of {name} was refused: {why}") for name, why in deployment.provider.refusals)
    history += map(Ran, workspace.runs())
    history += (Left(f"the process `{processes.title(pid)}`") for pid in processes.working_in(workspace.path))
    history.append(Searched("the environment of a command", KEY.encode() in workspace.environments()))
    for pid in deployment.keyless():
        history.append(Searched(f"the process `{processes.title(pid)}`", processes.holds(pid, KEY.encode())))
    for log in deployment.logs.iterdir():
        text = log.read_text(errors="replace")
        history.append(Searched(log.name, KEY in text))
        history += (Broke(f"{log.name}: {line}") for line in CRASH.findall(text))


async def audit_session(host: Host) -> None:
    await host.list_notifications()
    async for task in listed(host):
        host.history.append(Left(f"the task {task.description} ({task.task_id})"))
    async for task in listed(host, active_only=False, include_foreground=True):
        began, ended = (moment.ToMilliseconds() / 1000 for moment in (task.started_at, task.ended_at))
        facts = (task.kind, task.owner, Ending.of(task), task.stop_reason, task.background, began, ended)
        host.history.append(Stored(task.task_id, task.description, *facts))
        if not is_running(task):
            await host.read(task.task_id)


async def listed(host: Host, **fields: bool) -> AsyncIterator[v1.Task]:
    token = ""
    while True:
        page = await host.call("ListTasks", limit=100, page_token=token, **fields)
        for task in page.tasks:
            yield task
        if not (token := page.next_page_token):
            return
