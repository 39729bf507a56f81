"""Finds where a series changes, and tells that from noise that is correlated from step to step.

A series is fitted as a constant plus a few jumps, ramps and pulses, chosen greedily. Each is then tested by
generalised least squares, against what is left over, taken as an AR(1) process.
"""

import functools
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from rollscope.queries.explain.arrays import Array

FALSE_ALARMS = 0.002  # the chance, for each family of tests, that noise alone passes any of them
MOST_CHANGES = 4
MOST_BINS = 64
FEWEST_STEPS = 3
FEWEST_STEPS_WITHOUT_VARIANCE = 8
WINDOW = 10  # the steps on each side of a change that give its levels
WORTH_FITTING = 12.0  # chi-squared, as are the next two
SHAPE_PENALTY = 5.0  # A ramp or a pulse has one more free number than a jump.
ABRUPT = 6.0  # by which a jump has to beat every slow ramp
SLOW = 8  # steps
LONGEST_PULSE = 6  # A longer one is two jumps, each of which has to hold up.
PRIOR_STEPS = 10  # how much the sampling variance counts beside the residuals


@dataclass(frozen=True)
class Change:
    """Places are columns of the table, and `before` and `after` are masks over them."""

    onset: int | None  # the first that differs. None if two runs differ from the start.
    settled: int | None  # the first at the new level
    before: Array
    after: Array
    size: float
    z: float
    is_abrupt: bool = False
    last: int | None = None  # the last that differs, if it went back


class Design(Protocol):
    """What is held against what: a run's steps against each other, or one set of steps against another."""

    bins: Array  # for each column. The screening of behaviours looks at bins, and so costs the same for any run.
    contrasts: tuple[Array, Array]  # what to screen for, as the bins before and the bins after, a row for each
    subject: Array  # the columns that are being explained

    def changes(self, values: Array, variances: Array | None, tests: int) -> list[Change]:
        """In order. `variances` are those from sampling alone, and `tests` counts the series that were looked at."""


def critical_z(tests: float) -> float:
    """Bonferroni's, for both signs."""
    return float(-special.ndtri(FALSE_ALARMS / 2 / max(tests, 1)))


