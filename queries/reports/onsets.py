"""Tells a failure that began during a run from one that was always there."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

MIN_EVIDENCE = 7.0  # a log likelihood ratio: about a thousand to one against a steady rate
MIN_STEPS_BEFORE = 2  # The first is often nothing but validation.
MIN_RISE = 5.0  # times the rate before


def find_onset(counts: Mapping[int, int], steps: Sequence[int]) -> int | None:
    """The step from which something became much commoner, if it has gone on since. `steps` are the run's, ascending.

    Each step with an occurrence is tried as the border between two steady rates, and the likeliest is taken.
    """
    total = later = sum(counts.values())
    best, onset = MIN_EVIDENCE, None
    for step in sorted(counts):
        steps_before, earlier = bisect_left(steps, step), total - later
        share = 1 - steps_before / max(len(steps), 1)
        if (
            MIN_STEPS_BEFORE <= steps_before < len(steps)
            and later > 1
            and later / share >= MIN_RISE * earlier / (1 - share)
        ):
            # The occurrence that set the border is no evidence for it.
            evidence = _surprise(later - 1, (total - 1) * share) + _surprise(earlier, (total - 1) * (1 - share))
            if evidence > best:
                best, onset = evidence, step
        later -= counts[step]
    return onset if onset is not None and max(counts) >= (onset + steps[-1]) // 2 else None


def _surprise(seen: int, expected: float) -> float:
    return seen * math.log(seen / expected) if seen else 0.0
