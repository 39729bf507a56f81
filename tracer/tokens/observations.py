"""Reads the messages that follow a reply in a prompt, and the calls that a reply has in the common text formats."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

# A chat template's own token. Those that stand for an image or a sound are part of a message.
MARKER = re.compile(
    r"<[|\uff5c](?![^<>\s]*(?:vision|image|video|audio|media|box))[^<>\s]{1,40}>|<\w{1,20}\|>"
    r"|<(?:start|end)_of_turn>|</?s>|<[be]os>"
)
HEADER = re.compile(
    r"(?:<\|im_start\|>|<start_of_turn>|<\|turn>)(\w+)(?:\n|<\|im_sep\|>)"  # ChatML, Gemma, Phi-4
    r"|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*"  # Llama
    r"|<\|start\|>(\w+)[^<]{0,200}(?:<\|channel\|>[^<]{0,200})?(?:<\|message\|>)?"  # gpt-oss
    r"|<\|im_(user|assistant|system)\|>[^<]{0,200}<\|im_middle\|>"  # Kimi
    r"|<[|\uff5c]((?i:system|user|assistant)|observation|tool▁output▁begin)[|\uff5c]>"  # GLM, Phi-3, DeepSeek
    r"|<\|(tool)_response>"  # Gemma 4
)
_ROLES = {"model": "assistant"} | dict.fromkeys(("ipython", "functions", "observation", "tool▁output▁begin"), "tool")
_RESULT_TAGS = ("tool_response", "tool_result")
_MARKUP = re.compile(rf"{MARKER.pattern}|</?(?:{'|'.join(_RESULT_TAGS)})>")
_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?")


class Message(NamedTuple):
    role: str | None  # None for text under no header that is known here
    text: str  # without the whitespace around it
    start: int
    is_tagged: bool = False  # It stands in tags such as <tool_response>.


def split_observation(text: str) -> list[Message]:
    """A header that asks for the next reply gives a last message with the role `assistant`."""
    headers = list(HEADER.finditer(text))
    names = [header[header.lastindex or 0].lower() for header in headers]
    roles = [None, *(_ROLES.get(name, name) for name in names)]
    starts, stops = [0, *(header.end() for header in headers)], [*(header.start() for header in headers), len(text)]
    return [
        message
        for role, start, stop in zip(roles, starts, stops, strict=True)
        for message in _messages(role, text, *_without_markers(text, start, stop))
        if message.text or message.role
    ]


def is_plain(text: str) -> bool:
    """Whether it has text, and none that a template could have written. Otherwise it is unclear where it ends."""
    return bool(text) and not _MARKUP.search(text)


def _without_markers(text: str, start: int, stop: int) -> tuple[int, int]:
    markers = list(MARKER.finditer(text, start, stop))
    while markers and not text[markers[-1].end() : stop].strip():
        stop = markers.pop().start()
    for marker in markers:
        if text[start : marker.start()].strip():
            break
        start = marker.end()
    return start, stop


def _messages(role: str | None, text: str, start: int, stop: int) -> Iterator[Message]:
    whole = _trimmed(role, text, start, stop)
    tags = (tag for tag in _RESULT_TAGS if whole.text.startswith(f"<{tag}>") and whole.text.endswith(f"</{tag}>"))
    if (tag := next(tags, None)) is None:
        yield whole
        return
    start, stop = whole.start + len(f"<{tag}>"), whole.start + len(whole.text) - len(f"</{tag}>")
    gaps = re.compile(rf"</{tag}>\s*<{tag}>").finditer(text, start, stop)
    edges = [start, *(edge for gap in gaps for edge in gap.span()), stop]
    for first, last in zip(edges[::2], edges[1::2], strict=True):
        yield _trimmed("tool", text, first, last)._replace(is_tagged=True)


def _trimmed(role: str | None, text: str, start: int, stop: int) -> Message:
    body = text[start:stop].lstrip()
    return Message(role, body.rstrip(), stop - len(body))


def calls_in(reply: str) -> list[tuple[str, str]]:
    """The name and the arguments of each call that can be read as Hermes's JSON or as Qwen3-Coder's XML."""
    blocks = (piece.partition(_OPEN_CALL)[2] for piece in reply.split(_CLOSE_CALL)[:-1])
    return [call for block in blocks if (call := _read_call(block))]


def _read_call(block: str) -> tuple[str, str] | None:
    if function := _XML_FUNCTION.match(block):
        pieces = _XML_PARAMETER.split(block)
        values = (piece.partition("</parameter>")[0].removesuffix("\n") for piece in pieces[2::2])
        return function[1], json.dumps(dict(zip(pieces[1::2], values, strict=True)), ensure_ascii=False)
    try:
        call = json.loads(block)
        return str(call["name"]), json.dumps(call["arguments"], ensure_ascii=False)
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
