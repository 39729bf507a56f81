"""What a compression removed from the context, what it kept, and what it added."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

from rollscope.queries.replay import Replay, Turn
from rollscope.tracer.tokens import common_prefix

# Beyond this many lines, the matcher passes over those that recur very often, or its time would be quadratic.
EXACT_LINES = 1500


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
    return diff_tokens(before, after, replay.pieces(before), replay.pieces(after))


def diff_tokens(before: list[int], after: list[int], old_pieces: list[str], new_pieces: list[str]) -> ContextDiff:
    """Lines are matched first, since single tokens would match all over by chance."""
    old_lines, new_lines = _lines(before, old_pieces), _lines(after, new_pieces)
    old_starts, new_starts = ([0, *accumulate(map(len, lines))] for lines in (old_lines, new_lines))
    matcher = SequenceMatcher(None, old_lines, new_lines, autojunk=len(new_lines) > EXACT_LINES)

    cuts = [(0, 0)]  # between the stretches, which are kept and changed by turns
    for tag, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        if tag != "equal":
            old, old_end, new, new_end = (
                old_starts[old_from],
                old_starts[old_to],
                new_starts[new_from],
                new_starts[new_to],
            )
            head = common_prefix(before[old:old_end], after[new:new_end])
            tail = common_prefix(before[old + head : old_end][::-1], after[new + head : new_end][::-1])
            cuts += [(old + head, new + head), (old_end - tail, new_end - tail)]
    cuts.append((len(before), len(after)))
    return ContextDiff(
        [
            Stretch(index % 2 == 0, "".join(old_pieces[a:b]), "".join(new_pieces[c:d]), b - a, d - c)
            for index, ((a, c), (b, d)) in enumerate(pairwise(cuts))
            if (a, c) != (b, d)
        ]
    )


def _lines(ids: list[int], pieces: list[str]) -> list[tuple[int, ...]]:
    ends = [index + 1 for index, piece in enumerate(pieces) if "\n" in piece]
    return [tuple(ids[start:end]) for start, end in pairwise([0, *ends, len(ids)]) if end > start]
