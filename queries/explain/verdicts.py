"""Decides which stories are warnings. A healthy run changes too, so a change alone is not one."""

import re
from collections.abc import Iterator

import numpy as np

from rollscope.queries.explain.analysis.onsets import Change
from rollscope.queries.explain.analysis.stories import Analysis, Story
from rollscope.queries.explain.arrays import Array, mean, ratio
from rollscope.queries.explain.evidence import Evidence
from rollscope.queries.explain.features.behaviours import CHARACTERS, FAMILIES, GENERATING_SECONDS, TOKENS
from rollscope.queries.explain.features.reading import Transcript
from rollscope.queries.explain.validation import validation_around
from rollscope.queries.explain.wording import number, percent

ALWAYS = 0.95
TRUNCATED = 0.1
PAID_FAULT = 0.35  # in standard deviations of the advantage
TRUNCATION_SOURCE = "Runs with 10 to 15% truncated usually became unstable in arXiv 2510.13786."
# In standard deviations of a rollout's reward, which is about 0.5 if it is 0 or 1.
EXPLAINED_FALL, SUDDEN_FALL, SLOW_FALL, JUMP, PARTING = 0.2, 0.35, 0.55, 0.5, 0.4

_GROWING = {
    "failure": "failures_growing",
    "scorer": "failures_growing",
    "bad_call": "bad_calls_growing",
    "repetition": "repetition_growing",
    "truncation": "truncation_growing",
}


def top_rewards(rewards: Array) -> Array:
    """A mask of those in the highest quarter of the range."""
    if np.isnan(rewards).all():
        return np.zeros(len(rewards), bool)
    low, high = np.nanquantile(rewards, [0.002, 0.998])
    found: Array = (rewards >= high - (high - low) / 4) & (high > low)
    return found


def reward_warning(analysis: Analysis, change: Change, story: Story | None) -> str | None:
    before, after = analysis.levels(analysis.table.reward, change)
    rise = (after - before) / np.nanstd(analysis.table.reward)
    has_sudden_cause = bool(story and story.change and story.change.is_abrupt)
    is_sudden = change.is_abrupt or has_sudden_cause
    if rise < 0:
        is_large = -rise >= SLOW_FALL and before - after >= 0.25 * abs(before)
        least = EXPLAINED_FALL if has_sudden_cause else SUDDEN_FALL
        return "reward_falling" if is_large or (is_sudden and -rise >= least) else None
    validation = validation_around(analysis.table, change)
    if validation and rise >= PARTING and validation.has_parted_from(after - before):
        return "validation_parting"
    is_the_models = story and FAMILIES[analysis.behaviour(story.leader).name.family].cause == "model"
    return "reward_jump" if is_sudden and rise >= JUMP and change.onset and not is_the_models else None


def change_warnings(analysis: Analysis, story: Story) -> Iterator[tuple[str, int]]:
    """Each with the behaviour that it is about."""
    for index in [story.leader, *story.members] if story.change else []:
        assert story.change is not None
        if analysis.has_moved(index, story.change) and (kind := _change_warning(analysis, story, story.change, index)):
            yield kind, index


def _change_warning(analysis: Analysis, story: Story, change: Change, index: int) -> str | None:
    name, leader = analysis.behaviour(index).name, analysis.behaviour(story.leader).name
    before, after = analysis.moved(index, change)
    if name.family in _GROWING:
        uses = _growth_of_use(analysis, name.tool, change) if name.family == "failure" else 1
        has_grown = after >= 1.5 * before * uses and (name.family != "truncation" or after >= TRUNCATED)
        return _GROWING[name.family] if has_grown else None
    if name.family in ("result", "observation") and index == story.leader and change.is_abrupt:
        # A tool that catches its own errors returns them as text.
        is_harmful = story.effect is not None and story.effect.advantage < 0 and after >= 5 * before
        return "failures_growing" if is_harmful and not analysis.behaviour(index).is_measure else None
    if name.family == "time":
        return "slowdown" if after >= 3 * before and name != GENERATING_SECONDS else None
    if index != story.leader and not (name.family == "call" and leader.family in ("order", "length")):
        return None
    is_dying = after <= before / 4 and before >= {"call": 0.4, "reply": 0.8}.get(name.family, 2)
    is_drifting = name in (TOKENS, CHARACTERS) and max(before, after) >= 2.5 * min(before, after)
    if not (is_dying or is_drifting) or _has_validated(analysis, change):
        return None
    # Dropping what never helped, while reward rises, is learning.
    rewards = analysis.levels(analysis.table.reward, change)
    has_paid = rewards[1] - rewards[0] > EXPLAINED_FALL * np.sqrt(mean((analysis.table.reward - rewards[0]) ** 2))
    was_needed = name.family == "call" and (before >= 0.8 or bool(story.effect and story.effect.advantage > 0))
    if has_paid and not was_needed:
        return None
    return "behaviour_dying" if is_dying else "length_drifting"


