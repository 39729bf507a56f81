"""Accounts for every tool call that the model wrote in a turn, including those that verl never runs or mentions."""

import json
import re
from typing import Any

from rollscope.integrations.verl.hooks.call_formats import Parse, Written
from rollscope.tracer import Trajectory, Turn
from rollscope.tracer.operations import WrittenCall

# In JSON, in an attribute, or first in the call as in "call:search{", "functions.search:0" and "search<arg_key>".
_NAME_IN_BROKEN_CALL = re.compile(
    r'"name"\s*:\s*"([^"\\]{1,200})"|\A\s*name="([^"]{1,200})"'
    r"|\A\s*(?:call:|functions\.)?([A-Za-z_][\w.-]{0,199})(?=\s*(?:[:{(<>]|\Z))"
)
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
_CUT_BY: dict[str | None, str] = {
    "length": "where it reached a length limit: max_tokens, rollout.max_model_len or data.max_response_length",
    "abort": "where the engine aborted it",
}


def enter_calls(turn: Turn, calls: list[Any], schemas: Any) -> list[WrittenCall]:
    """Take note of calls that the parser returned."""
    known = None if schemas is None else {schema.function.name for schema in schemas}
    entered = [turn.wrote_call(call.name, call.arguments) for call in calls]
    for call in entered:
        call.is_unknown = known is not None and call.name not in known
    return entered


async def reconcile_calls(
    trajectory: Trajectory, turn: Turn, written: list[Written], text: str, calls: list[Any], schemas: Any, parse: Parse
) -> None:
    """The same, and record those of `written` that it did not return. verl's parsers at most log them."""
    remaining = list(calls)
    if len(written) >= len(calls):
        for item, count in zip(written, await _calls_from_each(written, text, len(calls), parse), strict=True):
            if count:
                enter_calls(turn, remaining[:count], schemas)[0].discarded = _discarded_arguments(item)
                del remaining[:count]
            else:
                _record_unread(trajectory, turn, item)
    enter_calls(turn, remaining, schemas)


def _record_unread(trajectory: Trajectory, turn: Turn, item: Written) -> None:
    found = _NAME_IN_BROKEN_CALL.search(item.body)
    name = found and found[found.lastindex or 0]
    with trajectory.tool_call(name, item.body, position=turn.take_position(), turn=turn) as call:
        if item.missing_end and turn.row.finish_reason in _CUT_BY:
            call.fail(f"The reply ends inside this call, {_CUT_BY[turn.row.finish_reason]}.", "dropped")
        else:
            call.fail(_why_malformed(item), "malformed")
            turn.has_malformed_call = True


def _discarded_arguments(item: Written) -> str | None:
    """verl's kimi parser keeps a call whose arguments it cannot read, and runs it with none."""
    _, found, arguments = item.body.partition(_KIMI_ARGUMENTS)
    return arguments if found and not isinstance(_read_json(arguments), dict) else None


async def _calls_from_each(written: list[Written], text: str, total: int, parse: Parse) -> list[int]:
    """How many of the parser's `total` calls each written one gave.

    The parser is asked again with the later ones cut out. Halving keeps that cheap for a model that repeats itself.
    """

    def up_to(count: int) -> str:
        cuts = [0, *(edge for item in written[count:] for edge in (item.start, item.stop)), len(text)]
        return "".join(text[start:stop] for start, stop in zip(cuts[::2], cuts[1::2], strict=True))

    async def share(low: int, high: int, before: int, after: int) -> list[int]:
        if after - before in (0, high - low) or high - low == 1:
            return [(after - before) // (high - low)] * (high - low)
        middle = (low + high) // 2
        between = min(max(len(await parse(up_to(middle))), before), after)
        return await share(low, middle, before, between) + await share(middle, high, between, after)

    return await share(0, len(written), 0, total) if written else []


def _read_json(text: str) -> Any:
    """The value, or the error."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return error


def _why_malformed(item: Written) -> str:
    if item.missing_end:
        return f"The call is never closed with {item.missing_end}."
    if not item.body.lstrip().startswith(("{", "[")):
        return "The parser found no call here."
    if isinstance(call := _read_json(item.body), Exception):
        return f"Invalid JSON: {call}"
    missing = [key for key in ("name", "arguments") if not isinstance(call, dict) or key not in call]
    return f'The call has no "{missing[0]}".' if missing else "The parser rejected this call."
