"""A summary of the findings that is kept by step, because the audit of a whole run takes long."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import duckdb
import msgspec

from rollscope.queries.checks.catalogue import BY_QUERY
from rollscope.queries.checks.declaration import findings_sql
from rollscope.queries.checks.findings import KINDS, SEVERITIES, Finding, FindingGroup
from rollscope.queries.conversation.replay import Replay
from rollscope.queries.store import Store, step_files
from rollscope.queries.store.step_cache import Answers, Step, gather, known_rows, newest_first, steps_of_page

AUDITED_AT_ONCE = 2500  # rollouts
POOLED_AT_ONCE = 20_000

_Runs = str | list[str]
_decode = msgspec.msgpack.Decoder(list[FindingGroup]).decode


def stream_findings(
    store: Store, run: _Runs, steps: list[Step], queries: Iterable[str] = BY_QUERY
) -> Iterator[Finding]:
    """One check at a time, which takes a fraction of the memory and time of the `findings` view.

    Checks of the whole run are left out.
    """
    for query in queries:
        if BY_QUERY[query][0].by_step:
            yield from _run_check(store, run, query, steps)


def _run_check(store: Store, run: _Runs, check: str, steps: list[Step]) -> list[Finding]:
    try:
        return store.fetch(findings_sql(BY_QUERY[check]), Finding, run=run, steps=steps)
    except duckdb.OutOfMemoryException:
        if not isinstance(run, str):
            return [finding for name in run for finding in _run_check(store, name, check, steps)]
        if len(steps) > 1:
            return [finding for step in steps for finding in _run_check(store, run, check, [step])]
    detail = f"The check for {check} needs more memory on this step than the dashboard allows itself"
    advice = "Run `rollscope findings`, which has no such limit."
    return [Finding(run, "unchecked", "warning", steps[0], None, None, detail, None, None, None, check, advice)]


def _audit(store: Store, run: _Runs, steps: list[Step]) -> dict[tuple[str, Step], list[FindingGroup]]:
    alike, groups = defaultdict(list), defaultdict(list)
    for finding in stream_findings(store, run, steps):
        alike[finding.run, finding.step, finding.kind, finding.severity, finding.signature].append(finding)
    for (name, step, kind, severity, signature), found in alike.items():
        rollouts = len({finding.trajectory_id for finding in found} - {None})
        by_step = {} if step is None else {step: len(found)}
        example = min(found, key=_order)
        groups[name, step].append(FindingGroup(kind, severity, signature, len(found), rollouts, by_step, example))
    return groups


def _kept_audit(store: Store, run: str, steps: list[Step]) -> Iterator[tuple[Step, FindingGroup]]:
    """From disk, for the steps that have not changed since they were last checked."""

    def compute(batch: list[Step]) -> Iterator[tuple[Step, bytes]]:
        groups = _audit(store, run, batch)
        return ((step, msgspec.msgpack.encode(groups[run, step])) for step in batch)

    def is_whole(content: bytes) -> bool:
        return all(group.kind != "unchecked" for group in _decode(content))

    kept = step_files.by_step(store, run, "findings", checks_version(), compute, steps, AUDITED_AT_ONCE, is_whole)
    for step, content in kept:
        # A run's name depends on the folder that was opened.
        yield from ((step, replace(group, example=replace(group.example, run=run))) for group in _decode(content))


@functools.cache
def checks_version() -> str:
    """It changes with any check, and with any view that a check may read."""
    queries = Path(__file__).parents[1]
    return step_files.digest_of_files(
        [*queries.glob("checks/**/*.sql"), *queries.glob("checks/**/*.py"), *queries.glob("store/**/*.sql")]
    )


def findings_by_step(
    store: Store,
    run: str,
    *,
    steps: Iterable[Step] | None = None,
    patience: float | None = None,
) -> Answers[FindingGroup]:
    compute = functools.partial(_kept_audit, store, run)
    return gather(store, run, "findings", compute, steps=steps, patience=patience, rollouts_at_once=AUDITED_AT_ONCE)


def finding_kinds(store: Store, run: str) -> list[str]:
    """Those that a step can have. It runs no check."""
    return sorted(
        {group.kind for group in known_rows(store, run, "findings")} | {kind for kind in KINDS if KINDS[kind].by_step}
    )


def run_findings(store: Store, run: _Runs) -> list[FindingGroup]:
    """Those that belong to no step. Ask after the steps' checks, since these report the damage that those meet."""
    names = [run] if isinstance(run, str) else run
    for name in names:
        store.damaged_files(name)
    queries = [query for query, checks in BY_QUERY.items() if not checks[0].by_step]
    found = [finding for query in queries for finding in _run_check(store, run, query, []) if finding.run in names]
    return [FindingGroup(each.kind, each.severity, each.signature, 1, 0, {}, each) for each in found]


