"""Runs an export again and again, while its runs grow."""

import select
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rollscope.queries import QueryError, RunError, Store
from rollscope.queries.export.selection import Selection
from rollscope.queries.reports.stuck import confirm_silence

MEMORY_LIMIT = "2GB"  # for DuckDB, which would otherwise help itself to most of a training node
POLL_SECONDS, LONGEST_POLL = 1.0, 30.0
IDLE_REST = 10  # After a look that found nothing, it rests this many times as long as the look took.
# The trainer can exit before its workers, whose open calls become `lost` only when they have gone too.
WORKERS_PATIENCE = 30.0
_GONE = ("exited", "lost")


class Outage(Exception):
    """The destination is away, and may come back."""


@dataclass(frozen=True)
class Plan:
    """What every export to a service is told."""

    selection: Selection
    content: bool
    after: float | None  # replaces the thresholds for stuck calls
    state: Path | None  # replaces the ledgers' usual place
    again: bool
    warn: Callable[[str], None]
    progress: Callable[[str], None]  # Also called, with no text, whenever a follower has caught up.


class Export(Protocol):
    def catch_up(self, store: Store, *, is_last: bool) -> bool:
        """Send what is new, and return whether there was any."""


def follow(directory: Path, export: Export, plan: Plan, job: str | None) -> None:
    """Until interrupted, or until the end of the job whose trainer is the writer `job`. It waits for a first run."""
    store: Store | None = None
    last_problem = None
    while True:
        started, was_busy = time.monotonic(), False
        try:
            if store is None:
                store = Store(directory, memory_limit=MEMORY_LIMIT)
                confirm_silence(store)
            store.refresh()
            if is_last := _has_ended(store, job):
                _await_workers(store, job)
            was_busy, last_problem = export.catch_up(store, is_last=is_last), None
            if is_last:
                return
            plan.progress("")
        except Outage as outage:
            assert store is not None
            store.refresh()
            if _has_ended(store, job):
                raise
            if last_problem is None:
                plan.warn(last_problem := f"{outage} Trying again.")
        except (RunError, QueryError) as error:  # A shared filesystem comes back, and a pruned file is done without.
            if job and last_problem and _input_has_ended():
                raise
            if (problem := str(error).splitlines()[0]) != last_problem:
                plan.warn(f"{problem} Trying again.")
            store, last_problem = None, problem
        rest = (time.monotonic() - started) * (1 if was_busy else IDLE_REST)
        time.sleep(min(max(rest, POLL_SECONDS), LONGEST_POLL))


def _has_ended(store: Store, job: str | None) -> bool:
    return any(job in run.writers and run.state_of(job or "") in _GONE for run in store.runs.values())


def _await_workers(store: Store, job: str | None) -> None:
    deadline = time.monotonic() + WORKERS_PATIENCE
    while time.monotonic() < deadline and any(
        status.trainer == job and run.state_of(writer) not in _GONE
        for run in store.runs.values()
        for writer, status in run.writers.items()
    ):
        time.sleep(POLL_SECONDS)
        store.refresh()


def _input_has_ended() -> bool:
    """A job holds its sidecars' input open. This tells of its end when the run cannot, say because it was deleted."""
    return bool(select.select([sys.stdin], [], [], 0)[0])
