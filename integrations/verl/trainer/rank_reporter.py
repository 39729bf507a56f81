"""Runs in each of the trainer's ranks: a thread that publishes where the rank is, in Ray's key-value store.

A rank that hangs takes no more calls, so the trainer cannot ask it then. This needs no py-spy, but it needs the GIL.
"""

import asyncio
import itertools
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import psutil
import ray
from ray.experimental import internal_kv

from rollscope.tracer.stuck import spy
from rollscope.tracer.stuck.frames import coroutine_frames, frames_of_threads
from rollscope.tracer.stuck.motion import BUSY_CPU_SHARE, Motion
from rollscope.tracer.stuck.stacks import await_chain, every_task, format_frames

NAMESPACE = b"rollscope"
# Listing a process's children reads all of /proc, so it is done this seldom, and only for a rank that stands still.
CHILDREN_INTERVAL = 5.0
# Each task that the trainer gives a rank starts in this folder.
_DISPATCHER = "/verl/single_controller/"


class Location(NamedTuple):
    node: str
    host: str
    pid: int


class Report(msgspec.Struct):
    """Its times are durations, since nodes' clocks differ."""

    number: int
    stack: list[str]  # empty while the rank has no task
    since_work: float
    since_motion: float


def start(_worker: object, key: bytes, interval: float) -> Location:
    spy.allow_looks_from(os.getppid())  # Ray's process on this node, which also starts the task that runs py-spy.
    threading.Thread(target=_report, args=(key, interval), name="rollscope-rank", daemon=True).start()
    return Location(ray.get_runtime_context().get_node_id(), socket.gethostname(), os.getpid())


def _report(key: bytes, interval: float) -> None:
    motion, children, started = Motion(), _Children(), time.time()
    for number in itertools.count():
        with suppress(Exception):  # The trainer notices a missing report, and nothing may be raised into a rank.
            motion.observe(stack := _current_task())
            now = time.time()
            if stack and now - (motion.moved_at or started) > CHILDREN_INTERVAL and children.are_busy():
                motion.note_work()
            report = Report(number, stack, now - (motion.worked_at or started), now - (motion.moved_at or started))
            existed = internal_kv._internal_kv_put(key, msgspec.msgpack.encode(report), namespace=NAMESPACE)
            if not existed:  # The trainer makes the key, and removes it when it has finished.
                internal_kv._internal_kv_del(key, namespace=NAMESPACE)
                return
        time.sleep(interval)


def _current_task() -> list[str]:
    for frames in frames_of_threads():
        for index, frame in enumerate(frames):
            if _DISPATCHER in frame.f_code.co_filename:
                return format_frames(frames[index:])
    return next((await_chain(task) for task in every_task() if _is_dispatched(task)), [])


def _is_dispatched(task: "asyncio.Task[Any]") -> bool:
    return any(_DISPATCHER in frame.f_code.co_filename for frame in coroutine_frames(task.get_coro()))


class _Children:
    """A rank that waits for nvcc or for Inductor's workers stands still while they compute."""

    def __init__(self) -> None:
        self._looked_at, self._cpu = 0.0, 0.0

    def are_busy(self) -> bool:
        seconds = time.time() - self._looked_at
        if seconds < CHILDREN_INTERVAL:
            return False
        before, self._cpu, self._looked_at = self._cpu, 0.0, time.time()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                self._cpu += sum(child.cpu_times()[:4])
        return self._cpu - before > BUSY_CPU_SHARE * seconds


def read_from_outside(pids: list[int]) -> list[list[str] | str]:
    """Runs on the node of ranks that have stopped reporting. For each, its task's stack or why that is unknown."""
    return list(map(_read_with_py_spy, pids))


def _read_with_py_spy(pid: int) -> list[str] | str:
    if not psutil.pid_exists(pid):
        return "its process has died"
    try:
        threads = spy.read_threads(pid)
    except spy.SpyError as error:
        is_stopped = psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
        return f"it is {'stopped, or blocked in the kernel' if is_stopped else 'holding the GIL'}, and {error}"
    in_task = (thread for thread in threads if any(_DISPATCHER in frame["filename"] for frame in thread["frames"]))
    return next(map(spy.stack_of, in_task), "it is frozen outside any task")
