"""Which calls are open, for how long, and why. This works when the worker is frozen or dead."""

import time
from collections import defaultdict
from dataclasses import dataclass

from rollscope.queries.store import Store
from rollscope.queries.store.follower import MAX_CLOCK_ERROR
from rollscope.tracer.stuck.diagnosis import OpenCall, Problem, diagnose, group_by_cause

SHOWN_GROUPS = 4
STATUS_PATIENCE = 1.2  # Two of a scribe's statuses.


@dataclass(frozen=True)
class _WaitingGroup:
    group_id: str | None
    unfinished: int
    rollouts: int
    groups_in_step: int


def running_calls(store: Store, *, run: str | None = None, after: float | None = None) -> list[OpenCall]:
    """Every open call, the oldest first, with those of a worker that has just died. `after` replaces the thresholds."""
    calls: list[OpenCall] = []
    for name in store.runs if run is None else [run]:
        follower = store.runs[name]
        statuses = dict(follower.writers)
        found = []
        if any(not status.exited for status in statuses.values()):
            found += store.fetch(
                "reports/stuck/running_calls", OpenCall, run=name, steps=()
            )  # It reads no sealed file.
        if killed := follower.just_killed():
            steps = store.last_steps_of(name, killed)
            found += store.fetch("reports/stuck/lost_calls", OpenCall, run=name, steps=steps, writers=killed)
        by_writer = defaultdict(list)
        for call in found:
            by_writer[call.writer].append(call)

        # A worker that has not used a tool yet goes by the others, and a resumed job by the one before it.
        slow_seconds: dict[str, float] = {}
        for status in sorted(statuses.values(), key=lambda status: status.started_at):
            slow_seconds |= status.heartbeat.slow_seconds
        for writer in by_writer.keys() & statuses.keys():
            status = statuses[writer]
            diagnose(
                by_writer[writer],
                status,
                follower.clock_of(writer),
                slow_seconds | status.heartbeat.slow_seconds,
                after,
            )
            calls += by_writer[writer]
    return sorted(calls, key=lambda call: -call.age_seconds)


def stuck_calls(store: Store, *, run: str | None = None, after: float | None = None) -> list[OpenCall]:
    return [call for call in running_calls(store, run=run, after=after) if call.state == "stuck"]


def problems(store: Store, *, run: str | None = None, after: float | None = None) -> list[Problem]:
    """The stuck calls, as one problem for each cause."""
    return problems_among(store, running_calls(store, run=run, after=after))


def problems_among(store: Store, calls: list[OpenCall]) -> list[Problem]:
    found = group_by_cause(calls)
    for problem in found:
        oldest = problem.calls[0]
        groups = store.fetch("reports/stuck/waiting_groups", _WaitingGroup, run=oldest.run, id=oldest.trajectory_id)
        if groups and groups[0].group_id is not None:
            listed = [
                f"{(g.group_id or '')[:13]} ({g.unfinished} of {g.rollouts} rollouts)" for g in groups[:SHOWN_GROUPS]
            ]
            more = ", …" * (len(groups) > SHOWN_GROUPS)
            problem.waiting_groups = (
                f"{len(groups)} of the step's {groups[0].groups_in_step} groups: {', '.join(listed)}{more}"
            )
    return found


def confirm_silence(store: Store) -> None:
    """For a reader that looks only once. If its own clock is off, only a second look tells silence from that."""
    for follower in store.runs.values():
        for writer, status in follower.writers.items():
            is_recent = follower.clock_of(writer) - status.updated_at < MAX_CLOCK_ERROR
            if is_recent and follower.state_of(writer) in ("silent", "lost"):
                time.sleep(STATUS_PATIENCE)
                store.refresh()
                return
