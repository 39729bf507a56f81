"""Reads the text of prompts and replies as messages. It knows the common chat templates, and leaves others whole."""

import re
from dataclasses import dataclass

from rollscope.queries.conversation.replay import Replay, Turn

_HEADER = re.compile(
    r"<\|im_start\|>(\w+)\n"  # ChatML
    r"|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*"  # Llama
    r"|<start_of_turn>(\w+)\n"  # Gemma
    r"|<\|(system|user|assistant|observation)\|>\n?"  # GLM, Phi
)
_BARE_HEADER = re.compile(r"(?m)\n?^(system|user|assistant|tool)\n")  # what is left once special tokens are dropped
_ENDS = r"<\|(?:im_end|eot_id|eom_id|end|endoftext|begin_of_text)\|>|<end_of_turn>|<bos>"
_FRAME = re.compile(rf"\A(?:\n*(?:{_ENDS}))+\n?|(?:(?:{_ENDS})\n?)+\Z")
_CALL = re.compile(r"(?s)<tool_call>.*?</tool_call>")
_RESULT_TAG = re.compile(r"</?tool_response>")


@dataclass(frozen=True)
class Message:
    role: str  # or "prompt", where the template is unknown
    text: str


@dataclass(frozen=True)
class Reply:
    reasoning: str
    text: str


def split_messages(text: str) -> list[Message]:
    headers = list(_HEADER.finditer(text))
    if not headers and _BARE_HEADER.match(text):
        headers = list(_BARE_HEADER.finditer(text))
    roles = ["prompt", *(header[header.lastindex or 0] for header in headers)]
    starts, stops = [0, *(header.end() for header in headers)], [*(header.start() for header in headers), len(text)]
    bodies = (_FRAME.sub("", text[start:stop]) for start, stop in zip(starts, stops, strict=True))
    return [Message(role, body) for role, body in zip(roles, bodies, strict=True) if body.strip()]


def new_messages(replay: Replay, turn: Turn) -> list[Message]:
    """What a prompt added, apart from the tools' results, which belong to their calls."""
    calls = replay.calls_of(turn.turn - 1)
    shown = sorted((call.delivered.strip() for call in calls if call.delivered), key=len, reverse=True)

    def says_more(message: Message) -> bool:
        rest = message.text
        for result in shown:
            rest = rest.replace(result, "")
        return _RESULT_TAG.sub("", rest).strip() not in ("", "<think>")

    return list(filter(says_more, split_messages(replay.added_by(turn))))


def read_reply(replay: Replay, turn: Turn) -> Reply:
    """The calls are left out of the text if each is on record as a call, with its arguments."""
    said = _FRAME.sub("", replay.said_in(turn))
    reasoning, closed, text = said.partition("</think>")  # Some templates open the reasoning in the prompt.
    if not closed and not said.lstrip().startswith("<think>"):
        reasoning, text = "", said
    calls = [call for call in replay.calls_of(turn.turn) if call.status != "malformed" and call.arguments is not None]
    if len(_CALL.findall(said)) == len(calls):
        text = _CALL.sub("", text)
    return Reply(reasoning.strip().removeprefix("<think>").strip(), text.strip("\n"))
