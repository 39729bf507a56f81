"""What a compression removed from the context, what it kept, and what it added."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from rollscope.queries.conversation.replay import Replay, Turn
from rollscope.tracer.tokens.deltas import common_prefix

MAX_LINE_PAIRS = 25_000_000  # 100 MB. Beyond it, only the common start and end count as kept.


@dataclass(frozen=True)
class Stretch:
    is_kept: bool
    before: str
    after: str
    tokens_before: int
    tokens_after: int


@dataclass(frozen=True)
class ContextDiff:
    stretches: list[Stretch]

    @property
    def kept(self) -> int:
        return sum(stretch.tokens_before for stretch in self.stretches if stretch.is_kept)

    @property
    def removed(self) -> int:
        return sum(stretch.tokens_before for stretch in self.stretches if not stretch.is_kept)

    @property
    def added(self) -> int:
        return sum(stretch.tokens_after for stretch in self.stretches if not stretch.is_kept)


def compression_diff(replay: Replay, turn: Turn) -> ContextDiff | None:
    """The previous prompt and output against this turn's prompt, or None if their tokens are not on record."""
    before, after = replay.context_before(turn.turn), replay.prompt_ids(turn)
    if not before or not after:
        return None
    # What follows the last reply is new, however much it resembles an older result that was removed.
    reply, pieces = replay.turns[turn.turn - 1].output_ids, replay.pieces(after)
    ends = (end for end in range(len(after), len(reply) - 1, -1) if reply and after[end - 1] == reply[-1])
    end = next((end for end in ends if after[end - len(reply) : end] == reply), len(after))
    stretches = diff_tokens(before, after[:end], replay.pieces(before), pieces[:end]).stretches
    return ContextDiff(
        stretches + [Stretch(False, "", "".join(pieces[end:]), 0, len(after) - end)] * (end < len(after))
    )


def diff_tokens(before: list[int], after: list[int], old_pieces: list[str], new_pieces: list[str]) -> ContextDiff:
    """Lines are matched first, since single tokens would match all over by chance."""
    old_lines, new_lines = _lines(before, old_pieces), _lines(after, new_pieces)
    old_starts, new_starts = ([0, *accumulate(map(len, lines))] for lines in (old_lines, new_lines))
    matches = [(-1, -1), *_matching_lines(old_lines, new_lines), (len(old_lines), len(new_lines))]

    cuts = [(0, 0)]  # between the stretches, which are kept and changed by turns
    for (old_from, new_from), (old_to, new_to) in pairwise(matches):
        old, old_end = old_starts[old_from + 1], old_starts[old_to]
        new, new_end = new_starts[new_from + 1], new_starts[new_to]
        if (old, new) != (old_end, new_end):
            head = common_prefix(before[old:old_end], after[new:new_end])
            tail = common_prefix(before[old + head : old_end][::-1], after[new + head : new_end][::-1])
            if len(cuts) > 1 and not "".join(old_pieces[cuts[-1][0] : old + head]).strip():
                cuts.pop()  # A blank line that both have by chance does not split a change in two.
            else:
                cuts.append((old + head, new + head))
            cuts.append((old_end - tail, new_end - tail))
    cuts.append((len(before), len(after)))
    return ContextDiff(
        [
            Stretch(index % 2 == 0, "".join(old_pieces[a:b]), "".join(new_pieces[c:d]), b - a, d - c)
            for index, ((a, c), (b, d)) in enumerate(pairwise(cuts))
            if (a, c) != (b, d)
        ]
    )


def _matching_lines(old: list[tuple[int, ...]], new: list[tuple[int, ...]]) -> list[tuple[int, int]]:
    """The pairs of equal lines that keep the most tokens.

    difflib takes the longest block first. In a rollout, whose turns look alike, that pairs a turn with the wrong one.
    """
    if len(old) * len(new) > MAX_LINE_PAIRS:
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


def _lines(ids: list[int], pieces: list[str]) -> list[tuple[int, ...]]:
    ends = [index + 1 for index, piece in enumerate(pieces) if "\n" in piece]
    return [tuple(ids[start:end]) for start, end in pairwise([0, *ends, len(ids)]) if end > start]
