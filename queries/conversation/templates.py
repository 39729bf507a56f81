"""Splits the text of a prompt into messages, along the special tokens of the common chat templates.

A tokenizer also gives those ids to a tool result that spells such a token. So the texts that were recorded, results
and replies, are laid over the prompt, and a special token inside one of them is only text.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ROLES = ("system", "user", "assistant", "tool")

# The token that starts a message, with the role that it stands for, or None where the role's name follows it.
_OPENERS: dict[str, str | None] = {
    "<|im_start|>": None,  # ChatML, Phi-4
    "<|start_header_id|>": None,  # Llama 3
    "<|header_start|>": None,  # Llama 4
    "<start_of_turn>": None,  # Gemma
    "<|turn>": None,  # Gemma 4
    "<|tool_response>": "tool",
    "<|start|>": None,  # gpt-oss
    "<|system|>": "system",  # GLM, Phi-3
    "<|user|>": "user",
    "<|assistant|>": "assistant",
    "<|observation|>": "tool",
    "<|tool_response|>": "tool",
}
# The token that follows a role's name, with the line breaks that the template puts after it.
_HEADER_ENDS = {"<|end_header_id|>": "\n\n", "<|header_end|>": "\n\n", "<|im_sep|>": "", "<|message|>": ""}
_CLOSERS = frozenset(
    {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<end_of_turn>", "<turn|>", "<tool_response|>"}
    | {"<|end|>", "<|call|>", "<|return|>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>"}
    | {"<|begin_of_text|>", "<bos>", "<s>", "[gMASK]", "<sop>"}  # These start a text, and belong to no message either.
)
MARKERS = frozenset({*_OPENERS, *_HEADER_ENDS, *_CLOSERS})

_ROLE_NAMES = {role: role for role in ROLES} | {"model": "assistant", "developer": "system"}
_ROLE_NAMES |= dict.fromkeys(("ipython", "function", "observation"), "tool")

_MARKER = re.compile("|".join(map(re.escape, sorted(MARKERS))))
# Every marker has one of these, which are far quicker to look for.
_MARKER_PARTS = ("<|", "|>", "_turn>", "s>", "<sop>", "[gMASK]")
_BARE_HEADER = re.compile(rf"(?m)\n?^({'|'.join(ROLES)})(?=\n)")  # what is left once special tokens are dropped
_ROLE_LINE = re.compile(r"(\w*)\n?")
_SPACE = re.compile(r"\s*")
_RESULT_START = re.compile(r"\s*<tool_response>\n?")
_RESULT_END = re.compile(r"\n?</tool_response>(?=\s*(?:<tool_response>|\Z))")
_OPEN_REASONING = re.compile(r"<think>\s*\Z")
_THINKING_PREFILL = re.compile(r"\s*(?:</?think>\s*)*")


class Mark(NamedTuple):
    """A special token in a text."""

    start: int
    stop: int
    token: str


class Marked(NamedTuple):
    text: str
    marks: list[Mark]


class Recorded(NamedTuple):
    """A text that a prompt may repeat."""

    text: str
    call: str | None = None  # the span of the call whose result it is, or None for a reply
    role: str | None = "tool"  # of a message that is just this text, or None for the role in its header


@dataclass(slots=True)
class Message:
    """`opening + text + closing` of a context's messages, in order, is exactly the context's text."""

    role: str
    text: str
    turn: int = field(default=0, compare=False)  # the first whose prompt has it, or the one that generated it
    context: int = field(default=0, compare=False)
    opening: str = field(default="", compare=False, repr=False)
    closing: str = field(default="", compare=False, repr=False)
    generated: bool = field(default=False, compare=False)  # It is the model's reply in `turn`.
    call: str | None = field(default=None, compare=False)  # the span of the recorded call that it answers

    @property
    def prefill(self) -> str:
        """The start of the reasoning, where the prompt wrote it for the model."""
        found = _OPEN_REASONING.search(self.opening)
        return found[0] if found else ""


class Prompt(NamedTuple):
    messages: list[Message]
    reply_opening: str  # what follows the last of them


def mark_parts(parts: Sequence[str]) -> Marked:
    """`parts` are text and special tokens by turns."""
    marks, position = [], len(parts[0])
    for token, text in zip(parts[1::2], parts[2::2], strict=True):
        marks.append(Mark(position, position := position + len(token), token))
        position += len(text)
    return Marked("".join(parts), marks)


def mark_text(text: str, *, bare_headers: bool = True) -> Marked:
    """For an import, or a tokenizer without a template's tokens, where those can only be told by their spelling."""
    marks = [Mark(*found.span(), found[0]) for found in _MARKER.finditer(text)]
    if bare_headers and _BARE_HEADER.match(text):
        openers = {role: token for token, role in _OPENERS.items()}
        marks = [Mark(*found.span(), openers[found[1]]) for found in _BARE_HEADER.finditer(text)]
    return Marked(text, marks)


