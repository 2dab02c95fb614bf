"""Waits for a condition that nothing announces."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any


async def until(look: Callable[[], Any], holds: Callable[[Any], Any] = bool, patience: float = 60) -> Any:
    """Returns what `look` gives once `holds` accepts it. `look` may be a coroutine function."""
    deadline, pause = time.monotonic() + patience, 0.005
    while True:
        seen = look()
        if inspect.isawaitable(seen):
            seen = await seen
        if holds(seen):
            return seen
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {patience} s it was still: {seen}")
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.1)


def whereabouts(task: asyncio.Task) -> str:
    """The chain of calls in which a task waits."""
    places, step = [], task.get_coro()
    while frame := getattr(step, "cr_frame", None):
        method = frame.f_locals.get("method")
        places.append(f"{frame.f_code.co_name}:{frame.f_lineno}" + (f" {method}" if method else ""))
        step = step.cr_await
    return " > ".join(places)
