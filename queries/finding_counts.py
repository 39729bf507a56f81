"""A summary of the findings that is kept by step, because the audit of a whole run takes long."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rollscope.queries.by_step import Answers, Enough, Step, fetch_by_step, gather, newest_first, steps_of_page
from rollscope.queries.findings import SEVERITIES, Finding, FindingGroup
from rollscope.queries.replay import Replay
from rollscope.queries.store import Store

AUDITED_AT_ONCE = 2  # steps, since the audit holds much of them in memory


def findings_by_step(
    store: Store,
    run: str,
    *,
    steps: Iterable[Step] | None = None,
    patience: float | None = None,
    enough: Enough[FindingGroup] | None = None,
) -> Answers[FindingGroup]:
    """The recorder's losses are left out, as they belong to no step."""

    def compute(batch: list[Step]) -> Iterator[tuple[Step, FindingGroup]]:
        for row in store.fetch("overview/finding_counts", dict, run=run, steps=batch):
            step = row.pop("step")
            by_step = {} if step is None else {step: row["count"]}
            yield step, FindingGroup(**row | {"by_step": by_step, "example": Finding(**row["example"])})

    return gather(
        store, run, "findings", compute, steps=steps, patience=patience, enough=enough, largest_batch=AUDITED_AT_ONCE
    )


def combine(groups: Iterable[FindingGroup]) -> list[FindingGroup]:
    """From the oldest step to the newest, whose example is kept. The most severe comes first, then the commonest."""
    alike = defaultdict(list)
    for group in groups:
        alike[group.kind, group.severity, group.signature].append(group)
    combined = [
        FindingGroup(
            *key,
            count=sum(group.count for group in members),
            rollouts=sum(group.rollouts for group in members),
            by_step={step: count for group in members for step, count in group.by_step.items()},
            example=members[-1].example,
        )
        for key, members in alike.items()
    ]
    return sorted(combined, key=lambda g: (SEVERITIES.index(g.severity), -g.count, g.kind, g.signature or ""))


def latest_findings(store: Store, run: str, groups: list[FindingGroup], *, offset: int, limit: int) -> list[Finding]:
    """A page of the findings behind groups of one kind, the newest first. Only the steps of that page are read."""
    counts: Counter[Step] = Counter()
    for group in groups:
        counts.update(group.by_step)
        counts[None] += group.count - sum(group.by_step.values())
    steps, offset = steps_of_page({step: counts[step] for step in newest_first(+counts)}, offset, limit)
    found = findings_of_kind(store, run, groups[0].kind, steps)
    return [finding for rows in found.by_step.values() for finding in rows][offset : offset + limit]


def findings_of_kind(store: Store, run: str, kind: str, steps: Iterable[Step]) -> Answers[Finding]:
    return fetch_by_step(store, run, "overview/findings", Finding, steps=steps, kind=kind)


def findings_of_rollout(store: Store, replay: Replay, *, patience: float | None = None) -> Answers[Finding]:
    """Those of its whole step are kept, since the next rollout to be opened is likely a neighbour."""
    found = fetch_by_step(
        store, replay.run, "overview/findings", Finding, steps=[replay.step], patience=patience, kind=None
    )
    own = {step: [f for f in rows if f.trajectory_id == replay.trajectory_id] for step, rows in found.by_step.items()}
    return replace(found, by_step=own)
