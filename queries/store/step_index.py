"""Which segments hold each step of a run, and when each step last changed."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rollscope.tracer.format.contents import StepContents
from rollscope.tracer.format.layout import SegmentId

Step = int | None

# One counter for the process, so that what was cached under one store's version never passes for another's.
_versions = itertools.count(1)


@dataclass(frozen=True)
class Selection:
    """Where the rows of some steps are. An update counts as of its rollout's step, which may be before its own."""

    steps: set[Step]
    segments: set[SegmentId]
    update_segments: set[SegmentId]
    groups_trained_outside: set[str]
    groups_from_outside: set[str]


class StepIndex:
    def __init__(self) -> None:
        self.versions: dict[Step, int] = {}
        self.step_of: dict[str, Step] = {}  # by trajectory
        self._segments: dict[Step, set[SegmentId]] = defaultdict(set)
        self._groups: dict[Step, set[str]] = defaultdict(set)
        self._updated_groups: dict[Step, set[str]] = defaultdict(set)
        self._rollout_step: dict[str, Step] = {}  # by group
        self._update_steps: dict[str, tuple[Step, ...]] = {}  # by group

    def add(self, segment: SegmentId, contents: Iterable[StepContents]) -> None:
        for part in contents:
            self._segments[part.step].add(segment)
            self.step_of |= dict.fromkeys(part.trajectories, part.step)
            self._groups[part.step].update(part.groups)
            self._rollout_step |= dict.fromkeys(part.groups, part.step)
            for group in set(part.updated_groups) - self._updated_groups[part.step]:
                self._updated_groups[part.step].add(group)
                self._update_steps[group] = (*self._update_steps.get(group, ()), part.step)

    def touch(self, contents: Iterable[StepContents]) -> None:
        """Give these steps a new version, and those whose rollouts their updates are about."""
        version = next(_versions)
        for part in contents:
            self.versions[part.step] = version
            for group in part.updated_groups:
                self.versions[self._rollout_step.get(group, part.step)] = version

    def select(self, steps: Iterable[Step]) -> Selection:
        inside = self.versions.keys() & steps
        groups = {group for step in inside for group in self._groups[step]}
        trained_outside = {group for group in groups if not inside.issuperset(self._update_steps.get(group, ()))}
        updated = {group for step in inside for group in self._updated_groups[step]}
        update_steps = inside.union(*(self._update_steps[group] for group in trained_outside))
        return Selection(
            inside,
            self._segments_of(inside),
            self._segments_of(update_steps),
            trained_outside,
            {group for group in updated - groups if group in self._rollout_step},
        )

    def steps_in(self, segments: set[SegmentId]) -> set[Step]:
        return {step for step, holders in self._segments.items() if not holders.isdisjoint(segments)}

    def steps_of(self, writers: set[str]) -> set[Step]:
        return {step for step, holders in self._segments.items() if any(held.writer in writers for held in holders)}

    def _segments_of(self, steps: set[Step]) -> set[SegmentId]:
        return set().union(*(self._segments[step] for step in steps))