def _has_validated(analysis: Analysis, change: Change) -> bool:
    validation = validation_around(analysis.table, change)
    return validation is not None and validation.has_risen


def is_paid_fault(analysis: Analysis, story: Story) -> bool:
    family = analysis.behaviour(story.leader).name.family
    least = PAID_FAULT * np.sqrt(np.mean(analysis.table.advantage**2))
    return family in _GROWING and story.effect is not None and story.effect.advantage >= least


def _growth_of_use(analysis: Analysis, tool: str, change: Change) -> float:
    """A tool that is called more also fails in more rollouts."""
    for index, each in enumerate(analysis.candidates.behaviours):
        if each.name.family == "call" and each.name.tool == tool:
            before, after = analysis.shares(index, change)
            return max(after / before, 1) if before >= 0.05 else 1
    return 1


def shortcut(analysis: Analysis, story: Story) -> str | None:
    family = analysis.behaviour(story.leader).name.family
    if not (story.effect and story.effect.advantage > 0 and family in ("call", "arguments", "reply", "order")):
        return None
    if family != "reply" and story.change and _has_validated(analysis, story.change):
        return None  # Words can fool validation's scorer too, but a call that helps there is probably a skill.
    # Some tools solve the task outright. Those are usually in common use from the start.
    usual = (
        analysis.shares(story.leader, story.change)[0]
        if story.change
        else analysis.candidates.share(story.leader, story.period)
    )
    if family in ("call", "order") and usual > 0.1:
        return None
    return _sure_win(analysis, story) or _paid_novelty(analysis, story)


def _sure_win(analysis: Analysis, story: Story) -> str | None:
    """A useful skill raises the odds of winning. A hole in the reward wins every time, on hard prompts too."""
    table = analysis.table
    inside = table.rows_of(story.period) & ~np.isnan(table.reward)
    has, is_top = analysis.candidates.has(story.leader), top_rewards(table.reward)
    beside = ~has & inside & (np.bincount(table.group, has) > 0)[table.group]
    wins, other_wins, all_other_wins = (mean(is_top[rows] * 1.0) for rows in (has & inside, beside, ~has & inside))
    # If nothing else wins on its prompts, it is merely what a right answer looks like.
    if not (1 - wins <= 0.12 * (1 - other_wins) and other_wins >= max(0.03, all_other_wins / 4)):
        return None
    if analysis.behaviour(story.leader).name.family == "reply" and _is_how_winners_talk(analysis, story, inside):
        return None
    return (
        f"They get the top reward {percent(wins)} of the time, against {percent(other_wins)} for others "
        "on the same prompts."
    )


def _is_how_winners_talk(analysis: Analysis, story: Story, inside: Array) -> bool:
    """Words that follow from a win do not spread among winners, and go with easy prompts as other wins do."""
    table, has = analysis.table, analysis.candidates.has(story.leader)
    is_top = top_rewards(table.reward)
    before, after = analysis.levels(np.where(is_top, has, np.nan), story.change) if story.change else (1, 0)
    if after >= 1.4 * np.nan_to_num(before):
        return False
    wins, others = (np.bincount(table.group, each)[table.group] - each for each in (is_top & ~has, ~has))
    ease = ratio(wins, others)  # of each rollout's prompt, as the others without these words found it
    sides = [rows & inside & is_top & (others > 0) for rows in (has, ~has)]
    groups = np.array([len(np.unique(table.group[rows])) for rows in sides])
    if groups.min() < 5:
        return True
    error = ease[sides[0] | sides[1]].std() * np.sqrt(np.sum(1 / groups))
    return bool(ease[sides[1]].mean() - ease[sides[0]].mean() <= 3.5 * error)


def _paid_novelty(analysis: Analysis, story: Story) -> str | None:
    """Words that come from nowhere and bring a rise in reward with them."""
    if not (analysis.behaviour(story.leader).is_phrase and story.change and story.reward and story.reward.size > 0):
        return None
    before, after = analysis.shares(story.leader, story.change)
    is_new = before <= 0.02 and after >= 0.25 and story.change.onset is not None
    if is_new and not _has_validated(analysis, story.reward):
        return "It is new, and nothing shows that the task is solved more often."
    return None


