"""Accounts for every tool call that the model wrote in a turn, including those that verl never runs or mentions."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from rollscope.tracer import ToolCall, Trajectory

_NAME_IN_BROKEN_CALL = re.compile(r'"name"\s*:\s*"([^"\\]{1,200})"|<function=([^>\n]{1,200})>')


@dataclass(frozen=True)
class Block:
    """The text between a parser's start and end tokens."""

    body: str
    is_closed: bool


def find_blocks(text: str, start: str, end: str) -> list[Block]:
    """A block runs from a start token to the first end token after it, as in verl's parsers."""
    blocks = []
    _, opened, rest = text.partition(start)
    while opened:
        body, closed, rest = rest.partition(end)
        blocks.append(Block(body, bool(closed)))
        _, opened, rest = rest.partition(start)
    return blocks


def call_delimiters(parser: Any) -> tuple[str, str] | None:
    start, end = getattr(parser, "tool_call_start_token", None), getattr(parser, "tool_call_end_token", None)
    return (start, end) if start and end and isinstance(start, str) and isinstance(end, str) else None


class Ledger:
    """One turn's calls. A parsed call waits here until the loop runs it, or until it is clear that it never will."""

    def __init__(self, trajectory: Trajectory) -> None:
        self._trajectory = trajectory
        self._waiting: dict[int, Any] = {}  # verl's FunctionCall by position in the turn
        self._accounted: list[ToolCall] = []
        self._known_tools: set[str] | None = None
        self.is_parsed = False
        self.written = 0
        self.malformed = 0

    async def enter(
        self, parser: Any, text: str, calls: list[Any], schemas: Any, parse: Callable[[str], Awaitable[list[Any]]]
    ) -> None:
        """Take note of what the parser found in `text`. verl's parsers only log a block that they cannot read."""
        if schemas is not None:
            self._known_tools = {schema.function.name for schema in schemas}
        delimiters = call_delimiters(parser)
        blocks = find_blocks(text, *delimiters) if delimiters else []
        remaining = list(calls)
        if delimiters and len(blocks) > len(calls):
            start, end = delimiters
            for block in blocks:
                found = len(await parse(start + block.body + end * block.is_closed)) if remaining else 0
                if not found:
                    self._record_malformed(block, end)
                for call in remaining[:found]:
                    self._expect(call)
                del remaining[:found]
        for call in remaining:
            self._expect(call)

    def start(self, name: str, arguments: object, parsed: Any = None) -> ToolCall:
        """Record that a call runs. A loop that calls tools by itself does not say which `parsed` call this is."""
        matches = [position for position, call in self._waiting.items() if call is parsed]
        matches = matches or [position for position, call in self._waiting.items() if call.name == name]
        matches.sort(key=lambda position: not _has_arguments(self._waiting[position], arguments))
        if matches:
            del self._waiting[matches[0]]
        return self._open(name, arguments, matches[0] if matches else self._next_position())

    def settle(self, reason: str) -> None:
        """Record the calls that are still waiting as never run."""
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

    def _expect(self, call: Any) -> None:
        self._waiting[self._next_position()] = call

    def _record_malformed(self, block: Block, end_token: str) -> None:
        name = _NAME_IN_BROKEN_CALL.search(block.body)
        self.malformed += 1
        with self._open(name and (name[1] or name[2]), block.body, self._next_position()) as call:
            call.fail(_why_malformed(block, end_token), "malformed")

    def _open(self, name: str | None, arguments: object, position: int) -> ToolCall:
        self._accounted.append(self._trajectory.tool_call(name, arguments, position=position))
        return self._accounted[-1]

    def _next_position(self) -> int:
        self.written += 1
        return self.written - 1


def _has_arguments(parsed: Any, arguments: object) -> bool:
    try:
        return bool(arguments in (parsed.arguments, json.loads(parsed.arguments)))
    except Exception:  # Not JSON, or arguments such as arrays that have no plain equality.
        return False


def _why_malformed(block: Block, end_token: str) -> str:
    if not block.is_closed:
        return f"The call is never closed with {end_token}."
    if not block.body.lstrip().startswith(("{", "[")):
        return "The parser found no call in this block."
    try:
        call = json.loads(block.body)
    except (ValueError, RecursionError) as error:
        return f"Invalid JSON: {error}"
    missing = [key for key in ("name", "arguments") if not isinstance(call, dict) or key not in call]
    return f'The call has no "{missing[0]}".' if missing else "The parser rejected this call."
