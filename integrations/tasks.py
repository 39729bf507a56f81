"""Starts background asyncio tasks and keeps a reference until each finishes."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")

_tasks: set[asyncio.Task[Any]] = set()  # asyncio keeps only weak references to its tasks.


def spawn(work: Coroutine[Any, Any, ResultT], context: contextvars.Context | None = None) -> asyncio.Task[ResultT]:
    """The task may be abandoned. An exception that nobody retrieves is not logged."""
    task = asyncio.get_running_loop().create_task(work, context=context)
    _tasks.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled():
        task.exception()
