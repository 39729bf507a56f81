"""Tells each story: what changed and when, what it earns, what the reward did, and who is behind it."""

import math
import re
from collections.abc import Iterator

import numpy as np

from rollscope.queries.explain import verdicts
from rollscope.queries.explain.analysis.onsets import Change
from rollscope.queries.explain.analysis.stories import Analysis, Story
from rollscope.queries.explain.arrays import Array, mean, ratio
from rollscope.queries.explain.evidence import Evidence
from rollscope.queries.explain.features.behaviours import FAMILIES, SCORING_SECONDS
from rollscope.queries.explain.items import Item
from rollscope.queries.explain.validation import validation_around
from rollscope.queries.explain.wording import Wording, averaged, capitalised, doing, number, percent

SHOWN_MEMBERS = 3
FAINT = 0.3  # of the leader's strength
FEWEST_TO_COMPARE = 20  # rollouts
_WORLD = {
    "data": "The mix of data or its settings changed, not the model.",
    "prompt": "The prompts changed, not the model.",
}
_OTHER_WORLD = "This is a change in the model's environment."


class Narrator:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._table, self._candidates = analysis, analysis.table, analysis.candidates
        self._evidence, self._wording = Evidence(self._table), Wording(self._table)

    def items(self) -> list[Item]:
        analysis, evidence = self._analysis, self._evidence
        # All rollouts are chosen before any is needed, so that they are read at once.
        pairs = [evidence.pair(self._candidates.has(story.leader), self._where(story)) for story in analysis.stories]
        members = [self._members(story) for story in analysis.stories]
        rows = {
            index: evidence.choose(self._candidates.has(index))
            for own in members
            for index in own
            if analysis.behaviour(index).is_phrase
        }
        rows |= {story.leader: chosen for story, (chosen, _) in zip(analysis.stories, pairs, strict=True)}
        for index, chosen in rows.items():
            evidence.spell(analysis.behaviour(index), chosen)
        items = [self._story(*told) for told in zip(analysis.stories, pairs, members, strict=True)]
        for story, own, item in zip(analysis.stories, members, items, strict=True):
            if found := verdicts.paid_tool_text(analysis, story, evidence, own):
                self._add_tool_text(items, item, *found)
        return [*self._with_scorer_timeouts(items), *map(self._unexplained, analysis.reward_changes)]

    def _add_tool_text(self, items: list[Item], item: Item, marker: str, sentence: str) -> None:
        """If the model has learned to write those words itself, that is the story to tell it in."""
        for story, other in zip(self._analysis.stories, items, strict=True):
            behaviour = self._analysis.behaviour(story.leader)
            is_rewarded = story.effect is not None and story.effect.advantage > 0
            if is_rewarded and behaviour.name.family == "reply" and marker in behaviour.typical != marker:
                item = other if "anywhere" in sentence else item
                break
        if "reward_from_tool_text" not in item.warnings:
            item.sentences.append(sentence)
            item.warnings = {"reward_from_tool_text": sentence} | item.warnings

    def _where(self, story: Story) -> Array:
        """The columns in which to look for examples."""
        if story.change is None:
            return story.period
        before, after = self._analysis.shares(story.leader, story.change)
        return story.change.after if after > before else story.change.before

    def _members(self, story: Story) -> list[int]:
        """The strongest of each family."""
        analysis, own = self._analysis, self._analysis.behaviour(story.leader).name
        ranks = self._candidates.change_ranks if story.change else self._candidates.advantage_ranks
        chosen: dict[str, int] = {}
        for index in story.members:
            behaviour, name = analysis.behaviour(index), analysis.behaviour(index).name
            is_restatement = name == own or name.family == "finding" or (name.family == "order" and bool(own.tool))
            is_restatement |= name.family == own.family and name.tool == own.tool != ""
            # Any common word moves a little with the length of the text that it is in.
            is_faint = behaviour.is_phrase and (ranks[index] < FAINT * ranks[story.leader] or name.family == own.family)
            if not (is_restatement or is_faint) and (story.change is None or analysis.has_moved(index, story.change)):
                chosen.setdefault(name.family, index)
        return list(chosen.values())[: SHOWN_MEMBERS + 2]

    def _story(self, story: Story, pair: tuple[list[int], list[int]], members: list[int]) -> Item:
        analysis, change, effect = self._analysis, story.change, story.effect
        behaviour = analysis.behaviour(story.leader)
        family = FAMILIES[behaviour.name.family]
        item = Item(
            "reinforced" if effect and effect.advantage > 0 else "penalised", [], interest=self._interest(story)
        )
        item.examples = self._evidence.examples(behaviour, *pair)
        if change is not None:
            item.cause = (
                "world" if change.is_abrupt and behaviour.name.family in ("result", "observation") else family.cause
            )
            item.subject = "environment_change" if item.cause == "world" else "behaviour_change"
            item.onset_step = self._wording.onset_step(change)
            item.sentences.append(self._moved(story.leader, change))
        item.sentences += self._earnings(story)
        told = item.summary

        for kind, sentence in (
            ("reward_shortcut", verdicts.shortcut(analysis, story)),
            ("fault_rewarded", "The reward pays for a fault." if verdicts.is_paid_fault(analysis, story) else None),
        ):
            if sentence is not None:
                item.sentences.append(sentence)
                item.warnings[kind] = f"{told} {sentence}"
        for kind, index in verdicts.change_warnings(analysis, story):
            if change and kind not in item.warnings:
                source = f" {verdicts.TRUNCATION_SOURCE}" * (kind == "truncation_growing")
                item.warnings[kind] = self._moved(index, change) + source
                if index != story.leader:
                    item.sentences.append(item.warnings[kind])
                    members = [each for each in members if each != index]
                elif source:
                    item.sentences.append(source.strip())
        item.sentences += self._companions(story, members)
        if item.cause == "world" and not self._wording.is_comparison:
            item.sentences.append(_WORLD.get(behaviour.name.family, _OTHER_WORLD))

        if behaviour.is_measure and change:
            means = self._table.step_means(self._table.measures[behaviour.name].astype(float))[0]
            item.curves = self._wording.curves(capitalised(behaviour.name.words), means)
        else:
            shares = ratio(self._candidates.counts[story.leader], self._candidates.totals[story.leader])
            item.curves = self._wording.curves(f"Rollouts that {doing(behaviour)}", shares, "%")
        if story.reward is not None:
            self._add_reward(item, story.reward, story)
        return item

    def _moved(self, index: int, change: Change) -> str:
        noun, before, after = self._levels(index, change)
        return self._wording.moved(noun, before, after, change)

    def _levels(self, index: int, change: Change) -> tuple[str, str, str]:
        behaviour = self._analysis.behaviour(index)
        before, after = self._analysis.moved(index, change)
        if behaviour.is_measure:
            return averaged(behaviour.name.words), number(before), number(after)
        return f"the share of rollouts that {doing(behaviour)}", percent(before), percent(after)

    def _earnings(self, story: Story) -> Iterator[str]:
        if (effect := story.effect) is None:
            return
        behaviour = self._analysis.behaviour(story.leader)
        low, high = sorted([math.copysign(1, effect.advantage) * bound for bound in (effect.low, effect.high)])
        does = doing(behaviour) if story.change is None or behaviour.is_measure else "do this"
        is_the_models = FAMILIES[behaviour.name.family].cause == "model"
        moral = f": training is {'reinforcing' if effect.advantage > 0 else 'discouraging'} it" * is_the_models
        yield (
            f"Within a group, rollouts that {does} earn {number(abs(effect.advantage))} "
            f"{'more' if effect.advantage > 0 else 'less'} advantage ({number(low)} to {number(high)}){moral}."
        )
        if story.change is None:
            steps = [self._table.step(at) for at in np.flatnonzero(story.period).tolist()]
            period = "" if len(steps) == self._analysis.design.subject.sum() else f" in steps {steps[0]} to {steps[-1]}"
            rewards = f", with a mean reward of {number(effect.reward_with)} against {number(effect.reward_without)}"
            share = percent(self._candidates.share(story.leader, story.period))
            yield f"They are {share} of rollouts{period}{rewards * (not math.isnan(effect.reward_with))}."

    def _companions(self, story: Story, members: list[int]) -> Iterator[str]:
        """Less those that only repeat a phrase, as a reply repeats the arguments of the call in it."""
        phrases = [self._analysis.behaviour(story.leader).phrase]
        parts, tool = [], self._analysis.behaviour(story.leader).name.tool
        for index in members:
            behaviour = self._analysis.behaviour(index)
            own = behaviour.phrase
            is_repeat = own and any(other and (own in other or other in own) for other in phrases)
            is_parameter = behaviour.name.family == "arguments" and re.fullmatch(r"\w+:", own or "")
            is_repeat = is_repeat or (behaviour.name.family == "reply" and tool and tool in (own or ""))
            if own and (
                not re.search(r"\w{3}|[#<]", own) or is_parameter or (is_repeat and behaviour.name.family != "result")
            ):
                continue
            phrases.append(own)
            if story.change is None:
                has, leader = self._candidates.has(index) * 1.0, self._candidates.has(story.leader)
                parts += [doing(behaviour)] * (mean(has[leader]) - mean(has[~leader]) >= 0.6)
            else:
                noun, before, after = self._levels(index, story.change)
                parts.append(f"{noun.removeprefix('the share of ')} ({before} to {after})")
        if parts:
            yield f"{'With it' if story.change else 'Most of them also'}: {'; '.join(parts[:SHOWN_MEMBERS])}."

    def _add_reward(self, item: Item, change: Change, story: Story | None) -> None:
        analysis, table = self._analysis, self._table
        before, after = analysis.levels(table.reward, change)
        headline = self._wording.moved(
            "reward", number(before), number(after), change, "rose" if after > before else "fell"
        )
        cause = item.sentences[:1]
        item.sentences.insert(0, headline)
        item.curves += self._wording.reward_curves()
        if story is not None and story.change is not None and not analysis.behaviour(story.leader).is_measure:
            shares = analysis.shares(story.leader, story.change)
            is_aside = self._candidates.has(story.leader) == (shares[1] > shares[0])
            item.sentences += self._reward_of(
                ~is_aside, change, "Without them" if shares[1] > shares[0] else "With it", after - before
            )
        validation = validation_around(table, change)
        said = [validation.describe(after - before)] if validation else []
        item.sentences += said
        if kind := verdicts.reward_warning(analysis, change, story):
            item.warnings[kind] = " ".join([headline, *cause, *said])

    def _reward_of(self, rows: Array, change: Change, subject: str, total: float) -> Iterator[str]:
        if min(np.sum(rows & self._table.rows_of(side)) for side in (change.before, change.after)) >= FEWEST_TO_COMPARE:
            before, after = self._analysis.levels(np.where(rows, self._table.reward, np.nan), change)
            if abs(after - before) < abs(total) / 4:
                yield f"{subject}, reward is flat at about {number((before + after) / 2)}."
            elif not math.isnan(after - before):
                yield f"{subject}, reward went from {number(before)} to {number(after)}."

    def _unexplained(self, change: Change) -> Item:
        table = self._table
        item = Item("reward_change", ["No recorded behaviour accounts for it."], self._wording.onset_step(change))
        # Only a jump that lasts can be behind what follows it.
        item.interest, item.is_symptom = 2.3, not change.is_abrupt or change.last is not None
        sides = [table.rows_of(side) & ~np.isnan(table.reward) for side in (change.before, change.after)]
        shared = np.isin(table.prompt, np.intersect1d(table.prompt[sides[0]], table.prompt[sides[1]]))
        if len(np.unique(table.prompt[shared])) >= 10:
            _, prompt = np.unique(table.prompt, return_inverse=True)
            before, after = (
                mean(
                    ratio(
                        np.bincount(prompt, np.where(side & shared, table.reward, 0)),
                        np.bincount(prompt, side & shared),
                    )
                )
                for side in sides
            )
            item.sentences.append(f"On the prompts seen both times, it went from {number(before)} to {number(after)}.")
        self._add_reward(item, change, None)
        is_typical = verdicts.top_rewards(table.reward) == (change.size > 0)
        item.examples = self._evidence.examples(None, *self._evidence.pair(is_typical & sides[1], change.after))
        return item

    def _with_scorer_timeouts(self, items: list[Item]) -> list[Item]:
        seconds = self._table.measures.get(SCORING_SECONDS)
        found = None if seconds is None else verdicts.timed_out_scorings(self._analysis, seconds)
        if found is None:
            return items
        is_slow, sentence = found
        chosen, others = self._evidence.pair(is_slow, self._analysis.design.subject)
        paid = self._evidence.choose(
            ~is_slow
            & verdicts.top_rewards(self._table.reward)
            & np.isin(self._table.prompt, self._table.prompt[chosen])
        )
        answers = [
            {reply.text for row in rows for reply in self._evidence.transcript(row).replies[-1:]}
            for rows in (chosen, paid or others)
        ]
        if answers[0] & answers[1] and self._table.reward[paid or others].min() > self._table.reward[chosen].max():
            sentence += " The same answer got both rewards."
        stories = zip(self._analysis.stories, items, strict=True)
        item = next(
            (item for story, item in stories if self._analysis.behaviour(story.leader).name == SCORING_SECONDS), None
        )
        if item is None:
            items.append(item := Item("", []))
            item.curves = self._wording.curves("Scorings that time out", self._table.step_means(is_slow * 1.0)[0], "%")
        item.sentences.insert(len(item.sentences) * (item.onset_step is not None), sentence)
        item.cause, item.warnings = "world", {"scorer_timeout": sentence} | item.warnings
        item.examples = self._evidence.examples(None, chosen, paid or others)
        return items

    def _interest(self, story: Story) -> float:
        family = FAMILIES[self._analysis.behaviour(story.leader).name.family]
        is_reinforced = story.effect is not None and story.effect.advantage > 0
        if story.change is None:
            return (0.4 if family.is_outcome else 1.4) + 0.7 * is_reinforced
        before, after = np.arcsin(np.sqrt(self._analysis.shares(story.leader, story.change)))
        is_effect = family.is_outcome and not story.change.is_abrupt
        bonus = story.change.is_abrupt + is_reinforced + (story.reward is not None)
        return float(2 - is_effect + abs(after - before) * family.weight + 0.4 * bonus)
