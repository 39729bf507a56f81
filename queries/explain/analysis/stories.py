"""Folds the many behaviours that tell of one event into one story, and finds the story behind each change in reward."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from rollscope.queries.explain.analysis.advantage import Effect, effect_of
from rollscope.queries.explain.analysis.onsets import Change, Design, critical_z, jump_at
from rollscope.queries.explain.analysis.screening import Behaviour, Candidates, is_notable
from rollscope.queries.explain.analysis.table import Table
from rollscope.queries.explain.arrays import Array, mean, ratio
from rollscope.queries.explain.features.behaviours import FAMILIES
from rollscope.queries.store.step_index import Step

MOST_STORIES = 12  # of changes, and as many of advantage
MOST_TRIES = 120
EXPLAINED = 0.6  # A change belongs to a story that accounts for this much of it.
EXPLAINED_REWARD = 0.35
SMALLEST_EFFECT = 0.15  # in standard deviations of the advantage
SMALLEST_REWARD_CHANGE = 0.15  # in standard deviations of the reward
# These can be a cause, so happening at the same time as something else is not enough to fold them into it.
_STAND_ALONE = ("data", "scorer", "failure", "bad_call", "repetition", "call", "arguments")


@dataclass
class Story:
    """Behaviours are indices into the candidates."""

    leader: int
    change: Change | None
    effect: Effect | None
    period: Array  # the columns in which it has that effect
    members: list[int] = field(default_factory=list)  # the strongest first
    reward: Change | None = None  # a change that it accounts for


class Analysis:
    """`stories`, and `reward_changes` for those that no story accounts for."""

    def __init__(self, table: Table, design: Design, candidates: Candidates, restarts: Collection[Step]) -> None:
        self.table, self.design, self.candidates = table, design, candidates
        self.stories: list[Story] = []
        self._is_taken = np.zeros(len(candidates.behaviours), bool)
        self._shares = np.nan_to_num(ratio(candidates.counts, candidates.totals))
        self._find_changes()
        self._find_advantages()
        self.reward_changes = self._find_reward_changes(restarts)

    def _find_reward_changes(self, restarts: Collection[Step]) -> list[Change]:
        table = self.table
        if np.isnan(table.reward).all():
            return []
        series, least = table.step_means(table.reward), SMALLEST_REWARD_CHANGE * np.nanstd(table.reward)
        changes = sorted(self.design.changes(*series, 1), key=lambda change: -abs(change.size))
        alone = [change for change in changes if abs(change.size) >= least and not self._attribute(change)]
        # Any reward drifts a little. Without a cause or a jump to show for it, that is no news.
        alone = [change for change in alone if change.is_abrupt or abs(change.size) >= 2 * least]
        if len(table.parts) > 1:
            return alone
        for story in self.stories:
            if (own := story.change) and own.is_abrupt and own.onset is not None:
                jump = jump_at(*series, own.onset, len(table.columns) if own.last is None else own.last + 1)
                if jump and abs(jump.size) >= least:  # The behaviour dates it better than the noisy reward can.
                    story.reward = replace(jump, last=own.last)
                    alone = [change for change in alone if not _is_same(change, jump)]
        for at in (at for at, column in enumerate(table.columns) if column.step in restarts):
            jump = jump_at(*series, at, len(table.columns))
            if jump and not any(story.reward and _is_same(story.reward, jump) for story in self.stories):
                alone = [jump, *(change for change in alone if not _is_same(change, jump))]
        return alone

    def behaviour(self, index: int) -> Behaviour:
        return self.candidates.behaviours[index]

    def levels(self, values: Array, change: Change) -> tuple[float, float]:
        """The mean of a value of each rollout, before and after."""
        return mean(values[self.table.rows_of(change.before)]), mean(values[self.table.rows_of(change.after)])

    def shares(self, index: int, change: Change) -> tuple[float, float]:
        return self.candidates.share(index, change.before), self.candidates.share(index, change.after)

    def moved(self, index: int, change: Change) -> tuple[float, float]:
        """A measure's mean, or else the behaviour's share, before and after."""
        behaviour = self.behaviour(index)
        return (
            self.levels(self.table.measures[behaviour.name], change)
            if behaviour.is_measure
            else self.shares(index, change)
        )

    def has_moved(self, index: int, change: Change) -> bool:
        """Whether it differs enough to mention."""
        name = self.behaviour(index).name
        if not self.behaviour(index).is_measure:
            return bool(is_notable(*np.array(self.shares(index, change))))
        values = self.table.measures[name]
        before, after = self.levels(values, change)
        gap, smaller = abs(after - before), min(abs(before), abs(after))
        if name.family == "time":  # Times vary with whatever else a machine is doing.
            return gap >= 1.5 * smaller and gap >= 0.1
        return bool(gap >= 0.25 * smaller and gap >= 0.2 * np.nanstd(values))

    def _find_changes(self) -> None:
        ranks = self.candidates.change_ranks.copy()
        families = np.array([each.name.family for each in self.candidates.behaviours])
        demoted: set[str] = set()
        for _ in range(MOST_TRIES):
            ranks *= ~self._is_taken
            if not ranks.any() or len(self.stories) >= MOST_STORIES:
                break
            leader = int(ranks.argmax())
            family, change = str(families[leader]), self._change_of(leader, int(self.candidates.tests[leader]))
            if change is None:
                ranks[leader] = 0
            elif FAMILIES[family].is_outcome and not change.is_abrupt and family not in demoted:
                # A tool that starts to say something else is news. One that slowly says "correct" more is an effect.
                demoted.add(family)
                ranks[families == family] *= 0.2
            else:
                self._tell_change(leader, change, ranks)

    def _tell_change(self, leader: int, change: Change, ranks: Array) -> None:
        values = self._values(leader)
        slopes = self.candidates.sums(centred := self._centred(values)) / max(centred @ values, 1e-12)
        own = np.einsum("ij,ij->i", self.candidates.contrasts, self._shares)
        through_leader = slopes * (self.candidates.contrasts @ self.table.step_means(values)[0])
        is_explained = (ratio(through_leader * own, own**2) >= EXPLAINED) | self._of_same_measure(leader)
        members = _by_rank(ranks * is_explained, but=leader)
        self._is_taken[[leader, *members]] = True
        for story in self.stories if self.behaviour(leader).name.family not in _STAND_ALONE else []:
            if self._coincide(story, leader, change):
                story.members += [leader, *members]
                return
        effect = self._effect_of(leader, self.design.subject)
        is_clear = effect is not None and effect.z >= critical_z(1)
        self.stories.append(Story(leader, change, effect if is_clear else None, self.design.subject, members))

    def _coincide(self, story: Story, index: int, change: Change) -> bool:
        assert story.change is not None
        if change.is_abrupt or story.change.is_abrupt:
            return abs((change.onset or 0) - (story.change.onset or 0)) <= 1
        before, after = self.shares(index, change)
        if self.behaviour(index).name.family == "reply" and after >= 5 * before:
            own = self.shares(story.leader, story.change)
            if own[1] < 5 * own[0]:  # What is new is no side effect of a drift.
                return False
        starts, ends = (
            sorted(getattr(each, end) or 0 for each in (change, story.change)) for end in ("onset", "settled")
        )
        if change.onset is not None and ends[0] - starts[1] >= (ends[1] - starts[0]) / 2 > 0:
            return True
        first, second = (self._shares[each] - self._shares[each].mean() for each in (story.leader, index))
        return change.onset is not None and (first @ second) ** 2 > 0.8**2 * (first @ first) * (second @ second)

    def _change_of(self, index: int, tests: int) -> Change | None:
        behaviour, totals = self.behaviour(index), self.candidates.totals[index]
        shares = ratio(self.candidates.counts[index], totals)
        # The arcsine gives a share the same variance at every level.
        variances = ratio(self.candidates.design_effects[index] / 4, totals)
        changes = self.design.changes(np.arcsin(np.sqrt(shares)), variances, tests)
        if behaviour.is_measure and changes:  # A threshold is crossed later than the measure starts to move.
            changes = self.design.changes(*self.table.step_means(self._values(index)), 1) or changes
        # What is written in one step alone is usually of that step's prompts.
        needs_two = behaviour.is_phrase or behaviour.name.family in ("data", "metadata", "prompt")
        changes = [
            change
            for change in changes
            if self.has_moved(index, change) and not (needs_two and change.onset and change.after.sum() < 2)
        ]
        if not changes:
            return None
        # Of those that are about as large as the largest, a jump says more than a trend, and then the first.
        least = 0.7 * float(np.abs([change.size for change in changes]).max())
        large = [change for change in changes if abs(change.size) * (1 + change.is_abrupt) >= least]
        change = next((change for change in large if change.is_abrupt), large[0])
        return change if behaviour.is_measure else _from_first_sight(change, self.candidates.counts[index])

    def _find_advantages(self) -> None:
        table, candidates = self.table, self.candidates
        ranks = candidates.advantage_ranks.copy()
        families = [behaviour.name.family for behaviour in candidates.behaviours]
        ranks *= [0 if family == "component" else 0.3 if FAMILIES[family].is_outcome else 1 for family in families]
        # Whatever loses is the absence of whatever wins, and would hide the several ways of winning behind one.
        is_fault = np.array([FAMILIES[family].is_fault for family in families], bool)
        ranks *= np.where(is_fault | (candidates.sums(table.advantage) > 0), 1, 0.1)
        for story in self.stories:
            if story.effect is not None:
                ranks[self._alike(story.leader, ranks)] = 0
        ranks[[story.leader for story in self.stories if story.effect is not None]] = 0
        changes, least = len(self.stories), SMALLEST_EFFECT * np.sqrt(np.mean(table.advantage**2))
        for _ in range(MOST_TRIES):
            if not ranks.any() or len(self.stories) >= changes + MOST_STORIES:
                break
            leader = int(ranks.argmax())
            ranks[leader] = 0
            effect = self._effect_of(leader, candidates.periods[leader])
            is_clear = effect and effect.z >= critical_z(candidates.tests[leader]) and effect.low * effect.high > 0
            if effect and is_clear and abs(effect.advantage) >= least and not self._is_an_answer(leader, effect):
                members = self._alike(leader, ranks)
                ranks[members] = 0
                if told := next((story for story in self.stories if story.leader == leader), None):
                    told.effect, told.period = effect, candidates.periods[leader]
                elif effect.advantage > 0 or not self._is_taken[leader]:
                    change = None if self._is_taken[leader] else self._change_of(leader, 1)
                    self.stories.append(Story(leader, change, effect, candidates.periods[leader], members))

    def _is_an_answer(self, index: int, effect: Effect) -> bool:
        """The right answer to a few prompts is paid for too. On those prompts, nothing else wins."""
        table, has = self.table, self.candidates.has(index)
        is_rare = np.mean(np.bincount(table.group, has) > 0) < 0.15
        if not (is_rare and self.behaviour(index).is_phrase and effect.advantage > 0):
            return False
        if np.unique(table.prompt[has], return_counts=True)[1].max() > has.sum() / 2:
            return True
        of_others = mean(table.group_means(np.where(has, np.nan, table.reward))[table.group[has]])
        lowest = np.nanquantile(table.reward, 0.05) if not np.isnan(of_others) else np.nan
        return bool(of_others - lowest < (mean(table.reward) - lowest) / 5)

    def _effect_of(self, index: int, columns: Array) -> Effect | None:
        among, behaviour = self.table.rows_of(columns), self.behaviour(index)
        if behaviour.is_measure:  # A slow call is compared with a quick one, and not with making none.
            among &= ~np.isnan(self.table.measures[behaviour.name])
        return effect_of(self.table, self.candidates.has(index), among)

    def _alike(self, leader: int, ranks: Array) -> list[int]:
        """Those whose advantage comes from going with the leader."""
        table, candidates = self.table, self.candidates
        values = table.within_groups(self._values(leader))
        squares, paid = max(float(values @ values), 1e-12), float(values @ table.advantage)
        shared, own = candidates.sums(np.column_stack([values, table.advantage])).T
        is_explained = ratio(shared * paid / squares * own, own**2) >= 0.5
        if not self.behaviour(leader).is_measure and paid**2 > 0.5 * squares * (table.advantage @ table.advantage):
            # The leader nearly is the reward, and so accounts for any advantage. Only its look-alikes belong to it.
            can_be_a_cause = [each.name.family in (*_STAND_ALONE, "reply") for each in candidates.behaviours]
            is_explained &= (np.abs(shared) >= 0.5 * squares) | ~np.array(can_be_a_cause)
        return _by_rank(ranks * (is_explained | self._of_same_measure(leader)), but=leader)

    def _attribute(self, change: Change) -> bool:
        """Give a change in reward to the story that accounts for most of it, or else to one that began with it."""
        rewards = np.nan_to_num(self.table.reward, nan=mean(self.table.reward))
        best, most = None, EXPLAINED_REWARD
        for story in self.stories:
            if story.change is None or story.reward is not None:
                continue
            values, gap = self._values(story.leader), abs((change.onset or 0) - (story.change.onset or 0))
            centred = self._centred(values)
            moved, total = (np.diff(self.levels(each, change))[0] for each in (values, self.table.reward))
            share = float(ratio(centred @ rewards * moved * total, centred @ values * total**2))
            if story.change.is_abrupt and change.onset is not None:
                share = max(share, EXPLAINED_REWARD) if gap <= 1 else share * (gap <= 3 + len(self.table.columns) // 20)
            if share >= EXPLAINED_REWARD:
                weight = FAMILIES[self.behaviour(story.leader).name.family].weight
                share = EXPLAINED_REWARD + min(share, 1) * weight**2
                best, most = (story, share) if share > most else (best, most)
        if best is not None:
            best.reward = change
        return best is not None

    def _values(self, index: int) -> Array:
        """For each rollout 1 or 0, or for a measure its value within bounds that keep outliers from ruling."""
        behaviour = self.behaviour(index)
        if not behaviour.is_measure:
            return self.candidates.has(index).astype(float)
        values = self.table.measures[behaviour.name].astype(float)
        low, high = np.nanquantile(values, [0.005, 0.995])
        values = np.clip(values, low, high) if low < high else values
        values = np.log(values + np.nanmean(values) / 2) if low >= 0 else values
        return np.where(np.isnan(values), mean(values), values)

    def _centred(self, values: Array) -> Array:
        """For a regression that compares rollouts of one step, and falls back on whole steps where it cannot."""
        of_step = self.table.step_means(values)[0][self.table.column_of]
        centred: Array = values - of_step + 0.02 * (of_step - values.mean())
        return centred

    def _of_same_measure(self, index: int) -> Array:
        own = self.behaviour(index)
        return np.array([own.is_measure and each.name == own.name for each in self.candidates.behaviours])


def _is_same(change: Change, jump: Change) -> bool:
    return change.size * jump.size > 0 and (change.onset or 0) - 3 <= (jump.onset or 0) <= (change.settled or 0) + 3


def _by_rank(ranks: Array, but: int) -> list[int]:
    return [index for index in np.argsort(-ranks)[: np.count_nonzero(ranks)].tolist() if index != but]


def _from_first_sight(change: Change, counts: Array) -> Change:
    """For what was never seen before, the onset is known exactly."""
    if change.onset is None or change.settled is None or change.size < 0 or not change.before[change.onset - 1]:
        return change
    first = int(np.argmax(counts > 0))
    is_near = change.onset - 3 <= first <= change.settled and counts[first : change.onset].all()
    if not is_near or first == 0:
        return change
    before = change.before & (np.arange(len(counts)) < first)
    return replace(change, onset=first, before=before) if before.any() else change