class OverTime:
    def __init__(self, columns: int) -> None:
        count = min(columns, MOST_BINS)
        self.bins = np.arange(columns) * count // max(columns, 1)
        self.subject = np.ones(columns, bool)
        spans = [(start, count) for start in range(1, count)]
        for width in (1, 2, 4, 8, 16):
            spans += [(start, start + width) for start in range(1, count - width, max(width // 2, 1))]
        after = np.array([[a <= index < b for index in range(count)] for a, b in spans], bool).reshape(
            len(spans), count
        )
        self.contrasts = ~after, after

    def changes(self, values: Array, variances: Array | None, tests: int) -> list[Change]:
        return find_changes(values, variances, tests)


class Between:
    """The baseline's columns come first. With `pairs`, which are columns of equal steps, only those are compared."""

    def __init__(self, subject: Array, pairs: tuple[Array, Array] | None) -> None:
        self.subject, self._pairs = subject, pairs
        self._sides = pairs or (np.flatnonzero(~subject), np.flatnonzero(subject))
        # Two runs may part late, so their last half and their last quarter are compared too.
        self._tails = (1, 2, 4) if pairs else (1,)
        self.bins = np.full(len(subject), 6)
        for side, columns in enumerate(self._sides):
            for level, tail in enumerate(self._tails):
                self.bins[_tail(columns, tail)] = 3 * side + level
        before = np.array([[level <= index < 3 for index in range(7)] for level in range(len(self._tails))])
        self.contrasts = before, np.roll(before, 3, axis=1)

    def changes(self, values: Array, variances: Array | None, tests: int) -> list[Change]:
        found = [self._compare(values, variances, tail) for tail in self._tails]
        best = max(found, key=lambda change: change.z)
        if best.z < critical_z(tests * len(found)):
            return []
        if self._pairs is not None:
            theirs, ours = self._pairs
            both = None if variances is None else variances[ours] + variances[theirs]
            for parting in find_changes(values[ours] - values[theirs], both, 1):
                if parting.size / best.size > 0.5 and parting.onset is not None and parting.settled is not None:
                    before, after = (_mask(side[parting.after], len(values)) for side in self._pairs)
                    onset, settled = int(ours[parting.onset]), int(ours[parting.settled])
                    return [Change(onset, settled, before, after, parting.size, best.z, parting.is_abrupt)]
        return [best]

    def _compare(self, values: Array, variances: Array | None, tail: int) -> Change:
        sides = [own[~np.isnan(values[own])] for own in (_tail(columns, tail) for columns in self._sides)]
        before, after = (_mask(own, len(values)) for own in sides)
        if min(map(len, sides)) < (FEWEST_STEPS if variances is None else 1):
            return Change(None, None, before, after, 0.0, 0.0)
        columns = np.concatenate(sides)
        is_subject = self.subject[columns].astype(float)
        time = np.concatenate([np.arange(len(own)) - (len(own) - 1) / 2 for own in sides])
        trends = [time * is_subject, time * (1 - is_subject)] if len(columns) >= 8 else []
        series = _Series(values[columns], None if variances is None else variances[columns])
        sizes, scores = series.test(np.column_stack([np.ones(len(columns)), is_subject, *trends]), freedom=0)
        return Change(None, None, before, after, float(sizes[1]), float(scores[1]))


def find_changes(values: Array, variances: Array | None, tests: int) -> list[Change]:
    """NaN stands for a step with no value."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) < (FEWEST_STEPS_WITHOUT_VARIANCE if variances is None else FEWEST_STEPS) or not np.ptp(values[known]):
        return []
    series = _Series(values[known], None if variances is None else variances[known])
    found = []
    for change in series.changes(critical_z(tests * len(known))):
        onset, settled, last = (
            None if at is None else int(known[at]) for at in (change.onset, change.settled, change.last)
        )
        before, after = (_mask(known[side], len(values)) for side in (change.before, change.after))
        found.append(replace(change, onset=onset, settled=settled, last=last, before=before, after=after))
    return found


def jump_at(values: Array, variances: Array, onset: int, stop: int) -> Change | None:
    """Whether it jumps where something else is known to have happened, which takes less evidence than a search."""
    columns = np.arange(max(onset - WINDOW, 0), min(onset + WINDOW, stop))
    columns = columns[np.isfinite(values[columns])]
    is_after = columns >= onset
    if is_after.all() or not is_after.any():
        return None
    series, basis = _Series(values[columns], variances[columns]), np.column_stack([columns * 0 + 1.0, is_after])
    sizes, scores = series.test(basis, freedom=0)
    # Learning is a rise too, so a rise has to stand out from a trend as well.
    is_trend = sizes[1] > 0 and series.test(np.column_stack([basis, columns - onset]), freedom=0)[1][1] < 2
    if scores[1] < critical_z(1) or is_trend:
        return None
    before, after = (_mask(columns[side], len(values)) for side in (~is_after, is_after))
    return Change(onset, onset, before, after, float(sizes[1]), float(scores[1]), is_abrupt=True)


class _Shape(NamedTuple):
    start: int
    width: int  # A ramp of width 1 is a jump.
    is_pulse: bool

    def curve(self, length: int) -> Array:
        since = np.arange(length) - self.start
        return ((since >= 0) & (since < self.width)) * 1.0 if self.is_pulse else np.clip((since + 1) / self.width, 0, 1)


@functools.lru_cache(maxsize=8)
def _shapes(length: int) -> tuple[Array, Array, Array]:
    """Widths grow by a tenth, and wide shapes start further apart, so their number grows only as `length` does."""
    widths = np.unique(np.round(1.1 ** np.arange(np.log(length) / np.log(1.1) + 1)).astype(int))
    starts, widths = (grid.ravel() for grid in np.meshgrid(np.arange(1, length), widths))
    is_tried = (starts - 1) % np.maximum(widths // 12, 1) == 0
    starts, widths = starts[is_tried], widths[is_tried]
    to_the_end = np.arange(1, length - 1)
    ramps, pulses = starts + widths <= length, starts + widths < length
    is_pulse = np.repeat([False, False, True], [ramps.sum(), len(to_the_end), pulses.sum()])
    return (
        np.concatenate([starts[ramps], to_the_end, starts[pulses]]),
        np.concatenate([widths[ramps], length - to_the_end, widths[pulses]]),
        is_pulse,
    )


class _Series:
    def __init__(self, values: Array, variances: Array | None) -> None:
        self._values, self._length = values, len(values)
        self._knows_variance = variances is not None
        # A series without any noise still needs a scale to measure its changes by.
        least = (1e-3 * np.ptp(values)) ** 2 + 1e-30
        self._weights = 1 / np.maximum(np.zeros(len(values)) if variances is None else variances, least)
        steps = np.diff(values) ** 2 / (1 / self._weights[1:] + 1 / self._weights[:-1])
        ordinary = np.sort(steps)[: max(len(steps) - 2, 1)]  # The largest two may be the changes themselves.
        self._scale = max(float(ordinary.mean()), 1.0)
        self._gains = functools.cache(self._work_out_gains)

    def changes(self, critical: float) -> list[Change]:
        # A greedy search alone would miss a jump against a trend, and a long outage, so it starts from those too.
        starts, widths, is_pulse = _shapes(self._length)
        if self._gains().max() < WORTH_FITTING:
            return []
        outage = int((self._gains() * is_pulse).argmax())
        seeds = [[], [_Shape(1, self._length - 1, False)]]
        if is_pulse[outage] and widths[outage] > LONGEST_PULSE:
            edges = starts[outage], starts[outage] + widths[outage]
            seeds.append(self._refit([_Shape(int(edge), 1, False) for edge in edges]))
        shapes = min(map(self._grow, seeds), key=self._cost)
        while shapes:
            sizes, scores = (each[1:] for each in self.test(self._basis(shapes), freedom=2 * len(shapes)))
            if scores.min() >= critical:
                return self._describe(shapes, sizes, scores)
            shapes = self._refit([shape for index, shape in enumerate(shapes) if index != scores.argmin()])
        return []

    def test(self, basis: Array, freedom: int) -> tuple[Array, Array]:
        """Each column's coefficient and its z. `freedom` counts what else was fitted."""
        root = np.sqrt(self._weights)
        basis, values = basis * root[:, None], self._values * root
        sizes = np.linalg.lstsq(basis, values, rcond=None)[0]
        residuals, fitted = values - basis @ sizes, basis.shape[1] + freedom
        left, prior = max(self._length - fitted, 1), PRIOR_STEPS * self._knows_variance
        rho = float(residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-30))
        rho += (1 + max(rho, 0) * 3) * fitted / self._length  # Fitting takes correlation out of the residuals.
        if self._knows_variance:  # Sampling noise is independent, so only what exceeds it can be correlated.
            rho = min(rho, 1 - 0.55 / max(residuals @ residuals / left, 0.55))
        rho = float(np.clip(rho, 0, 0.9))

        def whitened(rows: Array) -> Array:
            return np.concatenate([rows[:1] * np.sqrt(1 - rho**2), rows[1:] - rho * rows[:-1]])

        basis, values = whitened(basis), whitened(values)
        inverse = np.linalg.pinv(basis.T @ basis)
        estimates = inverse @ basis.T @ values
        variance = max((np.sum((values - basis @ estimates) ** 2) + prior) / (left + prior), 1.0)
        t = np.abs(estimates) / np.sqrt(np.maximum(np.diag(inverse), 1e-300) * variance)
        return sizes, -special.ndtri(np.maximum(special.stdtr(left + prior, -t), 1e-300))

    def _grow(self, shapes: list[_Shape]) -> list[_Shape]:
        while len(shapes) < min(MOST_CHANGES, 1 + self._length // 8):
            shape, gain = self._best(shapes)
            if gain < WORTH_FITTING:
                break
            shapes = self._refit([*shapes, shape])
        return shapes

    def _cost(self, shapes: list[_Shape]) -> float:
        root = np.sqrt(self._weights)
        basis, values = self._basis(shapes) * root[:, None], self._values * root
        residuals = values - basis @ np.linalg.lstsq(basis, values, rcond=None)[0]
        penalties = (WORTH_FITTING + SHAPE_PENALTY * (shape.is_pulse or shape.width > 1) for shape in shapes)
        return float(residuals @ residuals / self._scale + sum(penalties))

    def _basis(self, shapes: list[_Shape]) -> Array:
        return np.column_stack([np.ones(self._length), *(shape.curve(self._length) for shape in shapes)])

    def _refit(self, shapes: list[_Shape]) -> list[_Shape]:
        for index in [*range(len(shapes))] * min(len(shapes), 2):
            shapes[index] = self._best(shapes[:index] + shapes[index + 1 :])[0]
        return shapes

    def _best(self, others: list[_Shape]) -> tuple[_Shape, float]:
        starts, widths, is_pulse = _shapes(self._length)
        gains = self._gains(*others) - SHAPE_PENALTY * (is_pulse | (widths > 1))
        best = int(np.where(is_pulse & (widths > LONGEST_PULSE), -np.inf, gains).argmax())
        return _Shape(int(starts[best]), int(widths[best]), bool(is_pulse[best])), float(gains[best])

    def _work_out_gains(self, *others: _Shape) -> Array:
        """By how much each shape would lower chi-squared. Running sums make that a few operations for each."""
        starts, widths, is_pulse = _shapes(self._length)
        time, stops, root = np.arange(self._length), starts + widths, np.sqrt(self._weights)

        def sums(values: Array) -> tuple[Array, Array]:
            """Over each shape's width, and after it."""
            running = np.concatenate([[0], np.cumsum(values)])
            return running[stops] - running[starts], running[-1] - running[stops]

        def products(values: Array) -> Array:
            inside, later = sums(values)
            return np.where(is_pulse, inside, (sums(values * time)[0] - (starts - 1) * inside) / widths + later)

        (inside, later), first, second = (sums(self._weights * time**power) for power in range(3))
        on_ramp = (second[0] - 2 * (starts - 1) * first[0] + (starts - 1) ** 2 * inside) / widths**2
        norms = np.where(is_pulse, inside, on_ramp + later)
        taken = np.linalg.qr(self._basis([*others]) * root[:, None])[0]
        residuals = self._values * root - taken @ (taken.T @ (self._values * root))
        free = norms - sum(products(column * root) ** 2 for column in taken.T)
        return (
            np.where(free > 1e-6 * norms, products(residuals * root) ** 2 / np.maximum(free, 1e-300), 0) / self._scale
        )

    def _describe(self, shapes: list[_Shape], sizes: Array, scores: Array) -> list[Change]:
        found: list[Change] = []
        slow, nowhere = np.zeros(self._length), sizes[:0]
        for index in np.argsort([shape.start for shape in shapes]):
            shape, size = shapes[index], float(sizes[index])
            end = shape.start + shape.width - 1
            if not self._is_abrupt(shape, shapes[:index] + shapes[index + 1 :]):
                slow += size * shape.curve(self._length)
            elif found and found[-1].last is None and not shape.is_pulse and -1.3 < size / found[-1].size < -0.7:
                found[-1] = replace(found[-1], last=shape.start - 1)  # It undoes the jump before it.
            else:
                settled, last = (shape.start, end) if shape.is_pulse else (end, None)
                found.append(Change(shape.start, settled, nowhere, nowhere, size, scores[index], True, last))
        # A curve takes several ramps to fit. Each stretch in which their sum goes one way is one change.
        slopes = np.diff(slow, prepend=0)
        moving = np.flatnonzero(np.abs(slopes) > 1e-9 * np.ptp(slow))
        stretches = np.split(moving, np.flatnonzero(np.diff(slopes[moving] > 0)) + 1)
        large = (each for each in stretches if abs(slopes[each].sum()) > np.ptp(slow) / 5)
        for _, alike in groupby(large, key=lambda each: slopes[each[0]] > 0):
            moves = np.concatenate(list(alike))
            steep = moves[np.abs(slopes[moves]) >= np.abs(slopes[moves]).max() / 3]
            # A slow drift that runs into a steep fall must not date that fall.
            first, last = (steep if slopes[steep].sum() / slopes[moves].sum() >= 0.6 else moves)[[0, -1]].tolist()
            found.append(Change(first, last, nowhere, nowhere, slow[last] - slow[first - 1], float(scores.max())))
        found.sort(key=lambda change: change.onset or 0)
        return [self._with_windows(change, found) for change in found]

    def _is_abrupt(self, shape: _Shape, others: list[_Shape]) -> bool:
        if shape.is_pulse or shape.width > 3:
            return shape.is_pulse
        (_, widths, is_pulse), gains = _shapes(self._length), self._gains(*others)
        slow = gains[~is_pulse & (widths >= min(SLOW, self._length - 1))].max()
        return bool(gains[~is_pulse & (widths <= 2)].max() - slow > ABRUPT)

    def _with_windows(self, change: Change, changes: list[Change]) -> Change:
        """The steps next to it, as far as another change's jump."""
        assert change.onset is not None and change.settled is not None  # noqa: PT018
        jumps = [other.onset or 0 for other in changes if other.onset == other.settled]
        jumps += [other.last + 1 for other in changes if other.last is not None]
        reach = max(WINDOW, self._length // 10)
        start = max([change.onset - reach, 0, *(at for at in jumps if at < change.onset)])
        stop = min([change.settled + reach, self._length, *(at for at in jumps if at > change.settled)])
        margin = (change.settled - change.onset) // 6  # A ramp may leave few steps before it, or none after.
        before = np.arange(start, max(change.onset, min(start + 3, change.onset + margin)))
        after = np.arange(min(change.settled, max(stop - 3, change.settled - margin)), stop)
        return replace(change, before=before, after=after)


def _tail(columns: Array, tail: int) -> Array:
    return columns[-max(len(columns) // tail, 1) :]


def _mask(columns: Array, length: int) -> Array:
    return np.bincount(columns, minlength=length) > 0
