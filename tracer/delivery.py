"""Finds what became of a tool's result in the next prompt, for loops that do not say."""

from bisect import bisect_left

# A shorter match could be chance.
MIN_MATCH = 12


def find_shown(result: str, prompt_text: str) -> str | None:
    """The result if it is there whole; else the stretch from its head to its tail, if one of them is there."""
    if result.strip() in prompt_text:  # Many chat templates trim a message.
        return result
    lengths = range(1, len(result) + 1)
    head = bisect_left(lengths, True, key=lambda length: result[:length] not in prompt_text)
    start = prompt_text.rfind(result[:head]) if head >= MIN_MATCH else 0
    rest = prompt_text[start + head :] if head >= MIN_MATCH else prompt_text
    tail = bisect_left(lengths, True, key=lambda length: result[-length:] not in rest)
    if head < MIN_MATCH:
        return result[-tail:] if tail >= MIN_MATCH else None
    return result[:head] + (rest[: rest.find(result[-tail:]) + tail] if tail >= MIN_MATCH else "")
