"""Judges open calls by their writer's status: which are stuck, why, and which share one cause.

Readers use it, and so does the scribe for the training log. Neither needs the recording process to be alive.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rollscope.tracer.format.status import Activity, Blockage, WriterStatus
from rollscope.tracer.stuck.thresholds import FLOOR, CallKind, threshold
from rollscope.tracer.text import one_line

Cause = Literal["waiting", "loop_blocked", "process_silent"]
# A call is starved when another holds its event loop or its interpreter. It is not blamed.
State = Literal["running", "queued", "starved", "stuck"]

SILENT_AFTER = 2.5  # five missed heartbeats
SHOWN_ARGUMENT_CHARACTERS = 400


@dataclass
class OpenCall:
    """A tool call, generate call or reward computation that has started and not ended."""

    kind: CallKind
    name: str
    run: str
    trajectory_id: str
    step: int | None
    turn: int | None
    arguments: str | None
    span_id: str
    writer: str
    started_at: float  # on its writer's clock
    state: State = "running"
    cause: Cause = "waiting"
    age_seconds: float = 0.0
    queued_seconds: float = 0.0
    threshold_seconds: float = 0.0
    stack: list[str] = field(default_factory=list)  # the outermost frame first
    host: str = ""
    pid: int = 0
    process_died: bool = False
    server: str | None = None
    last_progress: str | None = None
    starves: int = 0  # how many other calls it keeps from running


def diagnose(
    calls: list[OpenCall],
    status: WriterStatus,
    now: float,
    slow_seconds: Mapping[str, float],
    after: float | None = None,
) -> None:
    """Fill in the calls of one writer. `now` is on that writer's clock, and `after` replaces every threshold."""
    heartbeat, silence = status.heartbeat, now - status.heard_at
    configured = status.stuck_after if after is None else {"default": after}
    blockages = heartbeat.blocked_loops
    cause: Cause = "loop_blocked"
    if status.exited or silence > SILENT_AFTER:
        seen = status.frozen or Blockage(0, [], None)
        culprit = seen.culprit if any(call.span_id == seen.culprit for call in calls) else None
        starved = [call.span_id for call in calls if call.span_id != culprit]
        blockages, cause = [Blockage(silence, seen.stack, culprit, starved)], "process_silent"
    blocked = {span: item for item in blockages for span in (item.culprit, *item.starved)}

    for call in calls:
        activity = heartbeat.activities.get(call.span_id) or Activity()
        call.host, call.pid, call.process_died = status.host, status.pid, status.exited
        call.server, call.last_progress = activity.server, activity.progress
        call.stack = [] if activity.stack is None else heartbeat.stacks[activity.stack]
        call.age_seconds = max(now - call.started_at, 0.0)
        call.queued_seconds = activity.queued_seconds + silence * activity.is_queued
        call.threshold_seconds = threshold(call.kind, call.name, configured, slow_seconds)
        overdue = call.age_seconds - call.queued_seconds - call.threshold_seconds
        call.state = "queued" if activity.is_queued else "stuck" if overdue >= 0 else "running"

        blockage = blocked.get(call.span_id)
        is_culprit = blockage is not None and blockage.culprit == call.span_id
        # A call that was overdue before another one stopped the loop has a problem of its own.
        if blockage is None or (blockage.culprit and not is_culprit and overdue > blockage.seconds + SILENT_AFTER):
            continue
        call.cause, call.stack = cause, blockage.stack or call.stack
        if blockage.culprit and not is_culprit:
            call.state = "starved"
            continue
        call.starves = len(blockage.starved) * is_culprit
        # However patient one is with this call, a worker that stands still holds up all of its rollouts.
        if blockage.seconds >= configured.get("default", FLOOR["tool"]) or (status.exited and after is None):
            call.state = "stuck"


@dataclass
class Problem:
    """The stuck calls that share one cause, the oldest first."""

    key: tuple[object, ...]  # stays the same for as long as the problem lasts
    calls: list[OpenCall]
    waiting_groups: str | None = None

    @property
    def headline(self) -> str:
        oldest, count = self.calls[0], len(self.calls)
        names = {f"{call.kind} {call.name}" if call.kind == "tool" else call.kind for call in self.calls}
        subject = f"{count} call{'s' * (count > 1)}" + (f" to {names.pop()}" if len(names) == 1 else "")
        held_up = f", holding up {oldest.starves} more" if oldest.starves else ""
        return one_line(
            f"{subject} open for {'up to ' * (count > 1)}{oldest.age_seconds:.0f} s{held_up} ({oldest.cause})"
        )

    @property
    def explanation(self) -> str:
        """Our own words only."""
        oldest = self.calls[0]
        if oldest.cause == "waiting":
            return "The worker runs, and waits for an answer."
        if oldest.cause == "loop_blocked":
            return "One function holds the event loop, so no other rollout on that worker can move."
        if oldest.process_died:
            return "The worker has died, and its rollouts are lost."
        return "The worker sends no heartbeat: it is frozen, holds the GIL, or cannot reach the run directory."

    @property
    def details(self) -> list[str]:
        oldest = self.calls[0]
        workers = len({call.writer for call in self.calls})
        arguments = oldest.arguments or ""
        facts = {
            "at": (_telling_frame(oldest.stack) or "").rpartition("site-packages/")[2],
            "arguments": arguments[:SHOWN_ARGUMENT_CHARACTERS] + "…" * (len(arguments) > SHOWN_ARGUMENT_CHARACTERS),
            "server": oldest.server,
            "last progress": oldest.last_progress,
            "worker": f"process {oldest.pid} on {oldest.host}" + f", and {workers - 1} more" * (workers > 1),
            "rollout": f"{oldest.trajectory_id}, step {oldest.step}" + f" of {oldest.run}" * bool(oldest.run),
            "still waiting": self.waiting_groups,
        }
        return [one_line(f"{label}: {fact}") for label, fact in facts.items() if fact]

    def describe(self) -> str:
        return "\n  ".join([self.headline, self.explanation, *self.details])


def group_by_cause(calls: Iterable[OpenCall]) -> list[Problem]:
    groups = defaultdict(list)
    for call in sorted(calls, key=lambda call: -call.age_seconds):
        if call.state == "stuck":
            subject = (call.kind, call.name) if call.cause == "waiting" else (call.writer,)
            groups[call.run, call.cause, *subject].append(call)
    return [Problem(key, members) for key, members in groups.items()]


class Episodes:
    """Tells when each problem starts and when it clears, once each."""

    def __init__(self, clear_after: float) -> None:
        """A problem clears after `clear_after` seconds away, since it often leaves for just a moment."""
        self._clear_after = clear_after
        self._last_seen: dict[tuple[object, ...], tuple[float, Problem]] = {}

    def update(self, problems: list[Problem], now: float) -> list[str]:
        messages = [f"STUCK: {problem.describe()}" for problem in problems if problem.key not in self._last_seen]
        self._last_seen |= {problem.key: (now, problem) for problem in problems}
        for key, (seen_at, problem) in list(self._last_seen.items()):
            if now - seen_at > self._clear_after:
                del self._last_seen[key]
                messages.append(f"CLEARED: {problem.headline} {one_line(problem.calls[0].run)}".rstrip())
        return messages


def _telling_frame(stack: list[str]) -> str | None:
    """The innermost frame outside the machinery of waiting."""
    machinery = (
        "/asyncio/",
        "/anyio/",
        "/threading.py",
        "/concurrent/futures/",
        "/socket.py",
        "/ssl.py",
        "/re/__init__.py",
    )
    return next((frame for frame in reversed(stack) if not any(part in frame for part in machinery)), None)
