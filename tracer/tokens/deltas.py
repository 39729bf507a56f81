"""Token arrays as bytes, and prompts as deltas."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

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
        # Both take half the time of `struct.pack`, which copies its arguments twice.
        return bytes(bytearray(values)) if code == "b" else struct.Struct(f"<{len(values)}{code}").pack(*values)
    except (struct.error, OverflowError, TypeError, ValueError):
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


class Delta(NamedTuple):
    shared: int
    new_ids: list[int]
    last_output: list[int]  # empty if the prompt has all of it in place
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
        before, prompt_before, new_ids = len(self._ids), self._prompt_tokens, prompt_ids[len(self._ids) :]
        self._prompt_tokens = len(prompt_ids)
        # Lists of the same int objects compare by address. A slice of the prompt would touch each of those objects.
        self._ids += new_ids
        if self._ids == prompt_ids:
            return Delta(before, new_ids, [], before, False)
        shared = common_prefix(self._ids, prompt_ids)
        is_rewrite = shared < max(prompt_before, before - BOUNDARY_TOKENS)
        delta = Delta(shared, prompt_ids[shared:], self._ids[prompt_before:before], before, is_rewrite)
        self._ids[shared:] = delta.new_ids
        return delta

    def extend(self, output_ids: list[int]) -> None:
        self._ids += output_ids
