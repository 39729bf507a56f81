"""Explanations for those who cannot wait for one: the dashboard and `watch`. And their warnings as findings."""

import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from rollscope.queries.checks.findings import FindingGroup
from rollscope.queries.explain.analysis.table import Part
from rollscope.queries.explain.items import Explanation
from rollscope.queries.explain.report import explain
from rollscope.queries.store import Store
from rollscope.tracer.text import one_line

FEWEST_ROLLOUTS = 128  # A smaller run is explained only on request.
KEPT = 16
# A run of this many rollouts takes minutes to read, so its newest steps are explained first.
PREVIEW_FROM_ROLLOUTS = 20_000
PREVIEW_STEPS = 16
REST = 10  # A run that keeps changing is explained again after this multiple of the last analysis's time.
ABANDONED_AFTER = 5.0  # seconds without anybody asking
SAME_ONSET = 10  # steps by which the estimate of one onset may wander as a run grows


@dataclass(frozen=True)
class SoFar:
    explanation: Explanation | None  # the latest, which may lack the newest steps
    is_final: bool
    steps_read: int
    error: Exception | None  # why the latest try failed. It is not raised, so that it cannot stop `watch`.
    preview: Explanation | None = None  # of a large run's newest steps alone. It knows nothing of earlier changes.


def explanation_so_far(part: Part, against: Part | None = None, *, patience: float = 0.0) -> SoFar:
    """`explain` in the background. It goes on for as long as somebody keeps asking."""
    question = part.run, part.steps, against and (against.run, against.steps, against.store.line)
    with _lock:
        tasks = _tasks.setdefault(part.store, OrderedDict())
        task = tasks.setdefault(question, _Task())
        tasks.move_to_end(question)
        if len(tasks) > KEPT:
            tasks.popitem(last=False)
    return task.answer(part, against, patience)


def is_worth_explaining(store: Store, run: str) -> bool:
    return len(store.runs[run].index.step_of) >= FEWEST_ROLLOUTS


def early_warnings(store: Store, run: str) -> list[FindingGroup]:
    return as_groups(explain(store, run)) if is_worth_explaining(store, run) else []


def as_groups(explanation: Explanation) -> list[FindingGroup]:
    return [
        FindingGroup(
            each.kind,
            each.severity,
            each.signature,
            1,
            bool(each.trajectory_id) + 0,
            {} if each.step is None else {each.step: 1},
            each,
        )
        for each in explanation.findings
    ]


class Announcer:
    """Tells each warning once. It follows the newest run, and any other while it is written to."""

    def __init__(self) -> None:
        self._onsets: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._followed: set[str] = set()
        self._failed: set[str] = set()

    def news(self, store: Store) -> list[str]:
        """It does not wait for the analysis, so call it again and again."""
        self._followed |= {
            name for name, run in store.runs.items() if any(run.state_of(writer) == "alive" for writer in run.writers)
        }
        self._followed |= set(sorted(store.runs, key=lambda name: store.runs[name].last_activity())[-1:])
        messages = []
        for run in sorted(self._followed & store.runs.keys()):
            if not is_worth_explaining(store, run):
                continue
            found = explanation_so_far(Part(store, run))
            if found.error is not None and run not in self._failed:
                self._failed.add(run)
                messages.append(one_line(f"Early warnings could not be worked out for {run}: {found.error!r}"))
            for finding in found.explanation.findings if found.explanation else []:
                told, onset = self._onsets[run, finding.kind], finding.step
                if not told or (onset is not None and onset > max(told) + SAME_ONSET):
                    told.append(onset or 0)
                    messages.append(one_line(f"WARNING: {finding.kind} in {run}. {finding.detail} {finding.advice}"))
        return messages


def _steps_to_preview(part: Part) -> tuple[int, int] | None:
    steps = [step for step in part.chosen_steps() if step is not None]
    is_large = len(part.store.runs[part.run].index.step_of) >= PREVIEW_FROM_ROLLOUTS
    return (steps[-PREVIEW_STEPS], steps[-1]) if is_large and len(steps) >= 3 * PREVIEW_STEPS else None


class _Abandoned(Exception):
    pass


class _Task:
    def __init__(self) -> None:
        self._explanation: Explanation | None = None
        self._preview: Explanation | None = None
        self._error: Exception | None = None
        self._versions: object = None
        self._worker: threading.Thread | None = None
        self._asked_at = self._rests_until = self._read_at = 0.0
        self._steps_read = 0

    def answer(self, part: Part, against: Part | None, patience: float) -> SoFar:
        self._asked_at, worker = time.monotonic(), None
        versions = [each.store.step_versions(each.run) for each in (part, against) if each]
        with _lock:
            if self._worker is None and versions != self._versions and self._asked_at >= self._rests_until:
                worker = self._worker = threading.Thread(target=self._work, args=(part, against, versions), daemon=True)
                worker.start()
        if worker is not None and self._explanation is None:
            worker.join(patience)
        return SoFar(self._explanation, versions == self._versions, self._steps_read, self._error, self._preview)

    def _work(self, part: Part, against: Part | None, versions: object) -> None:
        self._steps_read, self._read_at = 0, time.monotonic()
        try:
            if against is None and self._preview is None and (newest := _steps_to_preview(part)):
                self._preview = explain(part.store, part.run, steps=newest, on_step=self._note_step)
                self._steps_read = 0
            found = explain(part.store, part.run, steps=part.steps, against=against, on_step=self._note_step)
            self._explanation, self._error, self._versions = found, None, versions
        except _Abandoned:
            pass
        except Exception as error:
            self._error, self._versions = error, versions
        finally:
            self._rests_until = time.monotonic() + REST * (time.monotonic() - self._read_at)
            self._worker = None

    def _note_step(self) -> None:
        self._steps_read, self._read_at = self._steps_read + 1, time.monotonic()
        if self._read_at - self._asked_at > ABANDONED_AFTER:
            raise _Abandoned


_lock = threading.Lock()
_tasks: WeakKeyDictionary[Store, OrderedDict[Hashable, _Task]] = WeakKeyDictionary()
