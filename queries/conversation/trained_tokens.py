"""Every token that went to the trainer, with where it came from and what the trainer made of it."""

import functools
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollscope.queries.conversation.vocabularies import load_vocabulary
from rollscope.queries.store import Store
from rollscope.tracer.tokens.vocabulary import Vocabulary

OriginKind = Literal["prompt", "generated", "tool_result", "template", "carried_over", "unseen"]


class Origin(NamedTuple):
    """`unseen` is a token that the server neither read nor wrote in that place."""

    kind: OriginKind
    turn: int | None = None  # the turn that wrote it, or whose call it answers
    call: int | None = None  # that call's `position`


@dataclass(frozen=True)
class TrainedSequence:
    """The lists run over the prompt and the response, and have one length. None is a value that is not there."""

    sequence: int
    prompt_tokens: int
    ids: list[int]
    mask: list[int | None]
    origins: list[Origin]
    logprobs: list[float | None]
    trainer_logprobs: list[float | None]
    advantages: list[float | None]
    reward: float | None  # as the trainer got it


@dataclass(frozen=True)
class _Turn:
    turn: int
    parent: int | None
    prompt_tokens: int
    output_tokens: int
    results: list[dict[str, Any]]  # of its parent's calls
    is_compressed: bool
    tokenizer: str | None


def trained_sequences(store: Store, run: str, trajectory_id: str) -> list[TrainedSequence]:
    """A sequence whose ids were pruned or lost is left out."""
    turns = store.fetch("conversation/trained_turns", _Turn, run=run, id=trajectory_id)
    vocabulary = load_vocabulary(store, run, turns[0].tokenizer) if turns else None
    sequences = []
    for row in store.fetch("conversation/trained_sequences", dict, run=run, id=trajectory_id):
        ids, offset = row["prompt_ids"] + row["response_ids"], len(row["prompt_ids"])
        place = functools.partial(_place, offset, len(ids))
        mask = [0] * offset + place(row["response_mask"])[offset:]
        edges = [offset + edge for edge in row["trained_edges"] or ()]
        trainer_logprobs, advantages = (
            [value if bisect_right(edges, index) % 2 else None for index, value in enumerate(place(values))]
            for values in (row["trainer_logprobs"], row["advantages"] or [row["advantage"]] * len(ids))
        )
        origins = _origins(ids, mask, row["matched"] or [], turns, vocabulary)
        sequences.append(
            TrainedSequence(
                row["sequence"],
                offset,
                ids,
                mask,
                origins,
                place(row["logprobs"]),
                trainer_logprobs,
                advantages,
                row["reward"],
            )
        )
    return sequences


def _place(offset: int, length: int, values: list[Any] | None) -> list[Any]:
    """A response's values in their places in the sequence, even if the loop gave too few or too many."""
    return ([None] * offset + (values or []) + [None] * length)[:length]


def _origins(
    ids: list[int], mask: list[Any], matched: list[int], turns: list[_Turn], vocabulary: Vocabulary | None
) -> list[Origin]:
    origins = [Origin("unseen")] * len(ids)

    def mark(start: int, stop: int, origin: Origin) -> None:
        origins[start:stop] = [origin] * (stop - start)

    by_number = {turn.turn: turn for turn in turns if turn.turn < len(matched)}
    if not by_number:
        return origins
    seen = max(matched)
    line = [max(by_number.values(), key=lambda turn: (matched[turn.turn], -turn.turn))]
    while (parent := line[-1].parent) in by_number:
        line.append(by_number[parent])
    line.reverse()
    opening = max((index for index, turn in enumerate(line) if turn.is_compressed), default=0)
    done = min(matched[line[0].turn], line[0].prompt_tokens)
    mark(0, done, Origin("prompt"))

    for turn in line[opening:]:
        gap = slice(done, max(done, min(turn.prompt_tokens, seen)))
        mark(gap.start, gap.stop, Origin("carried_over") if turn is line[opening] else Origin("template", turn.parent))
        for position, start, stop in _find_results(ids[gap], turn.results, vocabulary):
            mark(gap.start + start, gap.start + stop, Origin("tool_result", turn.parent, position))
        done = max(gap.stop, matched[turn.turn])
        mark(gap.stop, done, Origin("generated", turn.turn))
    # A reply from before a rewrite that left it in place, and that this sequence trains.
    for turn in line[:opening]:
        if any(mask[turn.prompt_tokens : matched[turn.turn]]):
            mark(turn.prompt_tokens, matched[turn.turn], Origin("generated", turn.turn))
    return origins


def _find_results(
    ids: list[int], results: list[dict[str, Any]], vocabulary: Vocabulary | None
) -> list[tuple[int, int, int]]:
    """Each call's position, and the tokens that hold its result. From the end, since an older one may read the same."""
    if vocabulary is None or not results:
        return []
    text, counts = vocabulary.decode(ids), range(len(ids) + 1)
    found, limit = [], len(text)
    for result in reversed(results):
        shown = result["text"] if result["text"] in text[:limit] else result["text"].strip()
        if shown and (start := text.rfind(shown, 0, limit)) >= 0:
            end = start + len(shown)
            # A prefix that ends inside a character decodes to a replacement mark, which is not yet that character.
            first = bisect_right(counts, start, key=lambda count: len(vocabulary.decode(ids[:count]))) - 1
            stop = bisect_left(counts, True, key=lambda count: vocabulary.decode(ids[:count])[:end] == text[:end])
            found.append((result["position"], first, stop))
            limit = start
    return found
