"""The workload: each job plans a task or a tree of them, and sees it through."""

import asyncio
import json
from random import Random
from typing import Any

import workspace
from history import Accepted, Ending, Planned
from host import Host, span
from provider import Json, Script, mark
from sidework import v1
from waiting import until
from workspace import Command

COMPLETED = Ending("completed")
STOPPED = Ending("killed", stopped_by="host")
STOPPED_WITH_PARENT = Ending("killed", stopped_by="parent")
TIMED_OUT = Ending("timed_out", stopped_by="deadline")
OPTIONS = [{"label": "this", "description": "One"}, {"label": "that", "description": "The other"}]
WORKFLOW = """export const meta = { name: 'fan', description: 'Several agents at once, then one more' }
const ask = async name => (await agent(name, { label: name })).split('\\n')[0]
const first = await parallel(args.slice(0, -1).map(name => () => ask(name)))
return [...first, await ask(args.at(-1))].join(' ')
"""

ToolCall = tuple[str, Json]


def exited(code: int) -> Ending:
    return Ending("failed" if code else "completed", code)


def bash(name: str, command: Command, background: bool = False) -> ToolCall:
    return "Bash", {"command": command.line, "description": name, "run_in_background": background}


def delegate(name: str, background: bool) -> ToolCall:
    return "Agent", {"prompt": name, "description": name, "run_in_background": background}


def answers(name: str, answer: str) -> str:
    return json.dumps({"answers": {name: answer}}, separators=(",", ":"))


