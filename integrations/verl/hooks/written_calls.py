"""Accounts for every tool call that the model wrote in a turn, including those that verl never runs or mentions."""

import json
import re
from typing import Any

from rollscope.integrations.verl.hooks.call_formats import CallFormat, Parse, Written
from rollscope.tracer import ToolCall, Trajectory

# In JSON, in an attribute, or first in the call as in "call:search{", "functions.search:0" and "search<arg_key>".
_NAME_IN_BROKEN_CALL = re.compile(
    r'"name"\s*:\s*"([^"\\]{1,200})"|\A\s*name="([^"]{1,200})"'
    r"|\A\s*(?:call:|functions\.)?([A-Za-z_][\w.-]{0,199})(?=\s*(?:[:{(<>]|\Z))"
)
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"


class Ledger:
    """One turn's calls. A parsed call waits here until the loop runs it, or until it is clear that it never will."""

    def __init__(self, trajectory: Trajectory) -> None:
        self._trajectory = trajectory
        self._waiting: dict[int, Any] = {}  # verl's FunctionCall by position in the turn
        self._discarded: dict[int, str] = {}  # by position, arguments that the parser could not read
        self._accounted: list[ToolCall] = []
        self._known_tools: set[str] | None = None
        self.is_parsed = False
        self.written = 0
        self.malformed = 0

    def enter(self, calls: list[Any], schemas: Any) -> None:
        """Take note of calls that the parser returned."""
        if schemas is not None:
            self._known_tools = {schema.function.name for schema in schemas}
        for call in calls:
            self._waiting[self._next_position()] = call

    async def reconcile(self, form: CallFormat, text: str, calls: list[Any], schemas: Any, parse: Parse) -> None:
        """The same, and of the calls in `text` that it did not return. verl's parsers at most log those."""
        written, remaining = form.find(text), list(calls)
        if len(written) >= len(calls):
            for item, count in zip(written, await _calls_from_each(written, text, len(calls), parse), strict=True):
                if count:
                    self._note_discarded_arguments(item)
                    self.enter(remaining[:count], schemas)
                    del remaining[:count]
                else:
                    self._record_malformed(item)
        self.enter(remaining, schemas)

    def start(self, name: str, arguments: object, parsed: Any = None) -> ToolCall:
        """Record that a call runs. A loop that calls tools by itself does not say which `parsed` call this is."""
        matches = [position for position, call in self._waiting.items() if call is parsed]
        matches = matches or [position for position, call in self._waiting.items() if call.name == name]
        if len(matches) > 1:
            matches.sort(key=lambda position: not _has_arguments(self._waiting[position], arguments))
        if matches:
            del self._waiting[matches[0]]
        return self._open(name, arguments, matches[0] if matches else self._next_position())

    def settle(self, reason: str) -> None:
        """Record the calls that are still waiting as never run."""
        if not self._waiting:
            return
        # A loop may have recorded a call through the tracer's own API.
        by_the_loop = [call.row.tool for call in self._trajectory.calls_this_turn if call not in self._accounted]
        waiting, self._waiting = self._waiting, {}
        for position, parsed in waiting.items():
            if parsed.name in by_the_loop:
                by_the_loop.remove(parsed.name)
                continue
            with self._open(parsed.name, parsed.arguments, position) as call:
                is_unknown = self._known_tools is not None and parsed.name not in self._known_tools
                call.fail(reason + " No tool has this name." * is_unknown, "dropped")

    def _record_malformed(self, item: Written) -> None:
        name = _NAME_IN_BROKEN_CALL.search(item.body)
        self.malformed += 1
        with self._open(name and name[name.lastindex or 0], item.body, self._next_position()) as call:
            call.fail(_why_malformed(item), "malformed")

    def _note_discarded_arguments(self, item: Written) -> None:
        """verl's kimi parser keeps a call whose arguments it cannot read, and runs it with none."""
        _, found, arguments = item.body.partition(_KIMI_ARGUMENTS)
        if found and not isinstance(_read_json(arguments), dict):
            self._discarded[self.written] = arguments

    def _open(self, name: str | None, arguments: object, position: int) -> ToolCall:
        call = self._trajectory.tool_call(name, self._discarded.get(position, arguments), position=position)
        if position in self._discarded:
            call.span.add_event("arguments_discarded", {"message": "They are no JSON object, so the parser gave {}."})
        self._accounted.append(call)
        return call

    def _next_position(self) -> int:
        self.written += 1
        return self.written - 1


def _has_arguments(parsed: Any, arguments: object) -> bool:
    try:
        return bool(arguments in (parsed.arguments, json.loads(parsed.arguments)))
    except Exception:  # Not JSON, or arguments such as arrays that have no plain equality.
        return False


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
