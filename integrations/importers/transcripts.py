"""Recovers turns and tool calls from a response that verl decoded without its special tokens.

A ChatML boundary leaves bare words: `</tool_call>\\nuser\\n<tool_response>…</tool_response>\\nassistant\\n`.
A tool's result can hold the same text, so all of this is inference. Under other templates a response stays one turn.
"""

import json
import re
from dataclasses import dataclass, field

_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_RESULTS_START = re.compile(r"\n?(?:user|tool)\n<tool_response>\n?")
_RESULTS_END = re.compile(r"\n?</tool_response>\n?assistant\n")
_BETWEEN_RESULTS = re.compile(r"\n?</tool_response>\n?(?:(?:user|tool)\n)?<tool_response>\n?")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?")
# How verl, from 0.5 on, tells the model that a call failed. The last is how most tools do.
_FAILURES = {
    "Unknown function '": "unknown_tool",
    "Invalid JSON in arguments for '": "malformed",
    "Error executing tool": "error",
    "Error when executing tool": "error",
    "Error: ": "error",
}


@dataclass
class Call:
    tool: str | None
    arguments: str
    status: str = "ok"
    error: str | None = None
    result: str | None = None


@dataclass
class Exchange:
    reply: str
    calls: list[Call] = field(default_factory=list)
    observation: str = ""  # all that follows the reply, up to the next one


def split_response(response: str) -> list[Exchange]:
    """The replies and observations, joined, are the response again."""
    exchanges, position = [], 0
    while (call_end := response.find(_CLOSE_CALL, position)) >= 0:
        if (start := _RESULTS_START.search(response, call_end)) is None:
            break
        end = _RESULTS_END.search(response, start.end())
        results = response[start.end() : end.start() if end else None]
        stop = end.end() if end else len(response)
        reply = response[position : start.start()]
        exchanges.append(Exchange(reply, _calls_in(reply), response[start.start() : stop]))
        if end is None:  # The length limit cut the response here.
            results = results.rstrip("\n").removesuffix("</tool_response>").removesuffix("\n")
        _hand_out(results, exchanges[-1].calls)
        position = stop
    if position < len(response) or not exchanges:
        exchanges.append(Exchange(response[position:], _calls_in(response[position:])))
    return exchanges


def _calls_in(reply: str) -> list[Call]:
    calls = []
    *closed, tail = reply.split(_CLOSE_CALL)
    for piece in closed:
        if _OPEN_CALL in piece:
            calls.append(_parse_call(piece.partition(_OPEN_CALL)[2]))
    if _OPEN_CALL in tail:
        calls.append(Call(None, tail.partition(_OPEN_CALL)[2], "malformed", "The call is never closed."))
    return calls


def _parse_call(text: str) -> Call:
    """Hermes's JSON, or Qwen3-Coder's XML."""
    if function := _XML_FUNCTION.match(text):
        pieces = _XML_PARAMETER.split(text)
        values = (piece.partition("</parameter>")[0].removesuffix("\n") for piece in pieces[2::2])
        return Call(function[1], json.dumps(dict(zip(pieces[1::2], values, strict=True)), ensure_ascii=False))
    try:
        call = json.loads(text)
        return Call(str(call["name"]), json.dumps(call["arguments"], ensure_ascii=False))
    except (ValueError, RecursionError):
        return Call(None, text, "malformed", "The call is not valid JSON.")
    except (KeyError, TypeError):
        return Call(None, text, "malformed", "The call lacks a name or arguments.")


def _hand_out(results: str, calls: list[Call]) -> None:
    """verl answers the calls that it could parse, in order, up to its limit on parallel calls."""
    parsed = [call for call in calls if call.status == "ok"]
    answers = _BETWEEN_RESULTS.split(results, maxsplit=len(parsed) - 1) if len(parsed) > 1 else [results]
    for call, result in zip(parsed, answers, strict=False):
        call.result = result
        if status := next((status for start, status in _FAILURES.items() if result.startswith(start)), None):
            call.status, call.error = status, result
    for call in parsed[len(answers) :]:
        call.status, call.error = "dropped", "The rollout went on without an answer to this call."
