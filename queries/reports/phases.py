"""The trainer's phases of one step, and how long it waited for rollouts."""

import math
from dataclasses import dataclass

from rollscope.queries.store import Store
from rollscope.tracer.phases import JOB_PHASE, PAUSE_PHASE

# The tail is what remains when this share of the rollouts has finished.
MOST = 0.9
# An asynchronous trainer waits for rollouts that earlier steps began. verl drops them after this many by default.
EARLIER_STEPS = 8
_WAITS = ("gen", "switch_wait", "wait_for_enough_samples")
_TITLES = {
    JOB_PHASE: "Between phases",
    PAUSE_PHASE: "Generation paused",
    "step": "Step",
    "gen": "Generation",
    "reward": "Reward",
    "old_log_prob": "Log-probs",
    "ref": "Reference log-probs",
    "values": "Values",
    "adv": "Advantages",
    "update_critic": "Critic update",
    "update_actor": "Actor update",
    "update_weights": "Weight sync",
    "param_sync": "Weight sync",
    "save_checkpoint": "Checkpoint",
    "testing": "Validation",
    "rollouter/validate_time": "Validation",
    "assemble_batch": "Batch assembly",
}


@dataclass(frozen=True)
class PhaseSpan:
    name: str
    title: str
    status: str
    depth: int  # how many of the step's phases enclose it
    start: float  # seconds since 1970, on the trainer's clock
    end: float  # now for one that runs, and its last heartbeat for one that was lost
    error: str | None
    traceback: str | None
    writer: str = ""


@dataclass(frozen=True)
class RolloutWait:
    seconds: float  # for which the trainer waited for its batch
    tail_seconds: float  # of those, for which it waited for only the last rollouts
    tail_rollouts: int
    step_seconds: float

    @property
    def sentence(self) -> str:
        waited = (
            f"The trainer's GPUs waited {self.seconds:,.1f} s for rollouts, of the step's {self.step_seconds:,.1f} s."
        )
        last = f"last {self.tail_rollouts:,} rollouts" if self.tail_rollouts > 1 else "last rollout"
        return waited + f" The {last} took {self.tail_seconds:,.1f} s of that." * bool(self.tail_rollouts)


def step_phases(store: Store, run: str, step: int | None) -> list[PhaseSpan]:
    """In order of their start."""
    follower, depths, phases = store.runs[run], dict[str, int](), []
    for row in store.fetch("reports/trainer/phases", dict, run=run, step=step, steps=[step]):
        depth = depths.get(row.pop("parent_span_id"), 0)
        depths[row.pop("span_id")] = depth + (row["name"] != JOB_PHASE)
        if row["end"] is None:
            status = follower.writers.get(row["writer"])
            last_seen = follower.clock_of(row["writer"]) if row["status"] == "running" else status and status.heard_at
            row["end"] = max(row["start"], last_seen or 0.0)
        if row["name"] == JOB_PHASE:
            row["start"] = row["end"]  # Only its crash belongs to this step.
        phases.append(PhaseSpan(**row, title=_TITLES.get(row["name"]) or row["name"], depth=depth))
    return sorted(phases, key=lambda phase: phase.start)


def rollout_wait(store: Store, run: str, step: int | None) -> RolloutWait | None:
    """None if the step has no phase in which the trainer waits for its batch."""
    phases = [phase for phase in step_phases(store, run, step) if phase.name != PAUSE_PHASE]
    waits = [phase for phase in phases if phase.name in _WAITS]
    if step is None or not waits:
        return None
    steps = [phase for phase in phases if phase.name == "step"] or phases
    start, end = min(phase.start for phase in steps), max(phase.end for phase in steps)

    errors = store.runs[run].clock_errors
    rows = store.fetch("reports/trainer/rollout_ends", dict, run=run, steps=range(step - EARLIER_STEPS, step + 1))
    ends = (row["end"] - errors.get(row["writer"], 0.0) + errors.get(waits[0].writer, 0.0) for row in rows)
    awaited = sorted(at for at in ends if start <= at <= waits[-1].end)
    most = min(math.ceil(MOST * len(awaited)), len(awaited) - 1)
    tail = awaited[most - 1 :] if most > 0 and waits[-1].status == "ok" else [start]
    tail_seconds = sum(max(min(wait.end, tail[-1]) - max(wait.start, tail[0]), 0.0) for wait in waits)
    return RolloutWait(sum(wait.end - wait.start for wait in waits), tail_seconds, len(tail) - 1, end - start)
