"""A training sequence as its difference from the turns, where nearly all of its tokens already are.

The encoding loses nothing. It also reduces a sequence to a few numbers for each turn, and the audit reads those.
"""

from collections.abc import Iterable
from typing import Any

from rollscope.tracer.format.records import SequenceRow, TurnRow
from rollscope.tracer.tokens.contexts import quotes_reply
from rollscope.tracer.tokens.deltas import WIDTH, match_turns, pack

_TO_FLAGS = bytes([0] + [1] * 255)


def encode_sequence(
    turns: list[TurnRow] | None,
    prompt_ids: Iterable[int],
    response_ids: Iterable[int],
    response_mask: Iterable[int],
    logprobs: Iterable[float] | None,
) -> SequenceRow:
    """`turns` are all of the trajectory's, or None if one could not be recorded."""
    prompt, response, mask = (_packed(*pair) for pair in (("i", prompt_ids), ("i", response_ids), ("b", response_mask)))
    ids, flags = prompt + response, mask.translate(_TO_FLAGS)
    matched = match_turns(ids, turns or [])
    if turns and not _is_related(ids, turns, matched):  # It was generated out of the recorder's sight.
        turns, matched = [], []
    row = SequenceRow(
        prompt_tokens=len(prompt) // WIDTH,
        response_tokens=len(response) // WIDTH,
        matched=None if turns is None else pack("i", matched),
        new_ids=ids[max(matched, default=0) * WIDTH :],
        mask_length=len(mask),
        mask_edges=pack("i", mask_edges(flags)),
        response_mask=None if flags == mask else mask,
    )
    if (packed := pack("f", logprobs)) is not None:
        row.logprob_count = len(packed) // WIDTH
        sources = _logprob_sources(packed, row.prompt_tokens, turns or [], matched)
        row.logprob_turns, row.logprobs = pack("i", sources), packed if sources is None else None
    return row


def mask_edges(flags: bytes) -> list[int]:
    """Where each run of ones starts and stops."""
    edges, position, flags = [], 0, flags + b"\0"
    while (position := flags.find(1, position)) >= 0:
        edges += [position, position := flags.index(0, position)]
    return edges


def _packed(code: str, values: Iterable[Any]) -> bytes:
    return pack(code, values) or b""


def _is_related(ids: bytes, turns: list[TurnRow], matched: list[int]) -> bool:
    """Whether a turn is behind these ids: they begin with its prompt, or hold some of its reply in another place."""
    if any(count >= (turn.prompt_tokens or 0) for turn, count in zip(turns, matched, strict=True)):
        return True
    return any(turn.output_ids and (turn.output_ids in ids or quotes_reply(ids, turn)) for turn in turns)


def _logprob_sources(logprobs: bytes, offset: int, turns: list[TurnRow], matched: list[int]) -> list[int] | None:
    """The turns whose logprobs, in their own places and with zeros between, make up `logprobs`. None if none do."""
    sources, done = [], 0
    for turn, count in zip(turns, matched, strict=True):
        place = turn.prompt_tokens or 0
        own, start = (turn.logprobs or b"")[: max(0, count - place) * WIDTH], (place - offset) * WIDTH
        if own and start >= done and logprobs.startswith(bytes(start - done) + own, done):
            sources.append(turn.turn)
            done = start + len(own)
    return sources if logprobs.endswith(bytes(len(logprobs) - done)) else None
