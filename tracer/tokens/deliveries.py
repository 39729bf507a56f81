"""Finds what became of tool results in the next prompt."""

import json
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

from rollscope.tracer.format.records import ToolCallRow
from rollscope.tracer.text import storable
from rollscope.tracer.tokens.deltas import Delta
from rollscope.tracer.tokens.vocabulary import Vocabulary

# A shorter match could be chance.
MIN_MATCH = 12
# Room for the chat template around one result.
TEMPLATE_TOKENS = 48


class _Call(Protocol):
    row: ToolCallRow
    shown: str | None


CallT = TypeVar("CallT", bound=_Call)


class Delivery(NamedTuple):
    text: str
    copies: int = 1


def deliveries(
    calls: list[CallT], delta: Delta, compacted: bool, vocabulary: Vocabulary | None
) -> dict[CallT, Delivery]:
    """What the prompt shows of each call. The loop's word is taken, unless a compression came after it."""
    expected = {
        call: text for call in calls if (text := call.row.result if call.shown is None else call.shown) is not None
    }
    in_doubt = [call for call in expected if compacted or call.shown is None]
    found = {call: Delivery(text) for call, text in expected.items()}
    if vocabulary is None or not in_doubt:
        return found

    most_tokens = len(delta.last_output) + sum(len(text.encode()) + TEMPLATE_TOKENS for text in expected.values())
    added = storable(vocabulary.decode(delta.new_ids[-most_tokens:] if compacted else delta.new_ids))
    if delta.is_rewrite and delta.last_output:  # Results follow the reply that asked for them, which may quote them.
        added = added.rpartition(storable(vocabulary.decode(delta.last_output)))[2]
    for call in in_doubt:
        del found[call]
        shown = find_shown(expected[call], added)
        if shown is not None:
            found[call] = Delivery(shown, 1 if compacted else _copies(shown.strip(), added, expected.values()))
        elif added and not compacted:  # The loop reformatted the result, and this is what came of it.
            found[call] = Delivery(added)
    return found


def _copies(shown: str, prompt_text: str, results: Iterable[str]) -> int:
    """Other results of the turn may have the same text, and those are no copies."""
    if len(shown) < MIN_MATCH:
        return 1
    return max(1, prompt_text.count(shown) - sum(result.count(shown) for result in results) + 1)


def find_shown(result: str, prompt_text: str) -> str | None:
    """The result if it is there whole; else the stretch from its head to its tail, if one of them is there."""
    # Many chat templates trim a message, and gpt-oss's writes it as a JSON string.
    if result.strip() in prompt_text or json.dumps(result, ensure_ascii=False) in prompt_text:
        return result
    lengths = range(1, len(result) + 1)
    head = bisect_left(lengths, True, key=lambda length: result[:length] not in prompt_text)
    start = prompt_text.rfind(result[:head]) if head >= MIN_MATCH else 0
    rest = prompt_text[start + head :] if head >= MIN_MATCH else prompt_text
    tail = bisect_left(lengths, True, key=lambda length: result[-length:] not in rest)
    if head < MIN_MATCH:
        return result[-tail:] if tail >= MIN_MATCH else None
    return result[:head] + (rest[: rest.find(result[-tail:]) + tail] if tail >= MIN_MATCH else "")
