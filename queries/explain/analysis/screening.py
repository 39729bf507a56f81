"""Narrows tens of thousands of behaviours down to the few hundred that may have changed, or be reinforced.

It goes through the summaries three times, so memory does not grow with the text: to choose the behaviours to count,
to count them, and to note which rollouts have the candidates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from rollscope.queries.explain.analysis.onsets import Design, critical_z
from rollscope.queries.explain.analysis.table import Table
from rollscope.queries.explain.arrays import Array, ratio
from rollscope.queries.explain.features.behaviours import FAMILIES, Name
from rollscope.queries.explain.features.phrases import CHANNELS, channel_of
from rollscope.queries.explain.features.summaries import Postings, decode_names

COUNTED = 40_000
TALLIED_AT_ONCE = 2_000_000
FEWEST_ROLLOUTS = 4
CANDIDATES_OF_A_FAMILY = 80
ALIASES = 16
QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
RISING = 1.15  # What takes over says more than what it pushes out.
# Training may reward a behaviour for only part of a run. These are in eighths of it.
PERIODS = ((0, 8), (0, 4), (4, 8), (6, 8), (7, 8))


@dataclass
class Behaviour:
    """Something that a rollout has or has not: a name, a phrase, or a measure beyond a threshold."""

    name: Name  # A phrase has no words until `evidence` has found it in a rollout.
    key: int | None = None
    threshold: float = 0.0
    is_above: bool = True
    phrase: str | None = None
    typical: str = ""  # the longer text that most of its rollouts have it in
    aliases: tuple[int, ...] = ()  # other phrases of the very same rollouts

    @property
    def is_measure(self) -> bool:
        return self.key is None

    @property
    def is_phrase(self) -> bool:
        return self.key is not None and bool(channel_of(np.array(self.key, np.uint64)))


@dataclass
class Candidates:
    """Each array has a row for each behaviour."""

    behaviours: list[Behaviour]
    tests: Array  # how many others it was picked from
    counts: Array  # by column
    totals: Array  # by column, 0 where it could not be seen
    design_effects: Array  # by how much its going with the prompt widens the variance
    change_ranks: Array  # 0 if it has not changed
    contrasts: Array  # by column, weights that give that change
    advantage_ranks: Array  # 0 if it goes with no advantage
    periods: Array  # by column, where it does
    bits: Array  # a bit for each behaviour, a column for each rollout

    def has(self, index: int) -> Array:
        found: Array = self.bits[index >> 3] & (0x80 >> (index & 7)) > 0
        return found

    def share(self, index: int, columns: Array) -> float:
        return float(ratio(self.counts[index] @ columns, self.totals[index] @ columns))

    def sums(self, values: Array) -> Array:
        """For each behaviour, the sum of `values` over its rollouts."""
        slabs = (np.unpackbits(self.bits[at : at + 4], axis=0) for at in range(0, len(self.bits), 4))
        found = [slab @ values.astype(np.float32) for slab in slabs]
        return np.concatenate([values[:0], *found])[: len(self.behaviours)]


def is_notable(before: Array, after: Array) -> Array:
    """With enough rollouts any drift is significant. A share has to move by a tenth, or fivefold if it is small."""
    low, high = np.minimum(before, after), np.maximum(before, after)
    return (high - low >= 0.1) | ((high - low >= 0.02) & (high >= 5 * low))


def screen(table: Table, design: Design) -> Candidates:
    keys, thresholds = _commonest_keys(table), list(_thresholds(table))
    counted = _Counts(table, design, keys, thresholds)
    found = [Behaviour(counted.names.get(key) or Name(CHANNELS[channel], ""), key) for key, channel in
             zip(keys.tolist(), channel_of(keys).tolist(), strict=True)] + thresholds  # fmt: skip
    is_phrase = np.concatenate([channel_of(keys) > 0, np.zeros(len(thresholds), bool)])
    tests = np.where(is_phrase, is_phrase.sum(), (~is_phrase).sum())
    critical = np.where(is_phrase, critical_z(is_phrase.sum()), critical_z((~is_phrase).sum()))
    weights = np.array([FAMILIES[each.name.family].weight for each in found])

    # Where a behaviour could be seen: everywhere, where the text is kept, or where its measure has a value.
    seen = [table.sizes, table.sizes * table.has_text]
    seen += [table.sizes * (np.bincount(table.column_of, ~np.isnan(table.measures[t.name])) > 0) for t in thresholds]
    needs_text = [_needs_text(each) for each in found[: len(keys)]]
    seen_as = np.concatenate([np.array(needs_text, int) | is_phrase[: len(keys)], 2 + np.arange(len(thresholds))])
    seen_by_bin = np.array([np.bincount(design.bins, row, counted.by_bin.shape[1]) for row in seen], np.float32)

    strength, contrast, is_rising = _strongest_contrasts(counted.by_bin, seen_by_bin, seen_as, design)
    change_ranks = (strength / counted.design_effects > critical**2) * strength * weights * RISING**is_rising
    z, period = counted.advantage_scores()
    advantage_ranks = (np.abs(z) > critical) * z**2 * weights * RISING ** (z > 0)

    families = np.array([list(FAMILIES).index(each.name.family) for each in found], int)
    is_chosen = np.zeros(len(found), bool)
    for ranks in (
        change_ranks,
        advantage_ranks,
        (families == list(FAMILIES).index("call")) * counted.by_bin.sum(axis=1),
    ):
        is_chosen[
            _best_of_each_family(ranks, families, np.where(is_phrase, counted.signatures, -np.arange(len(found))))
        ] = True
    chosen = np.flatnonzero(is_chosen)
    for index in chosen[is_phrase[chosen]]:
        alike = np.flatnonzero(counted.signatures[: len(keys)] == counted.signatures[index])
        found[index].aliases = tuple(keys[alike[families[alike] == families[index]][:ALIASES]].tolist())
    counts, bits = _mark(table, [found[index] for index in chosen])
    totals = np.array(seen)[seen_as[chosen]]
    sides = [totals * side[contrast[chosen]][:, design.bins] if len(side) else 0 * totals for side in design.contrasts]
    before, after = (np.nan_to_num(ratio(side, side.sum(axis=1, keepdims=True))) for side in sides)
    periods = np.array([(start <= counted.eighths) & (counted.eighths < stop) for start, stop in PERIODS])
    return Candidates(
        [found[index] for index in chosen],
        tests[chosen],
        counts * (totals > 0),
        totals,
        counted.design_effects[chosen],
        change_ranks[chosen],
        after - before,
        advantage_ranks[chosen],
        periods[period[chosen]],
        bits,
    )


def _needs_text(behaviour: Behaviour) -> bool:
    """Pruning drops all text, which these are worked out from."""
    return behaviour.name.family in ("repetition", "sameness", "result", "data", "metadata", "finding")


def _commonest_keys(table: Table) -> Array:
    """Counts are squared, so that a burst in a few steps of a long run holds its own against ordinary words."""
    waiting: list[tuple[Array, Array, Array]] = []

    def tally(most: int) -> tuple[Array, Array, Array]:
        keys, scores, counts = (np.concatenate(column) for column in zip(*waiting, strict=True))
        keys, places = np.unique(keys, return_inverse=True)
        scores, counts = np.bincount(places, scores), np.bincount(places, counts)
        kept = np.sort(np.argpartition(-scores, most)[:most]) if len(keys) > most else slice(None)
        return keys[kept], scores[kept], counts[kept]

    size = 0
    for summary in table.summaries():
        postings = Postings.of(summary)
        counts = np.diff(postings.offsets).astype(np.float32)
        boost = np.where(channel_of(postings.keys) == 0, np.float32(100), np.float32(1))
        waiting.append((postings.keys.copy(), boost * counts**2, counts))
        if (size := size + len(counts)) > TALLIED_AT_ONCE:
            waiting, size = [tally(10 * COUNTED)], 0
    keys, _, counts = tally(COUNTED)
    return keys[counts >= FEWEST_ROLLOUTS]


def _thresholds(table: Table) -> Iterator[Behaviour]:
    """Each measure is cut at several quantiles, and where it falls most clearly into two."""
    for name, values in table.measures.items():
        known = np.sort(values[~np.isnan(values)]).astype(float)
        if len(known) < FEWEST_ROLLOUTS or known[0] == known[-1]:
            continue
        below = np.arange(1, len(known))
        between = np.cumsum(known - known.mean())[:-1] ** 2 / (below * (len(known) - below))
        cuts = {known[between.argmax()], *np.quantile(known, QUANTILES, method="lower")} - {known[-1]}
        for cut in sorted(cuts):
            yield Behaviour(name, threshold=float(cut), is_above=bool(np.mean(known > cut) <= 0.5 or len(cuts) == 1))


def _beyond(table: Table, thresholds: list[Behaviour], column: int) -> Array:
    found = np.zeros((len(thresholds), table.sizes[column]), bool)
    for row, each in zip(found, thresholds, strict=True):
        values = table.measures[each.name][table.offsets[column] : table.offsets[column + 1]]
        row[:] = values > each.threshold if each.is_above else values <= each.threshold
    return found


def _select(postings: Postings, keys: Array, rollouts: int) -> tuple[Array, sparse.csr_array]:
    """Which of the sorted `keys` the step has, and a row for each of those."""
    places = np.minimum(np.searchsorted(postings.keys, keys), len(postings.keys) - 1)
    found = np.flatnonzero(postings.keys[places] == keys)
    ones, rows = np.ones(len(postings.rows), np.float32), postings.rows.astype(np.int32)
    matrix = sparse.csr_array((ones, rows, postings.offsets), (len(postings.keys), rollouts))
    return found, matrix[places[found]]


class _Counts:
    """Sums over the steps, for the keys and then the thresholds."""

    def __init__(self, table: Table, design: Design, keys: Array, thresholds: list[Behaviour]) -> None:
        total, subject = len(keys) + len(thresholds), design.subject
        self.names: dict[int, Name] = {}
        self.eighths = np.where(subject, (np.cumsum(subject) - 1) * 8 // subject.sum(), -1)
        self._by_bin = np.zeros((design.contrasts[0].shape[1], total), np.float32)
        self._advantages = np.zeros((2, 9, total))  # their sum, and its variance if the behaviour were irrelevant
        self._dispersion = np.zeros((2, total))  # between groups, and as it would be if rollouts were independent
        self.signatures = np.zeros(total)  # equal for behaviours of the very same rollouts
        self._is_mixed = np.zeros(total, bool)
        self._table, self._bins = table, design.bins
        self._random = np.random.default_rng(0).integers(1 << 20, size=len(table.ids)).astype(float)

        unnamed = set(keys[channel_of(keys) == 0].tolist())
        for column, summary in enumerate(table.summaries()):
            found, matrix = _select(Postings.of(summary), keys, len(summary.ids))
            self._add(column, found, matrix)
            measured = sparse.csr_array(_beyond(table, thresholds, column), dtype=np.float32)
            self._add(column, len(keys) + np.arange(len(thresholds)), measured)
            own = keys[found]
            if unnamed.intersection(own[channel_of(own) == 0].tolist()):
                self.names |= {key: name for key, name in decode_names(summary.names).items() if key in unnamed}
                unnamed -= self.names.keys()
        for key in keys[self._is_mixed[: len(keys)] & (channel_of(keys) == 0)].tolist():
            if self.names[key].family == "data":  # It differs within a group, and so does not come from the dataset.
                self.names[key] = self.names[key]._replace(family="metadata")
        self.by_bin = self._by_bin.T
        # What never varies within a step may belong to the prompt for all we know.
        group_size = float(np.mean(table.group_sizes[table.group]))
        self.design_effects = np.maximum((self._dispersion[0] + group_size) / (self._dispersion[1] + 1), 1)

    def advantage_scores(self) -> tuple[Array, Array]:
        """Each behaviour's z, and the period in which it has it. The whole run has the benefit of the doubt."""
        sums, variances = np.array([self._advantages[:, start:stop].sum(axis=1) for start, stop in PERIODS]).swapaxes(
            0, 1
        )
        z = sums / np.sqrt(np.maximum(variances, 1e-9))
        period = (np.abs(z) * np.array([1.25, *[1] * (len(PERIODS) - 1)])[:, None]).argmax(axis=0)
        return z[period, np.arange(len(period))], period

    def _add(self, column: int, places: Array, matrix: sparse.csr_array) -> None:
        rows = slice(*self._table.offsets[column : column + 2])
        advantages, group = self._table.advantage[rows], self._table.group[rows] - self._table.group[rows.start]
        sizes, total = np.bincount(group).astype(float), len(group)
        spread = np.bincount(group, advantages**2) / np.maximum(sizes - 1, 1)
        by_group = matrix @ sparse.csr_array((np.ones(total, np.float32), group, np.arange(total + 1)))
        count, in_spread, in_size = (by_group @ np.column_stack([np.ones(len(sizes)), spread, sizes])).T
        by_group.data **= 2
        squares, squares_in_spread = (by_group @ np.column_stack([np.ones(len(sizes)), spread / sizes])).T
        summed, signature = (matrix @ np.column_stack([advantages, self._random[rows]])).T

        self._by_bin[self._bins[column], places] += count
        self._is_mixed[places] |= squares < in_size
        self.signatures[places] += signature
        self._advantages[0, self.eighths[column], places] += summed
        self._advantages[1, self.eighths[column], places] += in_spread - squares_in_spread
        if len(sizes) > 1:
            share = count / total
            between = squares - 2 * share * in_size + share**2 * (sizes @ sizes)
            self._dispersion[0, places] += between * len(sizes) / (len(sizes) - 1)
            self._dispersion[1, places] += count * (1 - share)