def role_named(name: str) -> str:
    """One of `ROLES`."""
    return _ROLE_NAMES.get(name, "user")


def opens_message(token: str) -> bool:
    return token in _OPENERS


def spells_markup(text: str) -> bool:
    """Whether this text, inside a prompt, could pass for the template's own."""
    return "tool_response>" in text or (any(part in text for part in _MARKER_PARTS) and bool(_MARKER.search(text)))


def split_reply(reply: Marked) -> tuple[Message, str | None]:
    """The reply as one message. GLM ends one with the next message's header, whose role is returned too."""
    end, next_role = len(reply.text), None
    for mark in reversed(reply.marks):
        if reply.text[mark.stop : end].strip("\n") or mark.token in _HEADER_ENDS:
            break
        end, next_role = mark.start, next_role or _OPENERS.get(mark.token)
    return Message("assistant", reply.text[:end], closing=reply.text[end:], generated=True), next_role


def split_prompt(
    prompt: Marked, recorded: Iterable[Recorded] = (), first_role: str = "user", *, has_history: bool = False
) -> Prompt:
    """Text before any header gets `first_role`, so a prompt in an unknown template stays one message.

    Each recorded text is found once, unless the prompt `has_history`, in which an older one may be equal to it.
    """
    return _Splitter(prompt, recorded, has_history).split(first_role)


