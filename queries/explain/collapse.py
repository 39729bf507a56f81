"""Early warnings from the trainer's metrics and from the spread of rewards. Each says where its threshold is from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from rollscope.queries.explain.analysis.onsets import Change, find_changes
from rollscope.queries.explain.analysis.table import Table
from rollscope.queries.explain.arrays import Array, mean, ratio
from rollscope.queries.explain.features.behaviours import DIVERGENCE, LOGPROB
from rollscope.queries.explain.items import Item
from rollscope.queries.explain.validation import Validation
from rollscope.queries.explain.verdicts import PARTING, top_rewards
from rollscope.queries.explain.wording import Wording, capitalised, number

FEWEST_STEPS = 6
FIRST_STEPS = 10
SPREAD_LEFT, SPREAD_STEPS = 1 / 3, 5
ENTROPY_LEFT, ENTROPY_LEFT_SOON, ENTROPY_GROWN = 0.2, 0.5, 2.5
SPIKE, CLIPPED = 5, 0.5
MISMATCH, MISMATCH_STEPS = 0.015, 3


@dataclass(frozen=True)
class Series:
    name: str
    steps: Array
    values: Array

    @property
    def start(self) -> float:
        return float(np.median(self.values[: max(min(FIRST_STEPS, len(self.values) // 3), 1)]))

    @property
    def now(self) -> float:
        return float(np.median(self.values[-3:]))

    def known(self) -> "Series":
        is_known = np.isfinite(self.values)
        return Series(self.name, self.steps[is_known], self.values[is_known])

    def onset(self, crossed: int, sign: int, *, in_logs: bool = False) -> int:
        """The step at which it began the move that took it over a threshold at index `crossed`."""
        values = np.log(np.maximum(self.values, 1e-9)) if in_logs else self.values
        changes = [
            each for each in find_changes(values, None, 1) if each.size * sign > 0 and (each.onset or 0) <= crossed
        ]
        largest = max(changes, key=lambda each: abs(each.size), default=None)
        return int(self.steps[largest.onset if largest else crossed])


def early_warnings(table: Table) -> Iterator[tuple[str, Item]]:
    """Each with the name of the series that it is about."""
    metrics = {name: _of_metric(table, name) for name in sorted(table.metrics)}

    def named(*endings: str) -> list[Series]:
        return [series for name, series in metrics.items() if name.endswith(endings) and "critic" not in name]

    def measured(name: str, values: Array | None) -> list[Series]:
        steps = np.array([column.step for column in table.columns])
        return [] if values is None else [Series(name, steps, table.step_means(values.astype(float))[0])]

    logprobs, sizes = table.measures.get(LOGPROB), table.group_sizes
    spread = np.sqrt(ratio(np.bincount(table.group, table.within_groups(table.reward) ** 2), sizes - 1))
    spread = np.where(np.isnan(table.reward), np.nan, spread[table.group])
    sampled = measured(
        "the sampled tokens' entropy (their mean negative logprob)", None if logprobs is None else -logprobs
    )
    mismatch = named("k3_kl", "rollout_corr/kl", "rollout_probs_diff_mean")
    rules: list[tuple[Callable[[Series], Item | None], list[Series]]] = [
        (_entropy, named("entropy", "entropy_loss") or sampled),
        (_gradients, named("grad_norm")),
        (_clipping, named("pg_clipfrac")),
        (_mismatch, mismatch + measured(DIVERGENCE.words, table.measures.get(DIVERGENCE))),
        (lambda series: _spread(series, table), measured("the spread of reward within groups", spread)),
    ]
    for rule, options in rules:
        for series in options:
            if np.isfinite(series.values).sum() >= FEWEST_STEPS and (item := rule(series)):
                points = {(0, int(step)): value for step, value in zip(series.steps, series.values, strict=True)}
                item.curves = Wording(table).curves_of(capitalised(series.name), points)
                yield series.name, item
                break


def _of_metric(table: Table, name: str) -> Series:
    points = sorted(table.metrics[name].items())
    return Series(name, np.array([step for (_, step), _ in points]), np.array([value for _, value in points]))


def _warning(kind: str, onset: int, sentence: str, source: str, *, is_symptom: bool = False) -> Item:
    return Item(kind, [sentence, source], onset, "model", {kind: f"{sentence} {source}"}, is_symptom=is_symptom)


def _first_run(is_beyond: Array, length: int) -> int | None:
    """Where it first holds for `length` steps in a row."""
    found = np.flatnonzero(np.convolve(is_beyond, np.ones(length), "valid") == length)
    return int(found[0]) if len(found) else None


def _spread(series: Series, table: Table) -> Item | None:
    series = series.known()
    is_low = series.values < SPREAD_LEFT * series.start
    if mean(series.values[-SPREAD_STEPS:]) >= SPREAD_LEFT * series.start or not is_low[-SPREAD_STEPS:].sum() >= 3:
        return None
    onset = series.onset(_first_run(is_low, 2) or int(is_low.argmax()), -1)
    sentence = (
        f"From step {onset}, the spread (standard deviation) of reward within groups fell from {number(series.start)} "
        f"to {number(mean(series.values[-SPREAD_STEPS:]))}, so few groups still give any advantage."
    )
    if mean(top_rewards(table.reward)[table.offsets[-SPREAD_STEPS - 1] :] * 1.0) >= 0.85:
        return Item(
            "saturation", [sentence, "Nearly all rollouts get the top reward."], onset, is_symptom=True, interest=2.2
        )
    source = (
        "RAGEN stops a run after 10 steps under a tenth of its first steps' spread. This warns earlier, at a third."
    )
    return _warning("reward_spread_vanishing", onset, sentence, source, is_symptom=True)


def _entropy(series: Series) -> Item | None:
    series = series.known()
    if series.start <= 0:
        return None
    source = (
        "Entropy collapse ends exploration, and with it the gains (arXiv 2505.22617). That paper sets no threshold: "
        "ours is a fall to a fifth, or to half within 10 steps."
    )

    def levels(change: Change) -> tuple[float, float]:
        return mean(series.values[change.before]), mean(series.values[change.after])

    for change in find_changes(series.values, None, 1):
        (before, after), onset = levels(change), change.onset or 0
        is_quick = (change.settled or 0) - onset <= FIRST_STEPS
        if onset >= 5 and change.last is None and before > 0:
            step = int(series.steps[onset])
            moved = f"from {number(before)} to {number(after)}"
            if after <= before * (ENTROPY_LEFT_SOON if is_quick else 1.5 * ENTROPY_LEFT):
                return _warning("entropy_collapse", step, f"From step {step}, {series.name} fell {moved}.", source)
            if after >= before * ENTROPY_GROWN:
                source = "Text often turns to noise after such a rise. The threshold, 2.5 times, is ours."
                return _warning("entropy_collapse", step, f"From step {step}, {series.name} rose {moved}.", source)
    if series.now > ENTROPY_LEFT * series.start:
        return None
    step = series.onset(int(np.argmax(series.values <= ENTROPY_LEFT * series.start)), -1)
    sentence = f"From step {step}, {series.name} fell from {number(series.start)} to {number(series.now)}."
    return _warning("entropy_collapse", step, sentence, source)


def _gradients(series: Series) -> Item | None:
    if not (is_finite := np.isfinite(series.values)).all():
        step = int(series.steps[is_finite.argmin()])
        sentence = (
            f"The gradient norm, {series.name}, is NaN or infinite in {np.sum(~is_finite)} of the steps from {step} on."
        )
        return _warning("gradient_spikes", step, sentence, "verl skips such an update.")
    steps, logs = series.steps[series.values > 0], np.log(series.values[series.values > 0])
    spikes, calm = [], [*range(min(5, len(logs)))]
    for at in range(5, len(logs)):
        recent = logs[calm[-20:]]
        usual = np.median(recent)
        if logs[at] - usual >= max(np.log(SPIKE), 6 * np.median(np.abs(recent - usual))):
            spikes.append((int(steps[at]), float(np.exp(logs[at])), float(np.exp(usual))))
        else:
            calm.append(at)
    for index, (step, size, usual) in enumerate(spikes):
        if size >= 10 * SPIKE * usual or any(
            later - step <= 2 * FIRST_STEPS for later, _, _ in spikes[index + 1 : index + 2]
        ):
            sentence = (
                f"From step {step}, the gradient norm ({series.name}) spiked in {len(spikes) - index} of the steps, "
                f"up to {number(max(size for _, size, _ in spikes))} from a usual {number(usual)}."
            )
            source = "Miles' guide warns of a norm that is clipped again and again. 5 times the median is our limit."
            return _warning("gradient_spikes", step, sentence, source)
    return None


def _clipping(series: Series) -> Item | None:
    if (at := _first_run(series.values > CLIPPED, 2)) is None:
        return None
    step = int(series.steps[at])
    sentence = f"From step {step}, {series.name} reached {number(np.nanmax(series.values))}: most tokens are clipped."
    return _warning("gradient_spikes", step, sentence, "Miles' monitoring guide takes over 0.5 as unhealthy.")


def _mismatch(series: Series) -> Item | None:
    series = series.known()
    limit = max(MISMATCH, 2.5 * abs(series.start))
    if (at := _first_run(series.values > limit, MISMATCH_STEPS)) is None:
        return None
    step = series.onset(at, 1, in_logs=series.values.min() > 0)
    sentence = (
        f"From step {step}, the mismatch between the rollout engine and the trainer ({series.name}) grew from "
        f"{number(series.start)} to {number(float(np.sort(series.values[at:])[-2]))}."
    )
    return _warning(
        "mismatch_growing", step, sentence, "prime-rl wants a KL under 0.015, and warns of sustained growth."
    )


def parting(table: Table) -> Item | None:
    """Whether the gap between training and validation is wider at the end of the run than at its start."""
    steps = np.array(sorted(step for _, step in table.validation))
    if len(steps) < 4 or np.isnan(table.reward).all():
        return None
    points = [table.validation[0, step] for step in steps]
    nearest = np.array([np.abs(steps - (column.step or 0)).argmin() for column in table.columns])[table.column_of]
    trained = np.array([mean(table.reward[nearest == at]) for at in range(len(steps))])
    start, end = slice(max(len(steps) // 5, 2)), slice(-max(len(steps) // 3, 2), None)
    validation, rise = Validation.of(table, points[start], points[end]), mean(trained[end]) - mean(trained[start])
    if validation is None:
        return None
    gain, least = validation.after - validation.before, PARTING * np.nanstd(table.reward)
    has_fallen_alone = -gain >= max(least, 3.5 * validation.error) and rise > gain / 4
    if not (has_fallen_alone or (rise >= least and validation.has_parted_from(rise))):
        return None
    gaps = Series("", steps, trained - [rewards.mean() for rewards in points]).known()
    step = gaps.onset(int(np.argmax(gaps.values > (gaps.start + gaps.now) / 2)), 1)
    levels = " to ".join(number(mean(trained[side])) for side in (start, end))
    sentence = f"From about step {step}, training and validation part. Training reward went from {levels}."
    item = _warning("validation_parting", step, sentence, validation.describe(rise), is_symptom=True)
    item.curves = Wording(table).reward_curves()
    return item
