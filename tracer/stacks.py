"""Where a task or a thread is now, read from another thread. Stacks run from the outermost frame to the innermost."""

import asyncio
import gc
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from rollscope.tracer.text import storable

MAX_FRAMES = 100


def thread_stack(thread_id: int) -> list[str]:
    innermost = sys._current_frames().get(thread_id)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    return _format(reversed(frames))


def await_chain(task: "asyncio.Task[Any]") -> list[str]:
    """Follow what `task` awaits down to the line. `Task.get_stack` gives only the outermost frame."""
    frames: list[FrameType] = []
    visited = []
    current: asyncio.Task[Any] | None = task
    while current is not None and len(frames) < MAX_FRAMES:
        visited.append(current)
        own = _coroutine_frames(current.get_coro())
        frames += own
        current = next((child for child in _awaited_tasks(current, own) if child not in visited), None)
    return _format(frames)


def _coroutine_frames(awaitable: Any) -> list[FrameType]:
    frames = []
    while awaitable is not None:
        if type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            # These hide what they drive, which for @asynccontextmanager is the code that matters.
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        for frame, successor in (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom")):
            if (found := getattr(awaitable, frame, None)) is not None:
                frames.append(found)
                awaitable = getattr(awaitable, successor)
                break
        else:
            break
    return frames


def _awaited_tasks(task: "asyncio.Task[Any]", frames: list[FrameType]) -> list["asyncio.Task[Any]"]:
    waiter = getattr(task, "_fut_waiter", None)
    candidates = [waiter, *getattr(waiter, "_children", ())]  # a task awaited directly, or those of `gather`
    # `wait_for`, `wait` and `shield` wait on a bare future, and the task that will set it is in a local variable.
    if frames and frames[-1].f_globals.get("__name__") == "asyncio.tasks":
        for value in list(frames[-1].f_locals.values()):
            candidates += list(value) if isinstance(value, set) else [value]
    pending = [item for item in candidates if isinstance(item, asyncio.Task) and not item.done()]
    # Of several, the one that was started last is the work, and the others are what it is raced against.
    return sorted(pending, key=_start_order, reverse=True)


def _start_order(task: "asyncio.Task[Any]") -> int:
    number = task.get_name().removeprefix("Task-")
    return int(number) if number.isdecimal() else 0


def _format(frames: Iterable[FrameType]) -> list[str]:
    lines = [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}" for frame in frames]
    return [storable(line) for line in lines[-MAX_FRAMES:]]
