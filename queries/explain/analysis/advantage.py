"""What a behaviour earns, against the other rollouts of the same prompt. It is an association, not an experiment."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from rollscope.queries.explain.analysis.table import Table
from rollscope.queries.explain.arrays import Array, mean

_ENOUGH_FOR_NORMAL = 1000  # rollouts of the rarer kind
_TILTS = 2.0 ** np.arange(-3, 4.1, 0.5)


@dataclass(frozen=True)
class Effect:
    """Over the groups that have rollouts with the behaviour and without it."""

    advantage: float
    low: float  # of a 95% interval
    high: float
    z: float
    groups: int
    reward_with: float
    reward_without: float


def effect_of(table: Table, has: Array, among: Array) -> Effect | None:
    """Each group's difference of means, weighted by n₁n₀/n. None if fewer than three groups have both kinds."""
    has, advantages = has & among, table.within_groups(np.where(among, table.advantage, np.nan))
    sizes, counts = np.maximum(np.bincount(table.group, among), 1), np.bincount(table.group, has)
    weights, sums = counts * (1 - counts / sizes), np.bincount(table.group, has * advantages)
    is_mixed = weights > 0
    # A prompt can recur, and what a behaviour earns can depend on it, so prompts are the independent units.
    prompts, prompt_of = np.unique(table.prompt[np.cumsum(table.group_sizes) - 1][is_mixed], return_inverse=True)
    if len(prompts) < 3:
        prompts = prompt_of = np.arange(is_mixed.sum())
    if len(prompts) < 3:
        return None
    advantage = sums[is_mixed].sum() / weights.sum()
    residuals = np.bincount(prompt_of, (sums - advantage * weights)[is_mixed])
    error = np.sqrt(residuals @ residuals * len(prompts) / (len(prompts) - 1)) / weights.sum()
    margin = error * special.stdtrit(len(prompts) - 1, 0.975)

    rows = is_mixed[table.group] & among
    size = sizes[table.group[rows]]
    z = _z(advantages[rows] * np.sqrt(size / (size - 1)), counts[table.group[rows]] / size, sums[is_mixed].sum())
    rewards = (mean(table.reward[rows & side]) for side in (has, ~has))
    return Effect(advantage, advantage - margin, advantage + margin, z, int(is_mixed.sum()), *rewards)


def _z(advantages: Array, chances: Array, observed: float) -> float:
    """How unlikely the observed sum is if the behaviour falls on a group's rollouts at random.

    It is Chernoff's bound. The normal approximation would be far too bold for a rare behaviour and a rare reward.
    """
    variance = float(chances * (1 - chances) @ advantages**2)
    if variance <= 0:
        return 0.0
    if np.minimum(chances, 1 - chances).sum() > _ENOUGH_FOR_NORMAL:
        return float(abs(observed) / np.sqrt(variance))
    tilts = _TILTS * observed / variance
    exponents = np.logaddexp(np.log1p(-chances), np.log(chances) + np.outer(tilts, advantages)).sum(axis=1)
    return float(np.sqrt(2 * max((tilts * observed - exponents).max(), 0)))