class Job:
    def __init__(self, host: Host, name: str, random: Random) -> None:
        self.host = host
        self.name = name
        self.random = random
        self.tasks = 0
        """How many it is sure to make."""

    def plan(self, name: str, ending: Ending, output: str | None, **leeway: Any) -> None:
        self.host.history.append(plan := Planned(name, ending, output, **leeway))
        self.tasks += not plan.optional

    def coin(self) -> bool:
        return self.random.random() < 0.5

    async def collect(self, task: v1.Task) -> None:
        await (self.host.notified(task) if self.coin() else self.host.wait(task))

    def plan_brief(self, name: str) -> Command:
        code = self.random.choice([0, 0, 1, 42])
        command = workspace.brief(name, code)
        self.plan(name, exited(code), command.output)
        return command

    def plan_wordy(self) -> Json:
        code = self.random.randrange(3)
        command = workspace.wordy(self.name, code, self.random.choice([20, 300, 300, 300, 12_000]))
        self.plan(self.name, exited(code), command.output)
        return {"command": command.line}

    def plan_lingering(self, name: str, ending: Ending, **leeway: Any) -> Command:
        command = workspace.lingering(name, stubborn=self.random.random() < 0.3)
        self.plan(name, ending, command.output, **leeway)
        return command

    async def foreground(self) -> None:
        await self.host.run(self.name, process={"argv": ["sh", "-c", self.plan_brief(self.name).line]})

    async def background(self) -> None:
        process = {"argv": ["sh", "-c", self.plan_brief(self.name).line]}
        await self.collect(await self.host.start(self.name, process=process))

    async def repeated(self) -> None:
        process = {"command": self.plan_brief(self.name).line}
        first, _ = await asyncio.gather(*(self.host.start(self.name, process=process) for _ in range(2)))
        await self.collect(first)

    async def streamed(self) -> None:
        await self.host.run_streaming(self.name, process=self.plan_wordy())

    async def followed(self) -> None:
        task = await self.host.start(self.name, process=self.plan_wordy())
        await self.host.follow(task)
        await self.collect(task)

    async def detached(self) -> None:
        await self.host.run(self.name, process=self.plan_wordy(), detach_after=span(self.random.uniform(0.01, 0.06)))

    async def abandoned(self) -> None:
        command = workspace.gated(self.name, 5)
        self.plan(self.name, exited(5), command.output)
        with self.host.workspace.gate(self.name):
            task = await self.host.abandon(self.name, process={"command": command.line})
            await until(lambda: self.host.get(task), lambda task: task.background)
        await self.host.notified(task)

    async def stopped(self) -> None:
        early, quiet = self.coin(), self.coin()
        command = self.plan_lingering(self.name, STOPPED, early=early)
        task = await self.host.start(self.name, process={"command": command.line})
        if not early:
            await self.host.printed(task)
        ended = await self.host.stop(task, suppress_notification=quiet)
        await self.host.probe(self.name, [self.name], [])
        if quiet:
            self.host.record_handover(ended)
        else:
            await self.collect(task)

    async def timed_out(self) -> None:
        command = self.plan_lingering(self.name, TIMED_OUT, early=True)
        await self.host.run(self.name, process={"command": command.line}, timeout=span(self.random.uniform(0.01, 0.2)))
        await self.host.probe(self.name, [self.name], [])

    async def question(self) -> None:
        host, name = self.host, self.name
        fate, label = self.random.choice(["answer", "answer", "dismiss", "stop", "expire"]), self.random.choice(OPTIONS)
        ending = {"stop": STOPPED, "expire": TIMED_OUT}.get(fate, COMPLETED)
        self.plan(name, ending, answers(name, label["label"]) if fate == "answer" else None)
        timeout = span(0.05 if fate == "expire" else 0)
        task = await host.start(name, question={"items": [{"question": name, "options": OPTIONS}]}, timeout=timeout)
        response = {"task_id": task.task_id, "request_id": f"respond {name}"}
        if fate == "answer":
            await host.call("AnswerQuestion", answers=[{"labels": [label["label"]]}], **response)
        elif fate == "dismiss":
            await host.call("DismissQuestion", **response)
        elif fate == "stop":
            await host.stop(task)
        await self.collect(task)

    def script_worker(self, name: str, children: int = 0) -> tuple[str, ...]:
        """Scripts an agent that runs a command and has a line of children. Returns what it must hear."""
        command, child, background = f"{name}.c", f"{name}.a", self.coin()
        calls = [bash(command, self.plan_brief(command), background), *[("WaitFor", {"timeout": 600})] * background]
        if children:
            self.plan_worker(child, children - 1)
            calls.append(delegate(child, self.coin()))
        self.host.provider.scripts[name] = Script(calls)
        return (command, child) if children else (command,)

    def plan_worker(self, name: str, children: int = 0) -> None:
        self.plan(name, COMPLETED, mark(name), hears=self.script_worker(name, children))

    async def agent(self) -> None:
        self.plan_worker(self.name, self.random.randrange(3))
        if self.coin():
            await self.host.run(self.name, agent={"prompt": self.name})
        else:
            await self.collect(await self.host.start(self.name, agent={"prompt": self.name}))

    async def messaged_agent(self) -> None:
        """The message reaches the first turn or begins a second, as the race falls."""
        host, name, message = self.host, self.name, f"{self.name}.m"
        hears = self.script_worker(name)
        first = await host.start(name, agent={"prompt": name})
        if self.coin():
            await host.peek(first)
        sent = await host.call("SendMessage", agent_id=first.agent.agent_id, message=mark(message), request_id=message)
        if sent.task.task_id == first.task_id:
            self.plan(name, COMPLETED, mark(name), hears=(*hears, message))
        else:
            self.plan(name, COMPLETED, mark(name), hears=hears)
            self.plan(message, COMPLETED, mark(name), hears=(*hears, message))
            host.history.append(Accepted(message, sent.task.task_id))
            await self.collect(sent.task)
        await self.collect(first)

    async def asking_agent(self) -> None:
        host, name, question = self.host, self.name, f"{self.name}.q"
        item = {"question": question, "header": "Which", "options": OPTIONS}
        host.provider.scripts[name] = Script([("AskUserQuestion", {"questions": [item]})])
        self.plan(name, COMPLETED, mark(name), hears=(question,))
        self.plan(question, COMPLETED, answers(question, mark(question)))
        task = await host.start(name, agent={"prompt": name})
        (asked,) = (await until(lambda: host.call("ListQuestions"), lambda listed: listed.questions)).questions
        await host.call(
            "AnswerQuestion", task_id=asked.task_id, answers=[{"text": mark(question)}], request_id=question
        )
        await self.collect(task)

    def script_stuck(self, name: str, then: list[ToolCall], optional: bool) -> Script:
        """Scripts an agent that leaves a command running, makes more calls and waits on its model for ever."""
        command = self.plan_lingering(f"{name}.c", STOPPED_WITH_PARENT, early=True, optional=optional)
        script = Script([bash(f"{name}.c", command, background=True), *then], answer=asyncio.Event())
        self.host.provider.scripts[name] = script
        return script

    async def stopped_agent(self) -> None:
        host, name, child = self.host, self.name, f"{self.name}.a"
        by_deadline = self.random.random() < 0.3
        self.plan(name, TIMED_OUT if by_deadline else STOPPED, None)
        self.plan(child, STOPPED_WITH_PARENT, None, optional=by_deadline)
        self.script_stuck(name, [delegate(child, self.coin())], by_deadline)
        deepest = self.script_stuck(child, [], by_deadline)
        timeout = span(self.random.uniform(0.02, 0.5) if by_deadline else 0)
        task = await host.start(name, agent={"prompt": name}, timeout=timeout)
        if by_deadline:
            await host.peek(task)
        else:
            await deepest.stalled.wait()
            await host.stop(task)
        await host.probe(name, [f"{name}.c", f"{child}.c"], [name, child])
        await self.collect(task)

    async def start_workflow(self, agents: list[str]) -> v1.Task:
        return await self.host.start(self.name, workflow={"script": WORKFLOW, "args_json": json.dumps(agents)})

    async def workflow(self) -> None:
        agents = [f"{self.name}.w{index}" for index in range(self.random.randint(2, 4))]
        self.plan(self.name, COMPLETED, json.dumps(" ".join(map(mark, agents))))
        for agent in agents:
            self.plan_worker(agent)
        await self.collect(await self.start_workflow(agents))

    async def stopped_workflow(self) -> None:
        agents = [f"{self.name}.w{index}" for index in range(2)]
        self.plan(self.name, STOPPED, None)
        for agent in agents:
            self.plan(agent, STOPPED_WITH_PARENT, None)
        scripts = [self.script_stuck(agent, [], optional=False) for agent in agents]
        task = await self.start_workflow([*agents, "unreached"])
        for script in scripts:
            await script.stalled.wait()
        await self.host.stop(task)
        await self.host.probe(self.name, [f"{agent}.c" for agent in agents], agents)
        await self.collect(task)


CHEAP = {Job.foreground: 16, Job.background: 4}
COSTLY = {
    Job.repeated: 2,
    Job.streamed: 2,
    Job.followed: 2,
    Job.detached: 2,
    Job.abandoned: 1,
    Job.stopped: 3,
    Job.timed_out: 2,
    Job.question: 4,
    Job.agent: 2,
    Job.messaged_agent: 1,
    Job.asking_agent: 1,
    Job.stopped_agent: 1,
    Job.workflow: 1,
    Job.stopped_workflow: 0.5,
}


def mix(cheap_share: float) -> dict:
    """The weight of each sort of job, where that share of them are one short command."""
    shares = [(CHEAP, cheap_share), (COSTLY, 1 - cheap_share)]
    return {sort: share * weight / sum(group.values()) for group, share in shares for sort, weight in group.items()}
