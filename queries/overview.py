"""How a run is doing, step by step."""

from dataclasses import dataclass

from rollscope.queries.store import Store


@dataclass(frozen=True)
class Totals:
    rollouts: int
    turns: int
    tool_calls: int
    failed_calls: int
    compressions: int
    live_writers: int


@dataclass(frozen=True)
class StepProgress:
    step: int | None
    validate: bool
    expected: int
    finished: int
    running: int
    failed: int


@dataclass(frozen=True)
class StepPoint:
    """Means over a step's finished rollouts."""

    step: int
    validate: bool
    rollouts: int
    reward: float | None
    turns: float
    output_tokens: float
    failed_call_share: float | None
    compressions: float


@dataclass(frozen=True)
class Loss:
    reason: str
    count: int


def run_names(store: Store) -> list[str]:
    """The run that was created or heard from last comes first."""
    return sorted(store.runs, key=lambda name: store.runs[name].last_activity(), reverse=True)


def totals(store: Store, run: str) -> Totals:
    return store.fetch("run_totals", Totals, run=run)[0]


def step_progress(store: Store, run: str) -> list[StepProgress]:
    return store.fetch("step_progress", StepProgress, run=run)


def step_curves(store: Store, run: str) -> list[StepPoint]:
    return store.fetch("step_curves", StepPoint, run=run)


def losses(store: Store, run: str) -> list[Loss]:
    return store.fetch("run_losses", Loss, run=run)
