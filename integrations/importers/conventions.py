"""What a foreign span is, and what it said, under OpenTelemetry's, OpenInference's and OpenLLMetry's conventions."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, Literal

from rollscope.tracer import raw
from rollscope.tracer.text import storable

Attributes = dict[str, Any]
Message = tuple[str, str]  # role and text
Kind = Literal["turn", "tool", "compression", "reward", "other"]

TOOL = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
ARGUMENTS = ("gen_ai.tool.call.arguments", "input.value", "ai.toolCall.args", "traceloop.entity.input")
RESULT = ("gen_ai.tool.call.result", "output.value", "ai.toolCall.result", "traceloop.entity.output")
INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")

_KINDS: dict[str, dict[str, Kind]] = {
    "gen_ai.operation.name": {
        "chat": "turn",
        "text_completion": "turn",
        "generate_content": "turn",
        "execute_tool": "tool",
    },
    "openinference.span.kind": {"llm": "turn", "tool": "tool"},
    "llm.request.type": {"chat": "turn", "completion": "turn"},
    "traceloop.span.kind": {"tool": "tool"},
    "mcp.method.name": {"tools/call": "tool"},
    "gen_ai.evaluation.name": {"reward": "reward"},
}
# For each direction: the keys of a list of messages, the prefixes of numbered messages, and the keys of bare text.
_MESSAGES = {
    "input": (
        ("gen_ai.input.messages", "ai.prompt.messages"),
        ("llm.input_messages", "gen_ai.prompt"),
        ("gen_ai.prompt", "input.value"),
    ),
    "output": (
        ("gen_ai.output.messages",),
        ("llm.output_messages", "gen_ai.completion"),
        ("gen_ai.completion", "ai.response.text", "output.value"),
    ),
}
_NUMBERED = re.compile(r"(.+?)\.(\d{1,6})\.(?:message\.)?(.+)")


def kind_of(attributes: Attributes) -> Kind:
    for key, kinds in _KINDS.items():
        if kind := kinds.get(str(attributes.get(key)).lower()):
            return kind
    if "rollscope.compression" in attributes:
        return "compression"
    if "ai.toolCall.name" in attributes:
        return "tool"
    is_unlabelled = "gen_ai.operation.name" not in attributes and "gen_ai.request.model" in attributes
    return "turn" if is_unlabelled and first(attributes, OUTPUT_TOKENS) is not None else "other"


def first(attributes: Attributes, keys: tuple[str, ...]) -> Any:
    return next((attributes[key] for key in keys if attributes.get(key) is not None), None)


def as_text(value: Any) -> str | None:
    return None if value is None else storable(value) if isinstance(value, str) else raw.encode(value)


def messages(attributes: Attributes, direction: str) -> list[Message]:
    listed, prefixes, bare = _MESSAGES[direction]
    role = "user" if direction == "input" else "assistant"
    found = first(attributes, listed)
    with suppress(ValueError, RecursionError):
        found = json.loads(found) if isinstance(found, str) else found
    if isinstance(found, list):
        return [(str(item.get("role", role)), _content(item)) for item in found if isinstance(item, dict)]

    numbered: dict[int, Attributes] = defaultdict(dict)
    for key, value in attributes.items():
        if key.startswith(prefixes) and (match := _NUMBERED.fullmatch(key)) and match[1] in prefixes:
            numbered[int(match[2])][match[3]] = value
    if numbered:
        return [(str(fields.get("role", role)), _flat_content(fields)) for _, fields in sorted(numbered.items())]
    text = as_text(first(attributes, bare) if found is None else found)
    return [] if text is None else [(role, text)]


def _content(message: Attributes) -> str:
    parts = message.get("parts", message.get("content"))
    return "\n".join(map(_part_text, parts)) if isinstance(parts, list) else as_text(parts) or ""


def _part_text(part: Any) -> str:
    text = first(part, ("content", "text", "response")) if isinstance(part, dict) else None
    return as_text(part if text is None else text) or ""


def _flat_content(fields: Attributes) -> str:
    """The text, and each tool call's name and arguments."""
    texts = (value for key, value in fields.items() if key.endswith(("content", ".text", ".name", ".arguments")))
    return "\n".join(as_text(text) or "" for text in texts)