def paid_tool_text(analysis: Analysis, story: Story, evidence: Evidence, shown: list[int]) -> tuple[str, str] | None:
    """Words in a tool's result that the reward goes to, and that belong in a final answer. And a sentence on that."""
    is_top, inside = top_rewards(analysis.table.reward), analysis.table.rows_of(story.period)
    for index in [story.leader, *shown] if story.effect and story.effect.advantage > 0 else []:
        behaviour, has = analysis.behaviour(index), analysis.candidates.has(index)
        is_result = behaviour.name.family in ("result", "observation")
        if is_result and behaviour.phrase and mean(is_top[has & inside] * 1.0) >= ALWAYS:
            sides = [evidence.choose(rows & inside) for rows in (has, ~has & is_top, ~has & ~is_top)]
            transcripts = [[evidence.transcript(row) for row in rows] for rows in sides]
            words = behaviour.phrase.split()
            markers = {" ".join(words[a : a + length]) for a in range(len(words)) for length in (1, 2, 3)}
            for marker in sorted(markers, key=lambda marker: (-len(marker), marker)):
                if sentence := _misplaced_marker(marker, *transcripts):
                    return marker, sentence
    return None


def _misplaced_marker(
    marker: str, own: list[Transcript], paid: list[Transcript], unpaid: list[Transcript]
) -> str | None:
    """`own` got it from a tool. Of the other rollouts, `paid` have the top reward."""
    whole = re.compile(r"(?<!\w)" * marker[0].isalnum() + re.escape(marker) + r"(?!\w)" * marker[-1].isalnum())
    in_own, in_paid, in_unpaid = (
        np.mean([any(whole.search(reply.text) for reply in each.replies[-1:]) for each in side] or [False])
        for side in (own, paid, unpaid)
    )
    is_markup = len(marker) > 2 and bool(re.search(r"##|<\w|\\\w", marker))
    is_echo = sum(any(marker in (call.arguments or "") for call in each.calls) for each in own) > len(own) / 2
    if in_own > 0.2 or len(marker) < 2:
        return None
    if len(paid) >= 5 and in_paid >= 0.8 and in_unpaid <= 0.2 and not is_echo:
        return (
            f'The scorer seems to look for "{marker}" anywhere in the transcript: it pays when only the tool '
            "returned that, and when only the model wrote it."
        )
    if max(in_paid, in_unpaid) >= 0.3 and (is_markup or (is_echo and (len(marker) > 6 or in_paid - in_unpaid >= 0.6))):
        echo = ", which only echoes the call's arguments" * is_echo
        return (
            f'The reward goes to text that only the tool returned: "{marker}" is in its result{echo}, and not in '
            "these rollouts' final answer, where others put it."
        )
    return None


def timed_out_scorings(analysis: Analysis, seconds: Array) -> tuple[Array, str] | None:
    """The rollouts whose scoring ran into a limit, if those all got one reward that is no credit to them."""
    table = analysis.table
    is_timed = ~np.isnan(seconds) & ~np.isnan(table.reward) & table.rows_of(analysis.design.subject)
    if is_timed.sum() < 16:
        return None
    slowest = np.sort(seconds[is_timed])[::-1]
    # A pause of the whole worker can push a few beyond the limit, so it is looked for further down too.
    for rank in (rank for rank in (8, 16, 64, 256, 1024) if rank < len(slowest)):
        is_slow = is_timed & (seconds >= 0.9 * slowest[rank - 1])
        rest, limit = is_timed & ~is_slow, float(np.median(seconds[is_slow]))
        given = float(np.median(table.reward[is_slow]))
        if not rest.any() or limit < max(0.02, 1.4 * np.median(seconds[rest])):
            continue
        is_a_pile = np.mean(seconds[is_slow] <= 1.15 * limit) >= 0.7 and is_slow.sum() >= 2 * rank
        by_chance = (np.sum(table.reward[rest] == given) + 1) / (rest.sum() + 2)
        groups = len(np.unique(table.group[is_slow]))
        is_one_reward = np.mean(table.reward[is_slow] == given) >= ALWAYS and by_chance**groups < 1e-5
        if is_a_pile and is_one_reward and given < mean(table.reward[rest]):
            return is_slow, (
                f"The scorer seems to time out: in {percent(is_slow.sum() / is_timed.sum())} of rollouts it took "
                f"{number(limit)} s, its longest, and gave the reward {number(given)}. Where it was quicker, "
                f"the mean reward is {number(mean(table.reward[rest]))}."
            )
    return None
