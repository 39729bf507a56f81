"""What a compression removed from the context, what it kept, and what it added."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from rollscope.queries.conversation.alignment import Ids, Run, common_runs, find_last
from rollscope.queries.conversation.replay import Replay, Turn

# A kept run of only white space, up to this many tokens, is chance and does not split a change in two.
MAX_BLANK_TOKENS = 32


@dataclass(frozen=True)
class Stretch:
    is_kept: bool
    before: str
    after: str
    tokens_before: int
    tokens_after: int


@dataclass(frozen=True)
class ContextDiff:
    """The counts are cheap. Text is decoded only for `stretches`."""

    runs: list[Run]
    tokens_before: int
    tokens_after: int
    pieces: Callable[[], tuple[list[str], list[str]]]  # the text of each token, before and after
    new_from: int | None = None  # where the part that follows the last reply starts

    @property
    def kept(self) -> int:
        return sum(run.length for run in self.runs)

    @property
    def removed(self) -> int:
        return self.tokens_before - self.kept

    @property
    def added(self) -> int:
        return self.tokens_after - self.kept

    @cached_property
    def stretches(self) -> list[Stretch]:
        old, new = self.pieces()
        kept = {(run.old, run.new) for run in self.runs}
        cuts = [(0, 0), *(cut for a, c, n in self.runs for cut in ((a, c), (a + n, c + n)))]
        cuts += [(len(old), len(new) if self.new_from is None else self.new_from), (len(old), len(new))]
        return [
            Stretch((a, c) in kept, "".join(old[a:b]), "".join(new[c:d]), b - a, d - c)
            for (a, c), (b, d) in pairwise(cuts)
            if (a, c) != (b, d)
        ]


def compression_diff(replay: Replay, turn: Turn) -> ContextDiff | None:
    """The parent's prompt and output against this turn's prompt, or None if their tokens are not on record."""
    conversation, speller = replay.conversation, replay.speller
    if turn.parent_turn is None:
        return None
    before, after = conversation.context_ids(turn.parent_turn), conversation.prompt_ids(turn.turn)
    if before is None or after is None or not len(before) or not len(after):
        return None
    # What follows the last reply is new, however much it resembles an older result that was removed.
    reply = conversation.exchanges[turn.parent_turn].said
    start = find_last(after, reply)
    end = len(after) if start is None else start + len(reply)
    runs = _kept_runs(before, after[:end], lambda token: speller.spell([token]) if speller else f"{token} ")
    return ContextDiff(
        runs, len(before), len(after), lambda: (replay.pieces(before.tolist()), replay.pieces(after.tolist())), end
    )


def diff_tokens(before: list[int], after: list[int], old_pieces: list[str], new_pieces: list[str]) -> ContextDiff:
    text_of = dict(zip(before + after, old_pieces + new_pieces, strict=True))
    runs = _kept_runs(np.array(before, np.int32), np.array(after, np.int32), text_of.__getitem__)
    return ContextDiff(runs, len(before), len(after), lambda: (old_pieces, new_pieces))


def _kept_runs(before: Ids, after: Ids, text_of: Callable[[int], str]) -> list[Run]:
    def is_chance(run: Run) -> bool:
        is_at_an_end = run[:2] == (0, 0) or (run.old + run.length, run.new + run.length) == (len(before), len(after))
        if is_at_an_end or run.length > MAX_BLANK_TOKENS:
            return False
        return not "".join(map(text_of, before[run.old : run.old + run.length].tolist())).strip()

    return [run for run in common_runs(before, after, lambda token: "\n" in text_of(token)) if not is_chance(run)]
