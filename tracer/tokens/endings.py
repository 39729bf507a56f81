"""Tells a reply that the model finished from one that the engine cut or aborted."""

from collections.abc import Mapping
from typing import Any

from rollscope.tracer.format.records import FinishReason
from rollscope.tracer.tokens.vocabulary import Vocabulary

# As vLLM, SGLang and the chat APIs name them.
_REPORTED: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "tool_calls", "tool_use", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "max_tokens"), "length"),
    **dict.fromkeys(("abort", "aborted"), "abort"),
}


def finish_reason(
    ids: list[int], stop_reason: object, sampling: Mapping[str, Any], vocabulary: Vocabulary | None
) -> FinishReason | None:
    """verl's vLLM server reports a stop and a cut alike, as `completed`. It keeps the token that stopped a reply."""
    if isinstance(stop_reason, str) and stop_reason in _REPORTED:
        return _REPORTED[stop_reason]
    is_closed = bool(ids) and vocabulary is not None and vocabulary.is_special(int(ids[-1]))
    if is_closed or (ids and ids[-1] in (sampling.get("stop_token_ids") or ())):
        return "stop"
    if vocabulary is None or is_closed is None:
        return None
    stops = sampling.get("stop") or ()
    for stop in [stops] if isinstance(stops, str) else stops:
        if stop in vocabulary.decode(ids[-len(stop.encode()) - 1 :]):
            return "stop"
    limit = sampling.get("max_tokens") or sampling.get("max_new_tokens")
    return "length" if stop_reason == "completed" or len(ids) == limit else None
