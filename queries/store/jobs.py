"""Sorts a run's writers into jobs, and works out which of their steps a later job went back and redid."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from rollscope.tracer.format.status import WriterStatus


class WriterSteps(Struct):
    """The numbered steps in which one writer has rows."""

    trained: set[int] = set()
    validated: set[int] = set()
    recorded: set[int] = set()  # with a row of any table


@dataclass
class Job:
    """One launch of training. Times are seconds since 1970, and an import has none."""

    number: int  # from 1
    writers: list[str]
    started_at: float | None = None
    ended_at: float | None = None  # None while it runs
    config: str | None = None  # a digest in configs/
    steps: WriterSteps = field(default_factory=WriterSteps)
    superseded_steps: set[int] = field(default_factory=set)
    # A resumed job first validates its checkpoint again. The training of that step stands.
    superseded_validation: set[int] = field(default_factory=set)

    @property
    def has_rollouts(self) -> bool:
        return bool(self.steps.trained or self.steps.validated)

    @property
    def first_step(self) -> int | None:
        return min(self._own_steps, default=None)

    @property
    def last_step(self) -> int | None:
        return max(self._own_steps, default=None)

    @property
    def _own_steps(self) -> set[int]:
        return self.steps.trained or self.steps.validated or self.steps.recorded


def find_jobs(
    statuses: Mapping[str, WriterStatus], running: Collection[str], steps: Mapping[str, WriterSteps]
) -> list[Job]:
    """`running` are the writers that still live. Those without a status, as an import's, are one job, and the last."""
    jobs: list[Job] = []
    for writers in _group_writers(statuses, running):
        own = [statuses[writer] for writer in writers]
        ended_at = max(status.heard_at for status in own) if set(writers).isdisjoint(running) else None
        config = next((status.config for status in own if status.config), None)
        jobs.append(Job(len(jobs) + 1, writers, own[0].started_at, ended_at, config))
    recorded = list(jobs)
    if imported := sorted(steps.keys() - statuses.keys()):
        jobs.append(Job(len(jobs) + 1, imported))
    for job in jobs:
        for part in filter(None, map(steps.get, job.writers)):
            job.steps.trained |= part.trained
            job.steps.validated |= part.validated
            job.steps.recorded |= part.recorded
    for job in recorded:
        _mark_superseded(job, recorded[job.number :])
    return jobs


def _group_writers(statuses: Mapping[str, WriterStatus], running: Collection[str]) -> list[list[str]]:
    """A trainer and the writers that name it are one job. Other writers join a job while their lives overlap."""
    trainers = {status.trainer for status in statuses.values()}
    teams = defaultdict(list)
    for writer in sorted(statuses, key=lambda writer: (statuses[writer].started_at, writer)):
        teams[statuses[writer].trainer or writer].append(writer)

    jobs: list[list[str]] = []
    lasts_until, has_trainer = -math.inf, False
    for leader, writers in teams.items():
        if statuses[writers[0]].started_at > lasts_until or (has_trainer and leader in trainers):
            jobs.append([])
            lasts_until, has_trainer = -math.inf, False
        jobs[-1] += writers
        ends = (math.inf if writer in running else statuses[writer].heard_at for writer in writers)
        lasts_until, has_trainer = max(lasts_until, *ends), has_trainer or leader in trainers
    return jobs


def _mark_superseded(job: Job, later: list[Job]) -> None:
    # A job that only adds metrics or updates to others' rollouts redoes nothing of theirs.
    redone = (
        other.steps.trained if other.has_rollouts or job.has_rollouts else other.steps.recorded for other in later
    )
    ranges: list[tuple[int, float]] = [(min(steps), max(steps)) for steps in redone if steps]
    if ranges:  # What the newest job has yet to reach is abandoned too.
        ranges[-1] = ranges[-1][0], math.inf
    job.superseded_steps = {step for step in job.steps.recorded if any(a <= step <= b for a, b in ranges)}
    validated_again = {step for other in later for step in other.steps.validated}
    job.superseded_validation = (job.steps.validated & validated_again) - job.superseded_steps
