"""The text of prompts and replies, and its shape as GenAI messages."""

import re
from typing import Any

from rollscope.queries.conversation.masks import LEFT_OUT, Masks
from rollscope.tracer.secrets import mask
from rollscope.tracer.tokens.vocabulary import Vocabulary

# ChatML's and Llama 3's. Under any other template a prompt stays one message.
_ROLE = re.compile(r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n")
_CLOSERS = ("<|im_end|>", "<|eot_id|>", "<|begin_of_text|>")


def text_of(vocabulary: Vocabulary | None, ids: list[int] | None, text: str | None, masks: Masks) -> str | None:
    """None if the run has neither the text nor a tokenizer. Unlike stored text, ids can still spell a credential."""
    return masks.hide(mask(vocabulary.decode(ids))) if text is None and ids is not None and vocabulary else text


def prompt_of(
    vocabulary: Vocabulary | None, ids: list[int] | None, text: str | None, masks: Masks, turn: int
) -> str | None:
    return LEFT_OUT if masks.is_unsafe(turn) else text_of(vocabulary, ids, text, masks)


def split_roles(prompt: str, first_role: str) -> list[tuple[str, str]]:
    """Each message's role and text. Empty ones, such as the opening of the reply, are left out."""
    opening, *rest = _ROLE.split(prompt)
    messages = [(first_role, opening), *((a or b, text) for a, b, text in zip(*[iter(rest)] * 3, strict=True))]
    return [
        ("tool" if role == "ipython" or text.startswith("<tool_response>") else role, body)
        for role, text in messages
        if (body := without_closer(text)).strip()
    ]


def without_closer(text: str) -> str:
    trimmed = text.rstrip("\n")
    return next((trimmed.removesuffix(closer) for closer in _CLOSERS if trimmed.endswith(closer)), text)


def message(role: str, text: str, **more: str) -> dict[str, Any]:
    part = {"type": "tool_call_response", "response": text} if role == "tool" else {"type": "text", "content": text}
    return {"role": role, "parts": [part], **more}


def shorten(text: str, limit: int | None) -> str:
    """Both ends stay, because an error or an answer tends to come last."""
    if limit is None or len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[… {len(text) - limit // 2 * 2:,} characters cut …]{text[len(text) - limit // 2 :]}"
