"""Recovers turns and tool calls from a response that verl decoded without its special tokens.

A ChatML boundary leaves bare words: `</tool_call>\\nuser\\n<tool_response>…</tool_response>\\nassistant\\n`.
A tool's result can hold the same text, so all of this is inference. Under other templates a response stays one turn.
"""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_RESULTS_START = re.compile(r"\n?(?:user|tool)\n<tool_response>\n?")
_RESULTS_END = re.compile(r"\n?</tool_response>\n?assistant\n")
_BETWEEN_RESULTS = re.compile(r"\n?</tool_response>\n?(?:(?:user|tool)\n)?<tool_response>\n?")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?")
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]{1,200})"')
# What verl puts where it cut a result, for each `tool_response_truncate_side`.
_TRUNCATED = re.compile(r"\A\(truncated\)\.\.\.|\.\.\.\(truncated\)(?:\.\.\.|\Z)")
_DEFAULT_PLACEHOLDER = "[Compressed]"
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
    is_truncated: bool = False


@dataclass
class Exchange:
    reply: str
    calls: list[Call] = field(default_factory=list)
    observation: str = ""  # all that follows the reply, up to the next one


class Sequence(NamedTuple):
    prompt: str  # all that comes before its first new reply
    exchanges: list[Exchange]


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


def join_sequences(sequences: list[tuple[str, str]]) -> list[Sequence]:
    """One rollout's prompts and responses, without the replies that a compression carried into the next response.

    A sequence closes on a reply, so the answers to that reply's calls are only in the next one's carried part.
    """
    joined: list[Sequence] = []
    previous: list[Exchange] = []
    for prompt, response in sequences:
        exchanges = split_response(response)
        carried = exchanges[: _count_carried(previous, exchanges)]
        if carried and not previous[-1].observation:
            _take_answers(previous[-len(carried) :], carried)
        prompt += "".join(old.reply + old.observation for old in carried)
        joined.append(Sequence(prompt, exchanges[len(carried) :]))
        previous = exchanges
    for sequence in joined:
        for call in (call for exchange in sequence.exchanges for call in exchange.calls):
            _settle(call, is_last_sequence=sequence is joined[-1])
    return joined


def _count_carried(previous: list[Exchange], exchanges: list[Exchange]) -> int:
    """How many of the previous sequence's last replies this one begins with. Each is followed by an observation."""
    before = [exchange.reply for exchange in previous]
    now = [exchange.reply for exchange in exchanges if exchange.observation]
    return next(
        (n for n in range(min(len(before), len(now)), 0, -1) if before[-n] == now[0] and before[-n:] == now[:n]), 0
    )


def _take_answers(originals: list[Exchange], copies: list[Exchange]) -> None:
    """Text that has taken the place of an earlier result is a placeholder, and says nothing of the last calls."""
    placeholders = {_DEFAULT_PLACEHOLDER} | {
        copied.result
        for original, copy in zip(originals[:-1], copies, strict=False)
        for call, copied in zip(original.calls, copy.calls, strict=True)
        if call.result != copied.result
    }
    pairs = zip(originals[-1].calls, copies[-1].calls, strict=True)
    originals[-1].calls = [call if copied.result in placeholders else copied for call, copied in pairs]


def _settle(call: Call, *, is_last_sequence: bool) -> None:
    """A call is `ok` only if its result says so."""
    if call.status == "malformed" and call.tool is None and (name := _NAME.search(call.arguments)):
        call.tool = name[1]
    elif call.status == "ok" and call.result is None and is_last_sequence:
        call.status, call.error = "dropped", "The rollout ended on this call: it never ran, or its result did not fit."
    elif call.status == "ok" and call.result is None:
        call.status, call.error = "lost", "A compression took this call's result, so the dump does not say how it went."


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
        call.result, call.is_truncated = result, bool(_TRUNCATED.search(result))
        if status := next((status for start, status in _FAILURES.items() if result.startswith(start)), None):
            call.status, call.error = status, result
    for call in parsed[len(answers) :]:
        call.status, call.error = "dropped", "The rollout went on without an answer to this call."