def summarise(store: Store, run: str, steps: Iterable[Step] | None = None) -> list[FindingGroup]:
    """Every finding of these steps, or of the whole run with those that belong to no step."""
    of_steps = findings_by_step(store, run, steps=steps).rows
    return combine([*of_steps, *(run_findings(store, run) if steps is None else [])])


def summarise_runs(store: Store, steps: Collection[Step] | None = None) -> dict[str, list[FindingGroup]]:
    """`summarise` for every run. Small runs are checked many at once, as planning a query is most of their cost."""
    sizes = {run: len(store.runs[run].index.step_of) for run in sorted(store.runs)}
    found = {run: summarise(store, run, steps) for run, size in sizes.items() if size >= step_files.FEWEST_ROLLOUTS}
    pools, total = defaultdict(list), 0
    for run in (run for run in sizes if run not in found):
        total += sizes[run]
        pools[total // POOLED_AT_ONCE].append(run)
    for runs in pools.values():
        own_steps = {step for run in runs for step in store.step_versions(run) if steps is None or step in steps}
        with store.preloaded(run=runs, steps=own_steps):
            audits = _audit(store, runs, list(own_steps))
        groups: dict[str, list[FindingGroup]] = defaultdict(list)
        for step in reversed(newest_first(own_steps)):
            for run in runs:
                groups[run] += audits.get((run, step), [])
        for group in run_findings(store, runs) if steps is None else []:
            groups[group.example.run].append(group)
        found |= {run: combine(groups[run]) for run in runs}
    return {run: found[run] for run in sizes}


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
    signatures = {group.signature for group in groups}
    chosen = [finding for rows in found.by_step.values() for finding in rows if finding.signature in signatures]
    return chosen[offset : offset + limit]


def findings_of_kind(store: Store, run: str, kind: str, steps: Iterable[Step]) -> Answers[Finding]:
    def compute(batch: list[Step]) -> list[tuple[Step, Finding]]:
        queries = [query for query, own in BY_QUERY.items() if kind == "unchecked" or KINDS.get(kind) in own]
        found = (finding for finding in stream_findings(store, run, batch, queries) if finding.kind == kind)
        return [(finding.step, finding) for finding in sorted(found, key=_order)]

    return gather(store, run, ("findings", kind), compute, steps=steps, rollouts_at_once=AUDITED_AT_ONCE)


def findings_of_rollout(store: Store, replay: Replay, *, patience: float | None = None) -> Answers[Finding]:
    """Those of its whole step are kept, since the next rollout to be opened is likely a neighbour."""
    store = store.holding(replay.trajectory_id)

    def compute(batch: list[Step]) -> list[tuple[Step, Finding]]:
        return [(finding.step, finding) for finding in sorted(stream_findings(store, replay.run, batch), key=_order)]

    found = gather(store, replay.run, "each finding", compute, steps=[replay.step], patience=patience)
    own = {step: [f for f in rows if f.trajectory_id == replay.trajectory_id] for step, rows in found.by_step.items()}
    return replace(found, by_step=own)


def _order(finding: Finding) -> tuple[int, str, int, int]:
    return SEVERITIES.index(finding.severity), finding.trajectory_id or "", finding.turn or 0, finding.token or 0
