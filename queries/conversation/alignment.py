"""Finds the runs of tokens that two versions of a context have in common.

Short contexts are matched line by line, which is exact and quadratic. A long one is first cut at the long runs that it
plainly shares, so a window that slides by one turn costs a few passes over its ids.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.int32]

SHORT_TOKENS = 4000  # in both together
MAX_LINE_PAIRS = 25_000_000  # 100 MB. Beyond it, a part with no long common run counts as replaced.
PROBE_TOKENS = 32
# Where in the new part to take the probes: the middle first, so that the parts halve.
_PROBE_PLACES = [numerator / 2**level for level in range(1, 5) for numerator in range(1, 2**level, 2)]


class Run(NamedTuple):
    old: int
    new: int
    length: int


def common_runs(before: Ids, after: Ids, ends_line: Callable[[int], bool]) -> list[Run]:
    """In order in both, with none empty and no two adjacent."""
    found: list[Run] = []
    parts = [(0, len(before), 0, len(after))]
    while parts:
        a, b, c, d = parts.pop()
        old, new = before[a:b], after[c:d]
        if not len(old) or not len(new):
            continue
        if len(old) + len(new) <= SHORT_TOKENS:
            runs = _by_lines(old, new, ends_line)
        elif cuts := _at_the_ends(old, new) or _anchor(old, new):
            found += [Run(a + run.old, c + run.new, run.length) for run in cuts]
            parts += [(a + w, a + x, c + y, c + z) for w, x, y, z in _gaps(cuts, len(old), len(new))]
            continue
        else:
            runs = _by_lines(old, new, ends_line)
        found += [Run(a + run.old, c + run.new, run.length) for run in runs]

    joined: list[Run] = []
    for run in sorted(found):
        if joined and run[:2] == (joined[-1].old + joined[-1].length, joined[-1].new + joined[-1].length):
            joined[-1] = joined[-1]._replace(length=joined[-1].length + run.length)
        else:
            joined.append(run)
    return joined


def find_last(ids: Ids, part: Ids) -> int | None:
    data, wanted = ids.tobytes(), part.tobytes()
    at = data.rfind(wanted) if wanted else -1
    while at > 0 and at % ids.itemsize:
        at = data.rfind(wanted, 0, at + len(wanted) - 1)
    return at // ids.itemsize if at >= 0 else None


def _shared_start(old: Ids, new: Ids) -> int:
    length = min(len(old), len(new))
    differs = old[:length] != new[:length]
    return int(differs.argmax()) if differs.any() else length


def _at_the_ends(old: Ids, new: Ids) -> list[Run]:
    head = _shared_start(old, new)
    tail = _shared_start(old[head:][::-1], new[head:][::-1])
    return [run for run in (Run(0, 0, head), Run(len(old) - tail, len(new) - tail, tail)) if run.length]


def _anchor(old: Ids, new: Ids) -> list[Run]:
    """A run that is surely kept: it has a probe that occurs once in each, or it is most of the shorter part.

    Turns look alike, so merely the longest run could pair a turn with the wrong one.
    """
    for place in _PROBE_PLACES if len(new) >= PROBE_TOKENS else ():
        start = int(place * (len(new) - PROBE_TOKENS))
        probe = new[start : start + PROBE_TOKENS]
        if (at := find_last(old, probe)) is None:
            continue
        back = _shared_start(old[:at][::-1], new[:start][::-1])
        run = Run(at - back, start - back, back + _shared_start(old[at:], new[start:]))
        if 2 * run.length > min(len(old), len(new)) or all(
            ids.tobytes().count(probe.tobytes()) == 1 for ids in (old, new)
        ):
            return [run]
    return []


def _gaps(runs: list[Run], old_length: int, new_length: int) -> Iterator[tuple[int, int, int, int]]:
    for first, second in pairwise([Run(0, 0, 0), *runs, Run(old_length, new_length, 0)]):
        yield first.old + first.length, second.old, first.new + first.length, second.new


def _by_lines(old: Ids, new: Ids, ends_line: Callable[[int], bool]) -> list[Run]:
    """Whole lines are matched first, since single tokens would match all over by chance."""
    old_lines, new_lines = _lines(old, ends_line), _lines(new, ends_line)
    old_starts, new_starts = ([0, *accumulate(map(len, lines))] for lines in (old_lines, new_lines))
    runs = [Run(old_starts[i], new_starts[j], len(old_lines[i])) for i, j in _matching_lines(old_lines, new_lines)]
    for a, b, c, d in list(_gaps(runs, len(old), len(new))):
        if a < b and c < d:
            runs += [Run(a + run.old, c + run.new, run.length) for run in _at_the_ends(old[a:b], new[c:d])]
    return runs


def _matching_lines(old: list[tuple[int, ...]], new: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    """The pairs of equal lines that keep the most tokens."""
    if len(old) * len(new) > MAX_LINE_PAIRS or set(old).isdisjoint(new):
        return []
    codes = {line: code for code, line in enumerate(new)}
    new_codes = np.array([codes[line] for line in new], np.int32)
    most = np.zeros((len(old) + 1, len(new) + 1), np.int32)  # tokens that can be kept from these two lines on
    for i in reversed(range(len(old))):
        paired = most[i + 1, 1:] + len(old[i]) * (new_codes == codes.get(old[i], -1))
        most[i, :-1] = np.maximum.accumulate(np.maximum(paired, most[i + 1, :-1])[::-1])[::-1]

    pairs, i, j = [], 0, 0
    while i < len(old) and j < len(new):
        if old[i] == new[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif most[i + 1, j] >= most[i, j + 1]:
            i += 1
        else:
            j += 1
    return pairs


def _lines(ids: Ids, ends_line: Callable[[int], bool]) -> list[tuple[int, ...]]:
    tokens: list[int] = ids.tolist()
    breaks = set(filter(ends_line, set(tokens)))
    ends = [index for index, token in enumerate(tokens, 1) if token in breaks]
    return [tuple(tokens[start:end]) for start, end in pairwise([0, *ends, len(tokens)]) if end > start]
