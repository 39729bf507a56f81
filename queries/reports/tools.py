"""How often each tool is called, how long it takes and how it fails. The tool None stands for calls that named none."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from rollscope.queries.store import Store
from rollscope.queries.store.step_cache import Answers, fetch_by_step

PERCENTILES = (0.5, 0.95, 0.99)
RESOLUTION = 10  # buckets for each factor of e, which puts a percentile of several steps within about 5%
EXAMPLES = 3


@dataclass(frozen=True)
class ToolStats:
    step: int | None
    tool: str | None
    calls: int
    failures: int
    call_percentiles: list[float] | None  # in seconds, without the time in the queue
    queue_percentiles: list[float] | None
    call_histogram: dict[int, int] | None
    queue_histogram: dict[int, int] | None


@dataclass(frozen=True)
class ErrorGroup:
    step: int | None  # the latest in which it occurs
    tool: str | None
    status: str
    signature: str  # what their messages have in common
    count: int
    examples: list[dict[str, Any]]  # each with its trajectory_id, turn, error and arguments


def tool_stats(store: Store, run: str, *, patience: float | None = None) -> Answers[ToolStats]:
    return fetch_by_step(store, run, "reports/tools/stats", ToolStats, patience=patience, resolution=RESOLUTION)


def tool_errors(store: Store, run: str, *, patience: float | None = None) -> Answers[ErrorGroup]:
    return fetch_by_step(store, run, "reports/tools/errors", ErrorGroup, patience=patience)


def combine_stats(stats: Iterable[ToolStats]) -> list[ToolStats]:
    """One for each tool, the most called first."""
    by_tool = defaultdict(list)
    for row in stats:
        by_tool[row.tool].append(row)
    return sorted((_combine(rows) for rows in by_tool.values()), key=lambda row: -row.calls)


def combine_errors(groups: Iterable[ErrorGroup]) -> list[ErrorGroup]:
    """From the oldest step to the newest, whose examples are kept. The commonest comes first."""
    combined: dict[tuple[object, ...], ErrorGroup] = {}
    for group in groups:
        key = group.tool, group.status, group.signature
        if known := combined.get(key):
            group = replace(
                group, count=group.count + known.count, examples=(group.examples + known.examples)[:EXAMPLES]
            )
        combined[key] = group
    return sorted(combined.values(), key=lambda group: -group.count)


def _combine(rows: list[ToolStats]) -> ToolStats:
    if len(rows) == 1:
        return rows[0]
    call, queue = _add(row.call_histogram for row in rows), _add(row.queue_histogram for row in rows)
    calls, failures = sum(row.calls for row in rows), sum(row.failures for row in rows)
    return ToolStats(None, rows[0].tool, calls, failures, _percentiles(call), _percentiles(queue), call, queue)


def _add(histograms: Iterable[dict[int, int] | None]) -> dict[int, int]:
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total


def _percentiles(histogram: dict[int, int]) -> list[float] | None:
    buckets = sorted(histogram)
    counts = list(accumulate(histogram[bucket] for bucket in buckets))
    if not counts:
        return None
    return [math.exp(buckets[bisect_left(counts, share * counts[-1])] / RESOLUTION) for share in PERCENTILES]
