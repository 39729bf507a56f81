"""Where a task or a thread is now, read from another thread. Stacks run from the outermost frame to the innermost."""

import asyncio
import functools
import gc
import re
from collections.abc import Iterable
from concurrent.futures import Future
from contextvars import Context
from itertools import starmap, takewhile
from types import FrameType
from typing import Any

from rollscope.tracer.stuck.frames import (
    coroutine_frames,
    frames_of_threads,
    thread_frames,
    uninterrupted,
    variable_of,
    variables_of,
)
from rollscope.tracer.text import storable

MAX_FRAMES = 100
# Our wrappers around verl's methods, which would be half of every stack.
_IS_PLUMBING = re.compile(
    r"integrations.(patching|verl.hooks.(tool|loop)_hooks|verl.trainer.(session|timers))\.py$"
).search
_IS_WAITING_MACHINERY = re.compile(
    r"/(asyncio|anyio|concurrent/futures|ray/_private)/|/(threading|queue|selectors|socket|ssl|re/__init__)\.py:"
).search
_IS_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib/python3[.\d]*/|/(integrations/verl/(hooks|trainer|worker))\b|^<"
).search


def thread_stack(thread_id: int) -> list[str]:
    return format_frames(thread_frames(thread_id))


def task_stack(task: "asyncio.Task[Any]") -> list[str]:
    """Where `task` is: its await chain, or its thread's stack while it holds the event loop."""
    loop = task.get_loop()
    running = asyncio.current_task(loop)
    if running is not None and leads_to(task, running):
        top = next(iter(coroutine_frames(running.get_coro())), None)
        for frames in frames_of_threads():
            if top in frames:
                return format_frames(frames[frames.index(top) :])
    return await_chain(task)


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
    return format_frames(frames + _executor_frames(getattr(visited[-1], "_fut_waiter", None)))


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


def every_task() -> list["asyncio.Task[Any]"]:
    """Of all loops in this process, for which asyncio has no public list."""
    return list(getattr(asyncio.tasks, "_scheduled_tasks", None) or getattr(asyncio.tasks, "_all_tasks", ()))


def context_of(task: "asyncio.Task[Any]") -> Context | None:
    """A copy of the task's context variables. `Task.get_context` came only in Python 3.12."""
    return next((uninterrupted(held.copy) for held in gc.get_referents(task) if isinstance(held, Context)), None)


def _executor_frames(waiter: object) -> list[FrameType]:
    """The frames of the thread that works for `run_in_executor` or `to_thread`, if that is what is awaited."""
    work = next((held for held in _held_by_callbacks(waiter) if isinstance(held, Future)), None)
    if work is None:
        return []
    for frames in frames_of_threads():
        for index, frame in enumerate(frames):
            if (
                frame.f_code.co_qualname == "_WorkItem.run"
                and getattr(variable_of(frame, "self"), "future", None) is work
            ):
                return frames[index + 1 :]
    return []


def _held_by_callbacks(waiter: object) -> list[object]:
    """Only a callback's closure links the future of `shield` or `run_in_executor` to the work behind it."""
    callbacks = uninterrupted(getattr, waiter, "_callbacks", None) or ()
    return gc.get_referents(
        *(cell for callback, _ in callbacks for cell in getattr(callback, "__closure__", None) or ())
    )


def _awaited_tasks(task: "asyncio.Task[Any]", frames: list[FrameType]) -> list["asyncio.Task[Any]"]:
    waiter = getattr(task, "_fut_waiter", None)
    candidates = [waiter, *getattr(waiter, "_children", ())]  # a task awaited directly, or those of `gather`
    candidates += _held_by_callbacks(waiter)
    # `wait_for`, `wait`, `as_completed` and task groups wait on a bare future, and keep their tasks in variables.
    for frame in takewhile(_is_async_library, reversed(frames)):
        if frame.f_code.co_qualname.startswith("as_completed."):
            candidates += _tasks_behind(variable_of(frame, "done"))
        for value in variables_of(frame).values():
            held = value if isinstance(value, set) else getattr(value, "_tasks", None) or getattr(value, "_todo", None)
            candidates += list(held) if isinstance(held, set) else [value]
    pending = [item for item in candidates if isinstance(item, asyncio.Task) and not item.done()]
    # Of several, the one that was started last is the work, and the others are what it is raced against.
    return sorted(pending, key=_start_order, reverse=True)


def _is_async_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("asyncio", "anyio")


def _tasks_behind(queue: Any) -> list[object]:
    """Before Python 3.13, only a callback's closure links the queue of `as_completed` to its tasks."""
    loop = getattr(next(iter(getattr(queue, "_getters", ())), None), "_loop", None)
    tasks = asyncio.all_tasks(loop) if loop else ()
    return [task for task in tasks if any(held is queue for held in _held_by_callbacks(task))]


def _start_order(task: "asyncio.Task[Any]") -> int:
    number = task.get_name().removeprefix("Task-")
    return int(number) if number.isdecimal() else 0


def format_frames(frames: Iterable[FrameType]) -> list[str]:
    places = ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname) for frame in frames)
    return format_places(places)


def format_places(places: Iterable[tuple[str, int, str]]) -> list[str]:
    return list(filter(None, starmap(_format_place, places)))[-MAX_FRAMES:]


@functools.lru_cache(maxsize=4096)
def _format_place(file: str, line: int, function: str) -> str | None:
    return None if _IS_PLUMBING(file) else storable(f"{file}:{line} in {function}")


def waiting_line(stack: list[str]) -> str | None:
    """The innermost frame outside the machinery of waiting."""
    return next((frame for frame in reversed(stack) if not _IS_WAITING_MACHINERY(frame)), None)


def own_line(stack: list[str]) -> str | None:
    """The innermost frame of the user's own code. It tells apart two waits that end in the same library."""
    return next((frame for frame in reversed(stack) if not _IS_LIBRARY(frame)), None)


def parse_place(frame: str) -> tuple[str, str, str]:
    """The file, the line number and the function of a formatted frame."""
    place, _, function = frame.rpartition(" in ")
    file, _, line = place.rpartition(":")
    return file, line, function


def shorten_place(frame: str | None) -> str:
    return (frame or "").rpartition("site-packages/")[2]
