"""Token arrays as bytes, and prompts as deltas."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

# Some of verl's token builders replace the model's closing token, or a two-token separator, when they append a
# tool result. That is no compression.
BOUNDARY_TOKENS = 2

TokensT = TypeVar("TokensT", list[int], bytes)


def as_list(values: Iterable[Any]) -> list[Any]:
    if type(values) is list:
        return values
    return values.tolist() if hasattr(values, "tolist") else list(values)


def pack(code: str, values: Iterable[Any] | None) -> bytes | None:
    """`code` is "i" for ids, "f" for logprobs and "b" for a mask."""
    if values is None:
        return None
    values = as_list(values)
    try:
        return struct.pack(f"<{len(values)}{code}", *values)
    except (struct.error, OverflowError):
        # The slow path: a logprob that is None or beyond float32, or a mask of floats.
        return struct.pack(f"<{len(values)}{code}", *map(_to_float32 if code == "f" else int, values))


def _to_float32(value: float | None) -> float:
    if value is None:
        return float("nan")
    return value * float("inf") if abs(value) > 3.4028234e38 else value


def common_prefix(first: TokensT, second: TokensT) -> int:
    # Comparing slices runs in C, which makes bisection faster than a loop over the tokens.
    if second[: len(first)] == first:
        return len(first)
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(frozen=True, slots=True)
class Delta:
    shared: int
    new_ids: list[int]
    last_output: list[int]
    tokens_before: int
    is_rewrite: bool  # the prompt does not extend the previous prompt and output


class ContextWindow:
    """The latest prompt and its output, against which the next prompt is stored."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._ids)

    def replace(self, prompt_ids: list[int]) -> Delta:
        before, shared = len(self._ids), common_prefix(self._ids, prompt_ids)
        is_rewrite = shared < max(self._prompt_tokens, before - BOUNDARY_TOKENS)
        delta = Delta(shared, prompt_ids[shared:], self._ids[self._prompt_tokens :], before, is_rewrite)
        self._ids[shared:] = delta.new_ids
        self._prompt_tokens = len(prompt_ids)
        return delta

    def extend(self, output_ids: list[int]) -> None:
        self._ids += output_ids