def _strongest_contrasts(counts: Array, seen: Array, seen_as: Array, design: Design) -> tuple[Array, Array, Array]:
    """For each behaviour: the largest chi-squared of a notable change, which contrast has it, and its direction."""
    strength, contrast, is_rising = (np.zeros(len(counts), kind) for kind in (float, int, bool))
    sides = [side.T.astype(np.float32) for side in design.contrasts]
    totals = [np.maximum(seen @ side, np.float32(1e-9)) for side in sides]
    for start in range(0, len(counts) * bool(sides[0].size), 4096):
        part = slice(start, start + 4096)
        sizes = [total[seen_as[part]] for total in totals]
        before, after = (np.minimum(counts[part] @ side / size, 1) for side, size in zip(sides, sizes, strict=True))
        gap = np.arcsin(np.sqrt(after)) - np.arcsin(np.sqrt(before))
        scores = 4 * gap**2 / (1 / sizes[0] + 1 / sizes[1]) * is_notable(before, after)
        best = np.arange(len(scores)), scores.argmax(axis=1)
        strength[part], contrast[part], is_rising[part] = scores[best], best[1], gap[best] > 0
    return strength, contrast, is_rising


def _best_of_each_family(ranks: Array, families: Array, signatures: Array) -> list[int]:
    """One long sentence has hundreds of phrases, all in the same rollouts. Only the first, the shortest, is kept."""
    best: list[dict[float, int]] = [{} for _ in FAMILIES]
    for index in np.argsort(-ranks, kind="stable")[: np.count_nonzero(ranks)].tolist():
        if len(own := best[families[index]]) < CANDIDATES_OF_A_FAMILY:
            own.setdefault(signatures[index], index)
    return [index for own in best for index in own.values()]


def _mark(table: Table, chosen: list[Behaviour]) -> tuple[Array, Array]:
    keys = np.array([each.key for each in chosen if not each.is_measure], np.uint64)
    counts = np.zeros((len(chosen), len(table.columns)))
    bits = np.zeros((-(-len(chosen) // 8), len(table.ids)), np.uint8)
    for column, summary in enumerate(table.summaries()):
        has = np.zeros((len(chosen), len(summary.ids)), bool)
        found, matrix = _select(Postings.of(summary), keys, len(summary.ids))
        has[found], has[len(keys) :] = matrix.toarray(), _beyond(table, chosen[len(keys) :], column)
        counts[:, column] = has.sum(axis=1)
        bits[:, table.offsets[column] : table.offsets[column + 1]] = np.packbits(has, axis=0)
    return counts, bits
