"""Where a step's time went, and which rollouts the others waited for. Times are seconds since the step began."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollscope.queries.reports.stuck import running_calls
from rollscope.queries.store import Store

PHASES = ("generating", "tool", "queued", "reward")  # Where spans overlap, the time goes to the first of these.


class Activity(NamedTuple):
    """What a rollout spends time on. Beside `PHASES` there are "other", the loop's own code, and "start"."""

    phase: str
    tool: str | None = None

    @property
    def key(self) -> str:
        return self.phase if self.tool is None else f"{self.phase}:{self.tool}"


@dataclass(frozen=True)
class Bar:
    phase: str
    start: float
    end: float
    turn: int | None
    tool: str | None
    status: str
    context: int = 0

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def activity(self) -> Activity:
        return Activity(self.phase, self.tool)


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

    @cached_property
    def seconds_by_activity(self) -> dict[Activity, float]:
        """These add up to the lane's length. Of two calls at once, the longer gets the time."""
        ranked = sorted(self.bars, key=lambda bar: (PHASES.index(bar.phase), bar.start - bar.end))
        activities = [*(bar.activity for bar in ranked), Activity("other")]
        edges = sorted((at, rank) for rank, bar in enumerate(ranked) for at in (bar.start, bar.end))
        seconds: dict[Activity, float] = defaultdict(float)
        active, last = {len(ranked)}, self.start
        for at, rank in edges:
            seconds[activities[min(active)]] += at - last
            active ^= {rank}
            last = at
        seconds[Activity("other")] += self.end - last
        return dict(seconds)

    def bars_of(self, activity: Activity) -> list[Bar]:
        return [bar for bar in self.bars if bar.activity == activity]


@dataclass(frozen=True)
class Delay:
    """The late rollouts that one activity held up most."""

    activity: Activity
    lanes: list[Lane]  # the last to finish first

    @property
    def seconds(self) -> float:
        return sum(_spent(lane)[self.activity] for lane in self.lanes)

    @property
    def calls(self) -> int:
        return sum(len(lane.bars_of(self.activity)) for lane in self.lanes)


@dataclass(frozen=True)
class Timeline:
    lanes: list[Lane]  # the last to finish first
    seconds: float
    origin: float  # when the step began, in seconds since 1970

    def awaited(self) -> list[Lane]:
        """The rollouts that were lost, or ended nearer to the step's end than to that of its first quarter.

        A fixed share such as the last tenth would miss a tail that holds more rollouts than that.
        """
        quartile = self.lanes[-1 - (len(self.lanes) - 1) // 4]
        if quartile.status == "running":
            return []
        border = (quartile.end + self.seconds) / 2
        return [lane for lane in self.lanes if lane.end > border or lane.status == "lost"]

    @property
    def tail_start(self) -> float | None:
        """When all but the awaited rollouts had finished, or None while most are running."""
        late = {lane.trajectory_id for lane in self.awaited()}
        others = [lane for lane in self.lanes if lane.trajectory_id not in late]
        if any(lane.status == "running" for lane in others):
            return None
        return max((lane.end for lane in others), default=0.0)

    def delays(self) -> list[Delay]:
        """Each awaited rollout, under the activity in which it most exceeds the others' mean. The costliest first."""
        late = self.awaited()
        names = {lane.trajectory_id for lane in late}
        others = [_spent(lane) for lane in self.lanes if lane.trajectory_id not in names]
        usual: dict[Activity, float] = defaultdict(float)
        for spent in others:
            for activity, seconds in spent.items():
                usual[activity] += seconds / len(others)
        by_activity = defaultdict(list)
        for lane in late:
            excess = {activity: seconds - usual[activity] for activity, seconds in _spent(lane).items()}
            by_activity[max(excess, key=excess.__getitem__)].append(lane)
        return sorted((Delay(*item) for item in by_activity.items()), key=lambda delay: -delay.seconds)

    def seconds_by_activity(self) -> dict[Activity, float]:
        """Of all rollouts together, the largest first."""
        total: dict[Activity, float] = defaultdict(float)
        for lane in self.lanes:
            for activity, seconds in lane.seconds_by_activity.items():
                total[activity] += seconds
        return dict(sorted(total.items(), key=lambda item: -item[1]))

    def shares(self) -> dict[str, float]:
        """By phase, of the time of all rollouts together."""
        seconds = self.seconds_by_activity()
        whole = sum(seconds.values()) or 1
        return {
            phase: sum(value for activity, value in seconds.items() if activity.phase == phase) / whole
            for phase in (*PHASES, "other")
        }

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
        writer, start, end = rollout.pop("writer"), rollout["start"], rollout["end"]
        if rollout["status"] == "running":
            end = follower.clock_of(writer)
        elif rollout["status"] == "lost" and writer in follower.writers:
            end = follower.writers[writer].heard_at
        times = {"start": start - origin, "end": max(start, end or start) - origin}
        lanes[rollout["trajectory_id"]] = Lane(**rollout | times)

    is_open = any(lane.status in ("running", "lost") for lane in lanes.values())
    queued = {call.span_id: call.queued_seconds for call in running_calls(store, run=run)} if is_open else {}
    for span in store.fetch("reports/step/spans", dict, run=run, steps=[step]):
        if lane := lanes.get(span["trajectory_id"]):
            lane.bars += _bars(span, origin, lane, queued.get(span["span_id"]) or span["queued"])
    for lane in lanes.values():  # A call can end after its worker's last heartbeat.
        lane.end = max([lane.end, *(bar.end for bar in lane.bars)])
    ordered = sorted(
        lanes.values(), key=lambda lane: (lane.status != "running", -lane.end * (lane.status != "running"), lane.start)
    )
    return Timeline(ordered, max(lane.end for lane in ordered), origin)


def _spent(lane: Lane) -> dict[Activity, float]:
    return lane.seconds_by_activity | {Activity("start"): lane.start}


def _bars(span: dict[str, Any], origin: float, lane: Lane, queued: float) -> list[Bar]:
    start = max(span["start"] - origin, lane.start)
    end = max(start, lane.end if span["end"] is None else span["end"] - origin)
    bar = Bar(span["phase"], start, end, span["turn"], span["tool"], span["status"], span["context"])
    if queued < 0.001:
        return [bar]
    # Only the sum of a call's waits is on record, so it is drawn where most of it lies: at the start.
    admitted = min(start + queued, end)
    return [replace(bar, phase="queued", end=admitted), replace(bar, start=admitted)]
