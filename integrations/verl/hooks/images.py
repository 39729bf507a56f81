"""Counts a training sample's images, and the places that its tokens have for them."""

import functools
from itertools import chain, groupby
from typing import Any

# The token of which an image's place is made, in Qwen-VL, Llama, Gemma, InternVL, Pixtral, Kimi-VL and LLaVA.
_PLACEHOLDERS = (
    "<|image_pad|>",
    "<|image|>",
    "<image_soft_token>",
    "<IMG_CONTEXT>",
    "[IMG]",
    "<|media_pad|>",
    "<image>",
)
# With one of these, neighbouring images are apart. Without, their tokens run together and cannot be counted.
_OPENINGS = ("<|vision_start|>", "<|begin_of_image|>", "<start_of_image>", "<img>", "<|media_start|>")


def count_images(output: Any, tokenizer: Any, *, has_processor: bool) -> dict[str, int | None] | None:
    """None for an `AgentLoopOutput` without images. `placeholders` is None where it cannot be told."""
    media = getattr(output, "multi_modal_data", None) or {}
    images = media.get("images") or media.get("image")
    if not images:
        return None
    count, (placeholder, are_apart) = len(images) if isinstance(images, list | tuple) else 1, _markers(tokenizer)
    if placeholder is None:
        return {"count": count, "placeholders": None if has_processor or tokenizer is None else 0}
    runs = sum(token == placeholder for token, _ in groupby(chain(output.prompt_ids, output.response_ids)))
    return {"count": count, "placeholders": runs if are_apart or not runs else None}


@functools.cache
def _markers(tokenizer: Any) -> tuple[int | None, bool]:
    added: dict[str, int] = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return next((added[name] for name in _PLACEHOLDERS if name in added), None), not added.keys().isdisjoint(_OPENINGS)
