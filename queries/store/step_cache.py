"""Answers that are worked out one step at a time, and kept until that step changes.

A live run changes in its newest step or two, so a refresh reads only those, however long the run is.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from rollscope.queries.store.store import Store

T = TypeVar("T")
Step = int | None

KEPT_QUESTIONS = 48
PATIENCE_FOR_ALL = 0.2  # After this many seconds, the first rows are answer enough.
ABANDONED_AFTER = 3.0  # seconds without anybody asking
REST = 3  # A step that keeps changing is read again only after this multiple of the time that it took.


@dataclass(frozen=True)
class Answers(Generic[T]):
    by_step: dict[Step, list[T]]  # the newest step first
    total_steps: int
    is_final: bool  # False while asking again will bring more

    @property
    def rows(self) -> list[T]:
        """The oldest step first."""
        return [row for rows in reversed(self.by_step.values()) for row in rows]


Compute = Callable[[list[Step]], Iterable[tuple[Step, T]]]
Enough = Callable[[dict[Step, list[T]]], bool]


def newest_first(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: (step is not None, step), reverse=True)


def steps_of_page(counts: dict[Step, int], offset: int, size: int) -> tuple[list[Step], int]:
    """Given how many rows each step has, in order: the steps that a page lies in, and its offset among their rows."""
    chosen, before, skipped = [], 0, 0
    for step, count in counts.items():
        if before + count <= offset:
            skipped += count
        elif before < offset + size:
            chosen.append(step)
        before += count
    return chosen, offset - skipped


def gather(
    store: Store,
    run: str,
    question: Hashable,
    compute: Compute[T],
    *,
    steps: Iterable[Step] | None = None,
    patience: float | None = None,
    enough: Enough[T] | None = None,
    rollouts_at_once: int = 50_000,
) -> Answers[T]:
    """`compute(steps)` yields rows, each with its step. It is asked only for steps that are new or have changed.

    With `patience`, it runs in the background, the newest steps first, and this returns what is known after at most
    that many seconds. It goes on for as long as somebody keeps asking, or until the steps so far are `enough`.
    """
    versions = store.step_versions(run)
    wanted = {
        step: versions[step] for step in newest_first(versions.keys() & set(versions if steps is None else steps))
    }
    batch = max(rollouts_at_once * len(versions) // max(len(store.runs[run].index.step_of), 1), 1)
    with _lock:
        memos = _memos.setdefault(store, OrderedDict())
        memo: _Memo[T] = memos.setdefault((run, question), _Memo())
        memos.move_to_end((run, question))
        if len(memos) > KEPT_QUESTIONS:
            memos.popitem(last=False)
    return memo.answer(_Request(wanted, compute, enough, batch), patience)


def known_rows(store: Store, run: str, question: Hashable) -> list[Any]:
    """What has been gathered for a question so far, however old."""
    with _lock:
        memo = _memos.get(store, OrderedDict()).get((run, question))
    return [row for _, rows in memo.known.values() for row in rows] if memo else []


def fetch_by_step(
    store: Store,
    run: str,
    query: str,
    result: type[T],
    *,
    steps: Iterable[Step] | None = None,
    patience: float | None = None,
    **parameters: Hashable,
) -> Answers[T]:
    """`gather` for a query whose rows have a `step`, and depend on no other step."""

    def compute(batch: list[Step]) -> Iterable[tuple[Step, T]]:
        rows: list[Any] = store.fetch(query, result, run=run, steps=batch, **parameters)
        return [(row.step, row) for row in rows]

    return gather(store, run, (query, *parameters.items()), compute, steps=steps, patience=patience)


@dataclass(frozen=True)
class _Request(Generic[T]):
    versions: dict[Step, int]
    compute: Compute[T]
    enough: Enough[T] | None
    batch: int  # steps


class _Memo(Generic[T]):
    def __init__(self) -> None:
        self.known: dict[Step, tuple[int, list[T]]] = {}
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None
        self._error: Exception | None = None
        self._asked_at = self._rests_until = 0.0

    def answer(self, request: _Request[T], patience: float | None) -> Answers[T]:
        if patience is None:
            with self._lock:
                while batch := self._due(request)[: request.batch]:
                    self._compute(request, batch)
        else:
            self._work_in_background(request, patience)
        return Answers(self._rows(request), len(request.versions), is_final=not self._due(request))

    def _rows(self, request: _Request[T]) -> dict[Step, list[T]]:
        return {step: self.known[step][1] for step in request.versions if step in self.known}

    def _due(self, request: _Request[T]) -> list[Step]:
        rows = self._rows(request)
        changed = [step for step in rows if self.known[step][0] < request.versions[step]]
        missing = [step for step in request.versions if step not in rows]
        if request.enough and request.enough(rows):  # A step that is newer than those still goes before them.
            missing = list(request.versions)[: max(list(request.versions).index(step) for step in rows)]
            missing = [step for step in missing if step not in rows]
        is_resting = time.monotonic() < self._rests_until
        return missing + changed if is_resting else newest_first(missing + changed)

    def _compute(self, request: _Request[T], steps: list[Step]) -> None:
        rows: dict[Step, list[T]] = {step: [] for step in steps}
        for step, row in request.compute(steps):
            rows[step].append(row)
        self.known = self.known | {step: (request.versions[step], rows[step]) for step in steps}

    def _work_in_background(self, request: _Request[T], patience: float) -> None:
        self._asked_at = time.monotonic()
        with _lock:
            worker, has_rows = None, threading.Event()
            if self._worker is None and (due := self._due(request)):
                is_resumed = due[0] not in self.known and next(iter(request.versions)) in self.known
                if is_resumed and any(self._rows(request).values()):  # The newest steps are there to be shown.
                    has_rows.set()
                worker = self._worker = threading.Thread(target=self._work, args=(request, has_rows), daemon=True)
                worker.start()
        if worker is not None:  # Work that was under way already is long, and not worth waiting for again.
            worker.join(min(patience, PATIENCE_FOR_ALL))
            has_rows.wait(patience - PATIENCE_FOR_ALL)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _work(self, request: _Request[T], has_rows: threading.Event) -> None:
        size = max(request.batch // 4, 1)  # The first answer comes quickly, and the later ones efficiently.
        try:
            while (batch := self._due(request)[:size]) and time.monotonic() - self._asked_at < ABANDONED_AFTER:
                is_repeat, started = batch[0] in self.known, time.monotonic()
                if is_repeat and started < self._rests_until:
                    break
                self._compute(request, batch)
                if any(self._rows(request).values()):
                    has_rows.set()
                if is_repeat:
                    self._rests_until = time.monotonic() + REST * (time.monotonic() - started)
                size = request.batch
        except Exception as error:  # It is raised to whoever asks next.
            self._error = error
        finally:
            self._worker = None
            has_rows.set()


_lock = threading.Lock()
_memos: WeakKeyDictionary[Store, OrderedDict[Hashable, _Memo[Any]]] = WeakKeyDictionary()
