"""Where a task or a thread is now, read from another thread. Stacks run from the outermost frame to the innermost."""

import asyncio
import functools
import gc
import re
import sys
import traceback
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import starmap
from types import FrameType
from typing import Any

from rollscope.tracer.text import storable

MAX_FRAMES = 100
# Our wrappers around verl's methods, which would be half of every stack.
_IS_PLUMBING = re.compile(r"integrations.(patching|verl.hooks.(tool|loop)_hooks)\.py$").search


def thread_stack(thread_id: int) -> list[str]:
    return _format(_frames_below(sys._current_frames().get(thread_id)))


def await_chain(task: "asyncio.Task[Any]") -> list[str]:
    """Follow what `task` awaits down to the line, into other tasks and executor threads.

    `Task.get_stack` gives only the outermost frame.
    """
    frames: list[FrameType] = []
    visited = []
    current: asyncio.Task[Any] | None = task
    while current is not None and len(frames) < MAX_FRAMES:
        visited.append(current)
        own = coroutine_frames(current.get_coro())
        frames += own
        current = next((child for child in _awaited_tasks(current, own) if child not in visited), None)
    return _format(frames + _executor_frames(getattr(visited[-1], "_fut_waiter", None)))


def leads_to(task: "asyncio.Task[Any]", target: "asyncio.Task[Any]") -> bool:
    """Whether `task` is `target`, or waits for it."""
    pending, seen = [task], {task}
    while pending:
        if (current := pending.pop()) is target:
            return True
        children = set(_awaited_tasks(current, coroutine_frames(current.get_coro()))) - seen
        seen |= children
        pending += children
    return False


def _frames_below(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []


def _executor_frames(waiter: object) -> list[FrameType]:
    """The frames of the thread that works for `run_in_executor` or `to_thread`, if that is what is awaited."""
    work = next((held for held in _held_by_callbacks(waiter) if isinstance(held, Future)), None)
    if work is None:
        return []
    for innermost in sys._current_frames().values():
        frames = _frames_below(innermost)
        for index, frame in enumerate(frames):
            if (
                frame.f_code.co_qualname == "_WorkItem.run"
                and getattr(frame.f_locals.get("self"), "future", None) is work
            ):
                return frames[index + 1 :]
    return []


def _held_by_callbacks(waiter: object) -> list[object]:
    """Only a callback's closure links the future of `shield` or `run_in_executor` to the work behind it."""
    callbacks = getattr(waiter, "_callbacks", None) or ()
    return gc.get_referents(
        *(cell for callback, _ in callbacks for cell in getattr(callback, "__closure__", None) or ())
    )


def coroutine_frames(awaitable: Any) -> list[FrameType]:
    frames: list[FrameType] = []
    while awaitable is not None:
        if type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            # These hide what they drive, which for @asynccontextmanager is the code that matters.
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        for frame, successor in (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom")):
            if hasattr(awaitable, successor):
                frames += filter(None, [getattr(awaitable, frame, None)])  # Ray's compiled coroutines have none.
                awaitable = getattr(awaitable, successor)
                break
        else:
            break
    return frames


def _awaited_tasks(task: "asyncio.Task[Any]", frames: list[FrameType]) -> list["asyncio.Task[Any]"]:
    waiter = getattr(task, "_fut_waiter", None)
    candidates = [waiter, *getattr(waiter, "_children", ())]  # a task awaited directly, or those of `gather`
    candidates += _held_by_callbacks(waiter)
    # `wait_for` and `wait` wait on a bare future, and the task that will set it is in a local variable.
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
    places = ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname) for frame in frames)
    return format_places(places)


def format_places(places: Iterable[tuple[str, int, str]]) -> list[str]:
    return list(filter(None, starmap(_format_place, places)))[-MAX_FRAMES:]


@functools.lru_cache(maxsize=4096)
def _format_place(file: str, line: int, function: str) -> str | None:
    return None if _IS_PLUMBING(file) else storable(f"{file}:{line} in {function}")
