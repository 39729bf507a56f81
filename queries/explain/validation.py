"""Whether validation went along with a change in the training reward."""

from dataclasses import dataclass

import numpy as np

from rollscope.queries.explain.analysis.onsets import Change
from rollscope.queries.explain.analysis.table import Table
from rollscope.queries.explain.arrays import Array
from rollscope.queries.explain.wording import number

POINTS = 5  # on each side


@dataclass(frozen=True)
class Validation:
    before: float
    after: float
    error: float  # of the difference
    ceiling: float  # the run's highest reward

    @classmethod
    def of(cls, table: Table, before: list[Array], after: list[Array]) -> "Validation | None":
        """From each prompt's reward at some points. None if there is no way to tell their noise."""
        error = (_variance(before) + _variance(after)) ** 0.5
        first, last = (float(np.concatenate(side).mean()) for side in (before, after))
        return None if np.isnan(error) else cls(first, last, error, np.nanmax(table.reward, initial=-np.inf))

    @property
    def has_risen(self) -> bool:
        return self.after - self.before > 2 * self.error

    def has_parted_from(self, rise: float) -> bool:
        """Validation often gains less than training does, so it has to have gained clearly less than that."""
        gain = self.after - self.before
        return self.ceiling - self.before > rise / 2 and gain < 0.3 * rise and 0.75 * rise - gain > 3 * self.error

    def describe(self, rise: float) -> str:
        levels = f"{number(self.before)} to {number(self.after)}"
        if self.has_parted_from(rise) and rise > 0:
            return f"Validation did not rise with it ({levels})."
        is_clear = abs(self.after - self.before) > 2 * self.error
        return f"Validation went from {levels}{'' if is_clear else ', which is within its noise'}."


def validation_around(table: Table, change: Change) -> Validation | None:
    """None without validation on both sides."""
    sides = [[table.columns[at] for at in np.flatnonzero(side)] for side in (change.before, change.after)]
    (_, last_before), (first_after, last_after) = ((side[0].step or 0, side[-1].step or 0) for side in sides)
    theirs, ours = (sorted(step for part, step in table.validation if part == side[0].part) for side in sides)
    if sides[0][0].part == sides[1][0].part:
        first_after = min(first_after, max((first_after + last_before) // 2, max(ours, default=0)))
    # Validation at a step runs on the weights that the next step's rollouts come from.
    before = [table.validation[sides[0][0].part, step] for step in theirs if step < last_before][-POINTS:]
    after = [table.validation[sides[1][0].part, step] for step in ours if first_after <= step <= last_after][-POINTS:]
    return Validation.of(table, before, after) if before and after else None


def _variance(points: list[Array]) -> float:
    """Of their mean: from the prompts where those are on record, and from the points where a metric is all there is."""
    values = np.concatenate(points)
    return float(values.var(ddof=1) / len(values)) if len(values) > 1 else float("nan")
