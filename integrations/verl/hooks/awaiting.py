"""Tells whether the current asyncio task works for another one, which waits for it or keeps it to wait for later."""

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from rollscope.tracer.stuck.frames import uninterrupted, variables_of

# Far more than any nesting of `gather`, `wait`, `wait_for` and task groups needs.
MAX_FUTURES = 500


def works_for(owner: "asyncio.Task[Any] | None", belongings: Iterable[object] = ()) -> bool:
    """`belongings` are values of the owner's, beside its local variables, among which it may keep a task."""
    waiters = _closure([asyncio.current_task()], _waiters_of)
    # A thread has a rollout only if it was handed one, as by `asyncio.to_thread`.
    if any(future is owner or isinstance(future, concurrent.futures.Future) for future in waiters):
        return True
    tasks = {future for future in waiters if isinstance(future, asyncio.Task)}
    return not tasks.isdisjoint(_closure([owner, *_tasks_among(belongings)], _kept_by))


def _closure(start: list[Any], neighbours: Any) -> set[Any]:
    found: set[Any] = set()
    while start and len(found) < MAX_FUTURES:
        if (future := start.pop()) not in found:
            found.add(future)
            start += neighbours(future)
    return found


def _waiters_of(future: Any) -> Iterator[Any]:
    for callback, _ in uninterrupted(getattr, future, "_callbacks", None) or ():
        yield from _woken_by(callback)


def _kept_by(future: Any) -> Iterator[Any]:
    yield from getattr(future, "_children", ())  # `gather`
    if isinstance(future, asyncio.Task):
        yield from _tasks_among([getattr(future, "_fut_waiter", None)])
        coroutine: Any = future.get_coro()
        while (frame := uninterrupted(getattr, coroutine, "cr_frame", None)) is not None:
            yield from _tasks_among(variables_of(frame).values())
            coroutine = coroutine.cr_await


def _tasks_among(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is dict:
            value = [*islice(value, MAX_FUTURES), *islice(value.values(), MAX_FUTURES)]
        members = islice(value, MAX_FUTURES) if type(value) in (list, tuple, set) else [value]
        yield from (member for member in members if isinstance(member, asyncio.Future))


def _woken_by(callback: Any) -> Iterator[Any]:
    for held in _held_by(callback):
        if isinstance(held, asyncio.Queue):  # `as_completed`
            yield from getattr(held, "_getters", ())
        elif isinstance(held, asyncio.Future | concurrent.futures.Future):
            yield held
        else:  # a task group, of asyncio's or of anyio's
            yield from _tasks_among(getattr(held, name, None) for name in ("_parent_task", "_on_completed_fut"))
            if isinstance(done := getattr(held, "_done", None), asyncio.Queue):  # `as_completed` since Python 3.13
                yield from getattr(done, "_getters", ())


def _held_by(callback: Any) -> Iterator[Any]:
    if isinstance(callback, functools.partial):
        yield from (*callback.args, *callback.keywords.values(), *_held_by(callback.func))
    elif inspect.isfunction(callback):
        yield from callback.__defaults__ or ()
        for cell in callback.__closure__ or ():
            with suppress(ValueError):  # a variable that is not set yet
                yield cell.cell_contents
    else:
        yield getattr(callback, "__self__", None)
