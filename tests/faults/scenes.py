"""What a cluster must do, one rule to a scene. Each task's plan is checked too, when all have been played."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import aclosing
from functools import partial

import grpc

import workspace
from client import Refused
from cluster import COORDINATORS, LEASE, PING, RUNNERS
from history import Accepted, Ending
from host import Host, is_running, span
from jobs import COMPLETED, OPTIONS, STOPPED, TIMED_OUT, WORKFLOW, answers, bash, exited
from provider import Script, dictate, mark
from sidework import v1
from stage import Stage
from waiting import until

LOST = Ending("lost")
LOST_AFTER = 5


async def refusal(call: Awaitable) -> str:
    try:
        reply = await call
    except Refused as refused:
        return refused.reason
    raise AssertionError(f"it was not refused: {reply}")


async def stop_all(host: Host, tasks: list[v1.Task]) -> None:
    for task in tasks:
        await host.stop(task)
        await host.notified(task)


async def asker(stage: Stage, script: Script, worker: str) -> asyncio.StreamWriter:
    """Waits until this subagent service has a stalled request for the script."""
    address = stage.cluster.network.addresses[worker]
    (request,) = await until(lambda: [r for r in script.open_requests if r.get_extra_info("peername")[0] == address])
    return request


async def a_runner_joins_late(stage: Stage) -> None:
    cluster, host = stage.cluster, await stage.host()
    assert sorted(await cluster.runners()) == ["r1", "r2"]
    earlier = await stage.linger(host, STOPPED)
    assert await refusal(stage.host(name="r3")) == "NO_RUNNER"

    await cluster.start("r3")
    await cluster.connected("r3")
    assert [await stage.where(await stage.host(name, name="r3")) for name in COORDINATORS] == ["r3", "r3"]
    assert is_running(await host.get(earlier))
    await stop_all(host, [earlier])


async def a_session_goes_to_the_least_loaded_match_and_stays(stage: Stage) -> None:
    hosts = [await stage.host(name) for name in COORDINATORS * 3]
    homes = [await stage.where(host) for host in hosts]
    assert Counter(homes) == dict.fromkeys(RUNNERS, 2), homes

    crowded, other = (host for host, home in zip(hosts, homes, strict=True) if home == "r2")
    load = [await stage.linger(crowded, STOPPED) for _ in range(3)]
    assert [await stage.where(await stage.host(name, size="large")) for name in COORDINATORS] == ["r3", "r3"]
    assert await stage.where(await stage.host()) == "r1"
    assert await stage.where(await stage.host(size="large", name="r2")) == "r2"
    assert [await stage.where(stage.through(name, crowded)) for name in COORDINATORS] == ["r2", "r2"]

    await stop_all(crowded, load)
    await crowded.call("CloseSession")
    load = [await stage.linger(other, STOPPED) for _ in range(3)]
    await crowded.open()
    assert await stage.where(crowded) == "r2"
    await stop_all(other, load)


async def a_draining_runner_keeps_its_sessions_and_gets_no_more(stage: Stage) -> None:
    cluster, host = stage.cluster, await stage.host("c2", size="large")
    home = await stage.where(host)
    (other,) = {"r2", "r3"} - {home}
    running, runner_id = await stage.linger(host, STOPPED), (await cluster.runners())[home].runner_id

    await cluster.operators["c1"].call("DrainRunner", runner_id=runner_id)
    assert (await cluster.runners("c2"))[home].draining
    assert [await stage.where(await stage.host(name, size="large")) for name in COORDINATORS * 2] == [other] * 4
    assert await stage.where(host) == home
    assert cluster.workspace.is_alive(running.description)

    await stop_all(host, [running])
    await host.call("CloseSession")
    await host.open()
    assert await stage.where(host) == other
    await cluster.operators["c2"].call("DrainRunner", runner_id=runner_id, resume=True)
    assert await stage.where(await stage.host(size="large")) == home


async def a_change_through_one_replica_wakes_the_other(stage: Stage) -> None:
    """Questions have no runner, so only the store can carry the news. No call here is repeated."""
    there = await stage.host("c2")
    here, name = stage.through("c1", there), stage.name()
    attempt = partial(there.client.attempt, session_id=there.session)
    stage.plan(name, COMPLETED, answers(name, "that"))
    stage.plan(first := stage.name(), STOPPED, None)
    present = await here.start(first, question={"items": [{"question": first, "options": OPTIONS}]})
    streams = [attempt("WatchTasks"), attempt("WatchQuestions")]
    assert [(await stream.read()).task.task_id for stream in streams] == [present.task_id] * 2

    task = await here.start(name, question={"items": [{"question": name, "options": OPTIONS}]})
    wait, follow = attempt("WaitFor", task_ids=[task.task_id], peek=True), attempt("FollowOutput", task_id=task.task_id)
    assert [(await stream.read()).task.task_id for stream in streams] == [task.task_id] * 2
    assert (await there.peek(task, timeout=span(0.2))).outcome == v1.WAIT_OUTCOME_TIMED_OUT
    assert not wait.done()

    await here.call("AnswerQuestion", task_id=task.task_id, answers=[{"labels": ["that"]}])
    async with asyncio.timeout(10):
        assert Ending.of((await wait).ended[0].task) == COMPLETED
        assert b"".join([chunk.data async for chunk in follow]).decode() == answers(name, "that")
        for stream in streams:
            while is_running(seen := (await stream.read()).task):
                pass
            assert (seen.task_id, Ending.of(seen)) == (task.task_id, COMPLETED)
            stream.cancel()
        await there.notified(task)
    await stop_all(there, [present])
    assert not await here.list_notifications()


async def a_timer_fires_though_the_replica_that_stored_it_is_dead(stage: Stage) -> None:
    survivor, name = await stage.host("c2"), stage.name()
    doomed = stage.through("c1", survivor)
    stage.plan(name, TIMED_OUT, None)
    command = await stage.linger(doomed, TIMED_OUT, timeout=span(3))
    question = await doomed.start(name, question={"items": [{"question": name, "options": OPTIONS}]}, timeout=span(3))
    async with stage.cluster.dead("c1"):
        assert time.time() < question.deadline.ToMilliseconds() / 1000
        for task in [command, question]:
            ended = await survivor.notified(task)
            assert Ending.of(ended) == TIMED_OUT
            assert ended.ended_at.ToMilliseconds() >= task.deadline.ToMilliseconds()
        assert not stage.cluster.workspace.is_alive(command.description)


async def a_caller_that_died_with_its_coordinator_is_notified_once(stage: Stage) -> None:
    """One command ends before anyone can have missed the caller, and the other after."""
    cluster, survivor = stage.cluster, await stage.host("c2")
    soon, late, tasks = stage.name(), stage.name(), {}
    with cluster.workspace.gate(late), cluster.workspace.gate(soon) as gate:
        calls = []
        for name in [soon, late]:
            fields = {"session_id": survivor.session, "description": name, "process": stage.gated(name, 7)}
            calls.append(stage.clients["c1"].attempt("RunTask", **fields))
            tasks[name] = (await calls[-1].read()).task
            cluster.history.append(Accepted(name, tasks[name].task_id))
        await cluster.nodes["c1"].kill()
        gate.close()
        assert Ending.of(await survivor.notified(tasks[soon])) == exited(7)
        detached = await until(lambda: survivor.get(tasks[late]), lambda task: task.background)
        assert is_running(detached) and detached.background_reason == v1.BACKGROUND_REASON_CALLER_LOST
    assert Ending.of(await survivor.notified(tasks[late])) == exited(7)
    await cluster.start("c1")
    assert not await stage.through("c1", survivor).list_notifications()


async def a_partition_delays_a_stop_and_loses_nothing(stage: Stage) -> None:
    cluster, host, name = stage.cluster, await stage.host(name="r1"), stage.name()
    other = stage.through("c2", host)
    stopped, untouched = [await stage.linger(host, STOPPED) for _ in range(2)]
    with cluster.workspace.gate(name) as gate:
        finishing = await host.start(name, process=stage.gated(name, 3))
        follower = asyncio.create_task(other.follow(finishing))
        async with cluster.network.partition("r1"):
            gate.close()
            for view in [host, other]:
                await until(partial(view.get, untouched), lambda task: task.unreachable)
            assert (await cluster.runners())["r1"].state == v1.RUNNER_STATE_UNREACHABLE
            pending = (await other.call("StopTask", task_id=stopped.task_id, grace=span(0))).task
            assert is_running(pending) and pending.stopping and pending.unreachable, pending
            assert cluster.workspace.is_alive(stopped.description)
            assert is_running(await host.get(finishing))
            assert not await host.list_notifications()
            assert await stage.where(await stage.host()) != "r1"
    assert Ending.of(await host.notified(stopped)) == STOPPED
    assert not cluster.workspace.is_alive(stopped.description)
    assert Ending.of(await host.notified(finishing)) == exited(3)
    await follower
    assert is_running(await until(partial(other.get, untouched), lambda task: not task.unreachable))
    assert cluster.workspace.is_alive(untouched.description)
    await stop_all(host, [untouched])


async def a_runner_that_stays_away_loses_its_tasks_and_kills_them_on_return(stage: Stage) -> None:
    """One runner lives through its absence, and the other is restarted during it."""
    cluster = stage.cluster
    await cluster.reconfigure(COORDINATORS, SIDEWORK_CLUSTER_RUNNER_LOST_AFTER=f"{LOST_AFTER}s")
    hosts = [await stage.host("c1", name="r1"), await stage.host("c2", name="r2")]
    tasks = [await stage.linger(host, LOST) for host in hosts]
    left = time.time()
    async with cluster.network.partition("r1"), cluster.network.partition("r2"):
        async with cluster.dead("r2"):
            pass
        for host, task in zip(hosts, tasks, strict=True):
            lost = await host.notified(task)
            assert Ending.of(lost) == LOST and "may still" in lost.stop_reason, lost
            assert lost.ended_at.ToMilliseconds() / 1000 >= left + LOST_AFTER - PING
            assert cluster.workspace.is_alive(task.description)
        assert {(await cluster.runners())[name].state for name in ["r1", "r2"]} == {v1.RUNNER_STATE_LOST}
    await until(
        lambda: [task for task in tasks if cluster.workspace.is_alive(task.description)], lambda alive: not alive
    )
    await cluster.connected("r1", "r2")
    assert [await stage.where(host) for host in hosts] == ["r1", "r2"]
    await cluster.reconfigure(COORDINATORS, SIDEWORK_CLUSTER_RUNNER_LOST_AFTER="10m")


async def a_turn_and_a_workflow_move_when_their_worker_dies(stage: Stage) -> None:
    """The turn is in the middle of a command, and the workflow has one agent done and one asking its model."""
    cluster, host = stage.cluster, await stage.host()
    scripts, job = cluster.provider.scripts, stage.job(host)
    turn, command, done, asking = (stage.name() for _ in range(4))
    stage.gated(command)
    scripts[turn] = Script([bash(command, workspace.gated(command))], answer=asyncio.Event())
    scripts[asking] = Script([], answer=asyncio.Event())
    stage.plan(turn, COMPLETED, mark(turn), hears=(command,))
    stage.plan(asking, COMPLETED, mark(asking))
    stage.plan(job.name, COMPLETED, json.dumps(f"{mark(done)} {mark(asking)}"))
    job.plan_worker(done)
    with cluster.workspace.gate(command) as gate:
        async with cluster.dead("s2"):
            tasks = [await host.start(turn, agent={"prompt": turn}), await job.start_workflow([done, asking])]
            await asker(stage, scripts[asking], "s1")
            await until(lambda: command in cluster.workspace.runs())
        async with cluster.dead("s1"):
            await asker(stage, scripts[asking], "s2")
            gate.close()
            await asker(stage, scripts[turn], "s2")
            for name in [turn, asking]:
                scripts[name].answer.set()
            assert [Ending.of(await host.notified(task)) for task in tasks] == [COMPLETED] * 2


async def a_frozen_worker_that_wakes_does_no_harm(stage: Stage) -> None:
    """It wakes to a reply that orders a command, for a step that the other worker has taken since."""
    cluster, host = stage.cluster, await stage.host()
    turn, right, stale = (stage.name() for _ in range(3))
    script = cluster.provider.scripts[turn] = Script([], answer=asyncio.Event())
    stage.plan(turn, COMPLETED, mark(turn), hears=(right,))
    async with cluster.dead("s2"):
        task = await host.start(turn, agent={"prompt": turn})
        old = await asker(stage, script, "s1")
    async with cluster.frozen("s1"):
        new = await asker(stage, script, "s2")
        dictate(new, *bash(right, stage.job(host).plan_brief(right)))
        await until(lambda: new not in script.open_requests)
        await asker(stage, script, "s2")
        dictate(old, *bash(stale, workspace.brief(stale)))
    await until(lambda: old not in script.open_requests)
    # The turn comes back to it under a new claim, so it has had its chance.
    async with cluster.dead("s2"):
        await asker(stage, script, "s1")
        script.answer.set()
        assert Ending.of(await host.notified(task)) == COMPLETED
    async with aclosing(host.client.stream("AttachAgent", agent_id=task.agent.agent_id)) as transcript:
        calls = [step.entry.text async for step in transcript if step.entry.kind == v1.ENTRY_KIND_TOOL_CALL]
    assert [json.loads(call)["description"] for call in calls] == [right]
    assert stale not in cluster.workspace.runs()


async def a_database_crash_costs_only_a_pause(stage: Stage) -> None:
    """It outlasts a lease, yet the turn keeps its worker and its open request."""
    cluster, host = stage.cluster, await stage.host()
    turn, command, begun = (stage.name() for _ in range(3))
    script = cluster.provider.scripts[turn] = Script([], answer=asyncio.Event())
    stage.plan(turn, COMPLETED, mark(turn))
    thinking = await host.start(turn, agent={"prompt": turn})
    requests = await until(script.open_requests.copy)
    with cluster.workspace.gate(command) as gate:
        running = await host.start(command, process=stage.gated(command, 9))
        wait = asyncio.create_task(stage.through("c2", host).wait(running))
        async with cluster.database_down("immediate"):
            gate.close()
            start = asyncio.create_task(host.run(begun, process={"command": stage.job(host).plan_brief(begun).line}))
            assert not (await asyncio.wait([wait, start], timeout=LEASE + 1))[0]
            assert begun not in cluster.workspace.runs()
    assert Ending.of(await wait) == exited(9)
    await start
    assert (await host.peek(thinking, timeout=span(LEASE))).outcome == v1.WAIT_OUTCOME_TIMED_OUT
    assert script.open_requests == requests
    script.answer.set()
    await host.notified(thinking)


async def a_revoked_token_stops_working_on_the_other_replica(stage: Stage) -> None:
    cluster, host = stage.cluster, await stage.host()
    issued = await cluster.operators["c1"].call("IssueToken", role=v1.ROLE_HOST)
    guest = cluster.host(host.session, cluster.connect(["c2"], issued.secret))
    task = await stage.linger(guest, STOPPED)
    stream = guest.client.attempt("FollowOutput", task_id=task.task_id)
    assert (await stream.read()).data == b"ready\n"

    await cluster.operators["c1"].call("RevokeToken", token_id=issued.token.token_id)
    assert await asyncio.wait_for(stream.code(), 10) == grpc.StatusCode.UNAUTHENTICATED
    assert await refusal(guest.get(task)) == "UNAUTHENTICATED"
    assert is_running(await host.get(task))
    await stop_all(host, [task])


async def a_backup_opens_whole(stage: Stage) -> None:
    """Everything is destroyed and restored, so the checker also finds every earlier scene's tasks in the copy."""
    cluster, host = stage.cluster, await stage.host()
    job, agent, question, unheard, step = stage.job(host), *(stage.name() for _ in range(4))
    job.plan_worker(agent)
    job.plan_worker(step)
    stage.plan(job.name, COMPLETED, json.dumps(mark(step)))
    stage.plan(question, COMPLETED, answers(question, "this"))
    turn = await host.run(agent, agent={"prompt": agent})
    run = await host.notified(await job.start_workflow([step]))
    asked = await host.start(question, question={"items": [{"question": question, "options": OPTIONS}]})
    ended = await host.start(unheard, process={"command": job.plan_brief(unheard).line})
    await host.peek(ended)
    running = await stage.linger(host, LOST)

    await cluster.back_up_and_restore()

    lost = await host.notified(running)
    assert Ending.of(lost) == LOST and lost.stop_reason, lost
    assert [notification.task.task_id for notification in await host.list_notifications()] == [ended.task_id]
    await host.notified(ended)
    await host.call("AnswerQuestion", task_id=asked.task_id, answers=[{"labels": ["this"]}])
    await host.notified(asked)

    stage.plan(message := stage.name(), COMPLETED, mark(agent), hears=(f"{agent}.c", message))
    sent = await host.call("SendMessage", agent_id=turn.agent.agent_id, message=mark(message), request_id=message)
    cluster.history.append(Accepted(message, sent.task.task_id))
    await host.notified(sent.task)

    stage.plan(again := stage.name(), COMPLETED, json.dumps(mark(step)))
    resumed = await host.start(again, workflow={"script": WORKFLOW, "resume_from_run_id": run.task_id})
    assert (await host.notified(resumed)).workflow.progress.agents_cached == 1
    assert (await cluster.runners())[await stage.where(host)].runner_id == running.process.runner_id


SCENES = [
    a_runner_joins_late,
    a_session_goes_to_the_least_loaded_match_and_stays,
    a_draining_runner_keeps_its_sessions_and_gets_no_more,
    a_change_through_one_replica_wakes_the_other,
    a_timer_fires_though_the_replica_that_stored_it_is_dead,
    a_caller_that_died_with_its_coordinator_is_notified_once,
    a_partition_delays_a_stop_and_loses_nothing,
    a_runner_that_stays_away_loses_its_tasks_and_kills_them_on_return,
    a_turn_and_a_workflow_move_when_their_worker_dies,
    a_frozen_worker_that_wakes_does_no_harm,
    a_database_crash_costs_only_a_pause,
    a_revoked_token_stops_working_on_the_other_replica,
    a_backup_opens_whole,
]
