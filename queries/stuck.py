"""Which calls are open, for how long, and why. The judgement is made here so that it works when the worker cannot."""

import time
from dataclasses import dataclass, field
from typing import Literal

from rollscope.queries.follower import writer_state
from rollscope.queries.store import Store
from rollscope.tracer.records import Heartbeat, WriterStatus

Kind = Literal["tool", "generate", "reward"]
Cause = Literal["waiting", "loop_blocked", "process_silent"]

# A long answer from a busy server takes minutes, which a tool or a scorer seldom should.
DEFAULT_THRESHOLDS: dict[Kind, float] = {"tool": 30.0, "reward": 30.0, "generate": 300.0}

CAUSES: dict[Cause, str] = {
    "waiting": "Its event loop runs, and it waits for an answer.",
    "loop_blocked": "A function holds the event loop, so no other rollout on that worker can move.",
    "process_silent": "Its process sends no heartbeat: it is frozen, holds the GIL, or cannot reach the run directory.",
}


@dataclass
class OpenCall:
    """A tool call, generate call or reward computation that has started and not ended."""

    kind: Kind
    name: str
    run: str
    trajectory_id: str
    step: int | None
    turn: int | None
    arguments: str | None
    age_seconds: float
    span_id: str
    writer: str
    host: str = ""
    pid: int = 0
    threshold_seconds: float = 0.0
    cause: Cause = "waiting"
    stack: list[str] = field(default_factory=list)  # outermost frame first
    starves: int = 0  # how many other calls it keeps from running
    starved_by: str | None = None  # the span that holds this call's event loop

    @property
    def is_stuck(self) -> bool:
        """A call that is only starved by another is not blamed."""
        return self.age_seconds >= self.threshold_seconds and self.starved_by is None


def running_calls(store: Store, *, run: str | None = None, after: float | None = None) -> list[OpenCall]:
    """Every open call, the oldest first. `after` replaces the job's own threshold."""
    now = time.time()
    calls = store.fetch("running_calls", OpenCall, run=run, now=now)
    for call in calls:
        status = store.runs[call.run].writers.get(call.writer, WriterStatus())
        call.host, call.pid = status.host, status.pid
        thresholds = (after, status.stuck_after, DEFAULT_THRESHOLDS[call.kind])
        call.threshold_seconds = next(seconds for seconds in thresholds if seconds is not None)
        _diagnose(call, status, now)
    return calls


def stuck_calls(store: Store, *, run: str | None = None, after: float | None = None) -> list[OpenCall]:
    return [call for call in running_calls(store, run=run, after=after) if call.is_stuck]


def _diagnose(call: OpenCall, status: WriterStatus, now: float) -> None:
    heartbeat = status.heartbeat or Heartbeat()
    if call.span_id in heartbeat.stack_of_span:
        call.stack = heartbeat.stacks[heartbeat.stack_of_span[call.span_id]]
    if writer_state(status, now) != "alive":
        call.cause = "process_silent"
        return
    for loop in heartbeat.blocked_loops:
        if call.span_id == loop.culprit:
            call.cause, call.stack, call.starves = "loop_blocked", loop.stack, len(loop.starved)
        # A call that was overdue before the loop stopped has a problem of its own.
        elif call.span_id in loop.starved and call.age_seconds - loop.seconds < call.threshold_seconds:
            call.cause, call.stack, call.starved_by = "loop_blocked", loop.stack, loop.culprit
