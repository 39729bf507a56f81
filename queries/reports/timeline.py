"""Where a step's time went, and which rollouts the others waited for. Times are seconds since the step began."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollscope.queries.reports.stuck import running_calls
from rollscope.queries.store import Store

PHASES = ("generating", "tool", "queued", "reward")  # Where spans overlap, the time goes to the first of these.
MOST = 0.9  # The tail begins when this share of the rollouts has finished.


@dataclass(frozen=True)
class Bar:
    phase: str
    start: float
    end: float
    turn: int | None
    tool: str | None
    status: str

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Lane:
    trajectory_id: str
    group_id: str | None
    sample_index: int | None
    rollout_n: int | None
    status: str
    reward: float | None
    start: float
    end: float
    bars: list[Bar] = field(default_factory=list)

    def seconds_by_phase(self) -> dict[str, float]:
        """These add up to the lane's length. "other" is the loop's own work, and its waits for the event loop."""
        edges = sorted((at, sign, bar.phase) for bar in self.bars for at, sign in ((bar.start, 1), (bar.end, -1)))
        seconds = dict.fromkeys((*PHASES, "other"), 0.0)
        active: Counter[str] = Counter()
        last = self.start
        for at, sign, phase in edges:
            seconds[next((name for name in PHASES if active[name] > 0), "other")] += at - last
            active[phase] += sign
            last = at
        seconds["other"] += self.end - last
        return seconds


@dataclass(frozen=True)
class Timeline:
    lanes: list[Lane]  # the last to finish first
    seconds: float

    @property
    def tail_start(self) -> float | None:
        """When most rollouts had finished, or None if they have not yet."""
        lane = self.lanes[len(self.lanes) - min(math.ceil(MOST * len(self.lanes)), max(len(self.lanes) - 1, 1))]
        return None if lane.status == "running" else lane.end

    def awaited(self) -> list[Lane]:
        """The rollouts of the tail."""
        start = self.tail_start
        return [] if start is None else [lane for lane in self.lanes if lane.end > start]

    def shares(self) -> dict[str, float]:
        """Of the time of all rollouts together."""
        by_lane = [lane.seconds_by_phase() for lane in self.lanes]
        seconds = {phase: sum(lane[phase] for lane in by_lane) for phase in by_lane[0]}
        return {phase: value / (sum(seconds.values()) or 1) for phase, value in seconds.items()}

    def activity(self, moments: int) -> dict[str, list[int]]:
        """How many spans of each phase were open, at evenly spaced moments."""
        times = (np.arange(moments) + 0.5) * self.seconds / moments
        counts = {}
        for phase in PHASES:
            bars = [bar for lane in self.lanes for bar in lane.bars if bar.phase == phase]
            begun, ended = (
                np.searchsorted(np.sort([getattr(bar, edge) for bar in bars]), times) for edge in ("start", "end")
            )
            counts[phase] = (begun - ended).tolist()
        return counts


def load_timeline(store: Store, run: str, step: int | None, validate: bool) -> Timeline | None:
    """None if the step has no rollout with times."""
    rollouts = store.fetch("reports/step/lanes", dict, run=run, steps=[step], validate=validate)
    if not rollouts:
        return None
    origin, follower = min(rollout["start"] for rollout in rollouts), store.runs[run]
    lanes = {}
    for rollout in rollouts:
        now = follower.clock_of(rollout.pop("writer"))
        start, end = rollout["start"], now if rollout["status"] == "running" else rollout["end"] or rollout["start"]
        lanes[rollout["trajectory_id"]] = Lane(**rollout | {"start": start - origin, "end": max(start, end) - origin})

    is_running = any(lane.status == "running" for lane in lanes.values())
    queued = {call.span_id: call.queued_seconds for call in running_calls(store, run=run)} if is_running else {}
    for span in store.fetch("reports/step/spans", dict, run=run, steps=[step]):
        if lane := lanes.get(span["trajectory_id"]):
            lane.bars += _bars(span, origin, lane, queued.get(span["span_id"]) or span["queued"])
    for lane in lanes.values():  # A lost rollout has no end but its last sign of life.
        lane.end = max([lane.end, *(bar.end for bar in lane.bars)])
    ordered = sorted(
        lanes.values(), key=lambda lane: (lane.status != "running", -lane.end * (lane.status != "running"), lane.start)
    )
    return Timeline(ordered, max(lane.end for lane in ordered))


def _bars(span: dict[str, Any], origin: float, lane: Lane, queued: float) -> list[Bar]:
    start = max(span["start"] - origin, lane.start)
    end = max(start, lane.end if span["end"] is None else span["end"] - origin)
    bar = Bar(span["phase"], start, end, span["turn"], span["tool"], span["status"])
    if queued < 0.001:
        return [bar]
    # Only the sum of a call's waits is on record, so it is drawn where most of it lies: at the start.
    admitted = min(start + queued, end)
    return [replace(bar, phase="queued", end=admitted), replace(bar, start=admitted)]
