"""A run's rollouts, filtered and paged in SQL."""

from dataclasses import asdict, dataclass

from rollscope.queries.store import Store


@dataclass(frozen=True)
class RolloutFilter:
    step: int | None = None
    validate: bool | None = None
    status: str | None = None
    end_reason: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    call_status: str | None = None  # at least one of its tool calls has this status
    compressed: bool = False


@dataclass(frozen=True)
class FilterChoices:
    steps: list[int]
    statuses: list[str]
    end_reasons: list[str]
    call_statuses: list[str]


@dataclass(frozen=True)
class Rollout:
    trajectory_id: str
    step: int | None
    validate: bool
    group_id: str | None
    sample_index: int | None
    rollout_n: int | None
    status: str
    end_reason: str | None
    reward: float | None
    seconds: float | None
    turns: int
    failed_calls: int
    compressions: int


def filter_choices(store: Store, run: str) -> FilterChoices:
    return store.fetch("filter_choices", FilterChoices, run=run)[0]


def count_rollouts(store: Store, run: str, where: RolloutFilter) -> int:
    return int(store.fetch("rollouts_count", dict, run=run, **asdict(where))[0]["count"])


def list_rollouts(store: Store, run: str, where: RolloutFilter, *, page: int = 0, page_size: int = 50) -> list[Rollout]:
    """The newest first."""
    return store.fetch("rollouts", Rollout, run=run, page_size=page_size, offset=page * page_size, **asdict(where))
