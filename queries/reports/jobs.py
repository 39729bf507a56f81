"""A run's jobs: where training was restarted, what was abandoned, and what changed in the config."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollscope.queries.store import Store


@dataclass(frozen=True)
class ConfigChange:
    """A value is None where the key is not set."""

    key: str  # dotted, as in an override
    before: Any
    after: Any

    def __str__(self) -> str:
        return (
            f"{self.key}: {json.dumps(self.before, ensure_ascii=False)} → {json.dumps(self.after, ensure_ascii=False)}"
        )


@dataclass(frozen=True)
class JobReport:
    """Times are seconds since 1970. `store.attempt(job)` reads a job with its superseded steps."""

    job: int
    started_at: float | None
    ended_at: float | None
    first_step: int | None
    last_step: int | None
    superseded_steps: list[int]
    is_restart: bool  # It has rollouts, and so has a job before it.
    config_changes: list[ConfigChange] | None  # since that job, or None if a config is not on record


def jobs_of(store: Store, run: str) -> list[JobReport]:
    reports, previous = [], None
    for job in store.runs[run].jobs:
        is_restart = previous is not None and job.has_rollouts and job.started_at is not None
        changes = None
        if previous is not None and is_restart:
            changes = config_changes(config_of(store, run, previous.number), config_of(store, run, job.number))
        steps = job.first_step, job.last_step, sorted(job.superseded_steps)
        reports.append(JobReport(job.number, job.started_at, job.ended_at, *steps, is_restart, changes))
        previous = job if job.has_rollouts else previous
    return reports


def config_of(store: Store, run: str, job: int | None = None) -> dict[str, Any] | None:
    """A job's config by dotted key, by default the newest on record. None if there is none, or it is damaged."""
    follower = store.runs[run]
    digests = [each.config for each in follower.jobs if job in (None, each.number) and (each.config or "").isalnum()]
    try:
        return dict(_leaves(json.loads(follower.directory.asset("configs", str(digests[-1])).read_bytes()), ()))
    except (IndexError, OSError, ValueError, RecursionError):
        return None


def config_changes(before: dict[str, Any] | None, after: dict[str, Any] | None) -> list[ConfigChange] | None:
    if before is None or after is None:
        return None
    keys = sorted(before.keys() | after.keys())
    return [ConfigChange(key, before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)]


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not any(key.startswith("$") for key in value):
        for key, member in value.items():
            yield from _leaves(member, (*path, key))
    else:
        yield ".".join(path), value
