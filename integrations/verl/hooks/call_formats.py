"""Finds the calls that a model set out to write, well formed or not. A parser reports only those that it could read."""

import functools
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Parse = Callable[[str], Awaitable[list[Any]]]
Markers = tuple[str, str]


@dataclass(frozen=True)
class Written:
    """One call in a reply: where it lies with its markers, and the text between them."""

    start: int
    stop: int
    body: str
    missing_end: str | None


@dataclass(frozen=True)
class CallFormat:
    block: Markers
    # For a format whose block holds any number of calls, the markers around each.
    call: Markers | None = None
    # A pattern that has to follow the block's start, where that start can also be prose.
    header: str = ""

    def find(self, text: str, eos_token: str = "") -> list[Written]:
        """A block runs from its start to the first end after it, as in verl's parsers."""
        start, end = map(re.escape, self.block)
        blocks = _matches(rf"{start}(?={self.header})(.*?)(?:({end})|\Z)", text, self.block[1], eos_token)
        if self.call is None:
            return blocks
        call_start, call_end = map(re.escape, self.call)
        pattern = rf"{call_start}(.*?)(?:({call_end})|(?={call_start}|{start}|{end})|\Z)"
        calls = _matches(pattern, text, self.call[1], eos_token)
        without_a_call = [block for block in blocks if self.call[0] not in block.body]
        return sorted([*calls, *without_a_call], key=lambda item: item.start)


def _matches(pattern: str, text: str, end: str, eos_token: str) -> list[Written]:
    """A call that is never closed runs to the end of the reply, whose last token is no part of it."""
    return [
        Written(*m.span(), m[1], None) if m[2] else Written(*m.span(), m[1].removesuffix(eos_token), end)
        for m in re.finditer(pattern, text, re.DOTALL)
    ]


_FUNCTION = "<function=", "</function>"
# verl's parsers for which `tool_call_start_token` and `tool_call_end_token` do not say it all.
_BY_CLASS = {
    "DeepSeekV4ToolParser": CallFormat(
        ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),  # noqa: RUF001
        ("<｜DSML｜invoke", "</｜DSML｜invoke>"),  # noqa: RUF001
    ),
    "GptOssToolParser": CallFormat(("to=functions.", "<|call|>"), header=r"[^\s<]*(?: ?(?:json)?<\|(?!end)|\Z)"),
    "KimiToolParser": CallFormat(
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"), ("<|tool_call_begin|>", "<|tool_call_end|>")
    ),
    "MiniMaxToolParser": CallFormat(("<minimax:tool_call>", "</minimax:tool_call>"), ("<invoke", "</invoke>")),
    "Qwen3XMLToolParser": CallFormat(("<tool_call>", "</tool_call>"), _FUNCTION),
    "SeedToolParser": CallFormat(("<seed:tool_call>", "</seed:tool_call>"), _FUNCTION),
}
HOW_TO_DECLARE = "Give it the attributes tool_call_start_token and tool_call_end_token."

_formats: dict[type, CallFormat | None] = {}


async def format_of(parser: Any, parse: Parse) -> CallFormat | None:
    """None for a parser of the user's own that neither declares its markers nor gives them away."""
    kind = type(parser)
    if kind not in _formats:
        _formats[kind] = declared_format(parser) or await _probe(parser, parse)
    return _formats[kind]


def declared_format(parser: Any) -> CallFormat | None:
    start, end = (getattr(parser, f"tool_call_{side}_token", None) for side in ("start", "end"))
    own = CallFormat((start, end)) if start and end and isinstance(start, str) and isinstance(end, str) else None
    known = next((_BY_CLASS[cls.__name__] for cls in type(parser).__mro__ if cls.__name__ in _BY_CLASS), None)
    return known if known and (own is None or own.block == known.block) else own  # A subclass may have changed them.


_LITERAL = r"((?:\\[^\w\s]|[^\\.^$*+?()\[\]|\s])+)"
_SPACE = r"(?:\\[sn][*+?]?|\s)*"
_AROUND_A_GROUP = re.compile(rf"(?:\(\?[a-z]+\))?{_LITERAL}{_SPACE}\(.*\){_SPACE}{_LITERAL}", re.DOTALL)
_PROBES = (json.dumps({"name": "probe", "arguments": {}}), "probe()", "probe {}", "probe")


async def _probe(parser: Any, parse: Parse) -> CallFormat | None:
    """Take the two ends of a regular expression that the parser holds, if it does find a call between them."""
    for pattern in _patterns_in(parser):
        if ends := _AROUND_A_GROUP.fullmatch(pattern):
            start, end = (re.sub(r"\\(.)", r"\1", part) for part in ends.groups())
            for body in (spaced for probe in _PROBES for spaced in (probe, f"\n{probe}\n")):
                with suppress(Exception):
                    if [call.name for call in await parse(start + body + end)] == ["probe"]:
                        return CallFormat((start, end))
    return None


def _patterns_in(parser: Any) -> Iterator[str]:
    method = inspect.unwrap(type(parser).extract_tool_calls)
    places = [vars(parser), *map(vars, type(parser).__mro__)]
    values = [value for place in places for value in place.values()]
    if code := getattr(method, "__code__", None):
        values += [*code.co_consts, *map(method.__globals__.get, code.co_names)]
    for value in values:
        if isinstance(pattern := value if isinstance(value, str) else getattr(value, "pattern", None), str):
            yield pattern


@functools.cache
def marker_id(tokenizer: Any, marker: str) -> int | None:
    """The marker's id, if it is one token wherever it stands."""
    added: dict[str, int] = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return added.get(marker)
