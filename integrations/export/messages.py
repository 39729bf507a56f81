"""The text of prompts and replies, and its shape as GenAI messages."""

import re
from typing import Any

from rollscope.queries.conversation.masks import LEFT_OUT, Masks
from rollscope.queries.conversation.messages import shorten as shorten
from rollscope.queries.conversation.reader import Conversation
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


def input_messages(conversation: Conversation, turn: int) -> list[dict[str, Any]] | None:
    """Only those that the turn adds. Whole prompts would grow with the square of a rollout's length."""
    added = [each for each in conversation.exported_messages if each.turn == turn and not each.generated]
    return [message(each.role, each.text) for each in added] or None


def output_messages(conversation: Conversation, turn: int | None, finish_reason: str) -> list[dict[str, Any]] | None:
    """The turn's reply. For None, the last reply of the first context, which is the rollout's answer."""
    replies = [each for each in conversation.exported_messages if each.generated]
    chosen = [each for each in replies if (each.context == 0 if turn is None else each.turn == turn)]
    return [message("assistant", each.text, finish_reason=finish_reason) for each in chosen[-1:]] or None


def transcript(conversation: Conversation) -> str:
    return "".join(each.opening + each.text + each.closing for each in conversation.exported_messages)