class _Splitter:
    def __init__(self, prompt: Marked, recorded: Iterable[Recorded], has_history: bool) -> None:
        self._has_history = has_history
        self._text, self._marks = prompt
        self._stops = [mark.stop for mark in self._marks]
        self._end = Mark(len(self._text), len(self._text), "")
        self._expected = list(recorded)
        self._messages: list[Message] = []
        self._taken = 0  # All before this belongs to a message.

    def split(self, first_role: str) -> Prompt:
        role, start, has_header = first_role, 0, False
        while True:
            mark = self._read_body(role, start, has_header)
            if mark is self._end:
                return Prompt(self._messages, self._text[self._taken :])
            if has_header := mark.token in _OPENERS:
                role, start = self._read_header(mark)
            else:
                role, start = first_role, mark.stop

    def _read_header(self, opener: Mark) -> tuple[str, int]:
        text, after = self._text, opener.stop
        if role := _OPENERS[opener.token]:
            return role, after + text.startswith("\n", after)
        name = _ROLE_LINE.match(text, after, (mark := self._next_mark(after)).start)
        assert name
        if mark.token not in _HEADER_ENDS or "\n" in (header := text[after : mark.start]):
            return role_named(name[1]), name.end()
        # gpt-oss names a tool as the author of its result.
        role = "tool" if "to=assistant" in header or name[1] == "functions" else role_named(name[1])
        breaks = _HEADER_ENDS[mark.token]
        return role, mark.stop + len(breaks) * text.startswith(breaks, mark.stop)

    def _read_body(self, role: str, start: int, has_header: bool) -> Mark:
        """Adds the messages from `start` on, and returns the special token that ends them."""
        text, count = self._text, len(self._messages)
        while role != "assistant" and (tag := _RESULT_START.match(text, start)) and self._is_tag(tag):
            start = self._read_tagged_result(tag.end())
        is_rest = len(self._messages) > count

        is_glue = not has_header and role != "tool" and self._is_blank(start, self._next_mark(start).start)
        known, known_end = (None, start) if is_rest or is_glue else self._fills(start, "", is_reply=role == "assistant")
        if known is None and not is_rest and not is_glue:
            known, known_end = self._holds(start, whole_message=not has_header)
        mark = self._next_mark(known_end)
        stop, is_closed = max(mark.start, known_end), mark.token in _CLOSERS
        self._note_found(known)

        call = known.call if known else None
        if role == "assistant" and mark is self._end and _THINKING_PREFILL.fullmatch(text, start):
            return mark
        if call is not None or not self._is_blank(start, stop) or (has_header and is_closed and not is_rest):
            self._add((known and known.role) or role, start, stop, stop, call)
        if is_closed and len(self._messages) > count:
            self._messages[-1].closing += text[self._taken : mark.stop]
            self._taken = mark.stop
        return mark

    def _is_tag(self, tag: re.Match[str]) -> bool:
        """It is none if it is the start of the result that comes next."""
        whole, inner = self._fills(tag.start(), "")[0], self._fills(tag.end(), "</tool_response>")[0]
        return whole is None or (inner is not None and self._expected.index(inner) <= self._expected.index(whole))

    def _read_tagged_result(self, start: int) -> int:
        """Qwen and GLM put each result between tags, and several of them in one message."""
        known, known_end = self._fills(start, "</tool_response>")
        self._note_found(known)
        limit = self._next_mark(known_end).start
        tag = _RESULT_END.search(self._text, known_end, limit)
        if known is not None:  # Other words may follow its tag.
            stop = self._text.index("</tool_response>", known_end)
            span = stop - (stop > known_end and self._text[stop - 1] == "\n"), stop + len("</tool_response>")
        else:
            span = tag.span() if tag else (limit, limit)
        self._add("tool", start, *span, known.call if known else None)
        return span[1]

    def _fills(self, start: int, tag: str, *, is_reply: bool = False) -> tuple[Recorded | None, int]:
        """The recorded text that stands between `start` and the tag or else a special token, and where it ends."""
        text, begin = self._text, self._skip_space(start)
        for known in self._expected:
            if is_reply == (known.call is None):
                # Many templates trim a message, and those of Llama and gpt-oss write a result as a JSON string.
                quoted = _as_json(known.text) if text.startswith('"', begin) else ()
                for form in (*quoted, known.text.strip()):
                    if text.startswith(form, begin):
                        end = begin + len(form) if form else start
                        after = self._skip_space(end)
                        if text.startswith(tag, after) if tag else self._next_mark(end).start <= after:
                            return known, end
        return None, start

    def _holds(self, start: int, *, whole_message: bool) -> tuple[Recorded | None, int]:
        """Passes over the recorded texts that a loop has put among words of its own, as in "Observation: ..."."""
        first, end = None, start
        for known in self._expected:
            core, limit = known.text.strip(), self._next_mark(end).start
            found = self._text.find(core, end, limit + len(core)) if core else -1
            # One that starts with a special token could be the template's own, unless the message is closed after it.
            if 0 <= found < limit or (found == limit and self._next_mark(found + len(core)).token in _CLOSERS):
                first, end = first or known, found + len(core)
        return first if whole_message else None, end

    def _note_found(self, known: Recorded | None) -> None:
        if known is not None:
            self._expected.remove(known)
            self._expected += [known] * self._has_history

    def _add(self, role: str, start: int, stop: int, end: int, call: str | None) -> None:
        opening, closing = self._text[self._taken : start], self._text[stop:end]
        self._messages.append(Message(role, self._text[start:stop], opening=opening, closing=closing, call=call))
        self._taken = end

    def _next_mark(self, position: int) -> Mark:
        index = bisect_right(self._stops, position)
        return self._marks[index] if index < len(self._marks) else self._end

    def _skip_space(self, position: int) -> int:
        space = _SPACE.match(self._text, position)
        return space.end() if space else position

    def _is_blank(self, start: int, stop: int) -> bool:
        return self._skip_space(start) >= stop


def _as_json(text: str) -> tuple[str, str]:
    return json.dumps(text, ensure_ascii=False), json.dumps(text)
