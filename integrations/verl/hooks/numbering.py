"""A rollout's number in its group. A legacy batch has none, and verl's count restarts in each worker's chunk."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

ROLLOUT_N = "__rollscope_rollout_n__"


def places_in_group(groups: Iterable[object]) -> list[int]:
    """For each row, how many of its group come before it."""
    seen: Counter[str] = Counter()
    places = []
    for group in map(str, groups):
        places.append(seen[group])
        seen[group] += 1
    return places


@contextmanager
def numbered_rollouts(batch: Any) -> Iterator[None]:
    """Give the batch a column of these numbers for a while."""
    columns = batch.non_tensor_batch
    groups = columns.get("uid", columns.get("index"))
    if ROLLOUT_N in columns or groups is None:
        yield
        return
    columns[ROLLOUT_N] = np.array(places_in_group(groups))
    try:
        yield
    finally:
        columns.pop(ROLLOUT_N, None)
