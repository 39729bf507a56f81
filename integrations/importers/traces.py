"""Makes a rollout of each OpenTelemetry trace. Every span is kept, with its own id, parent, times and attributes."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from rollscope.integrations.importers import conventions
from rollscope.integrations.importers.conventions import Message, WrittenCall, as_text, first
from rollscope.integrations.importers.nesting import SpanTree
from rollscope.integrations.importers.otlp_json import ForeignSpan
from rollscope.integrations.importers.results import Prompt
from rollscope.integrations.importers.rows import prompt_text
from rollscope.integrations.importers.target import ImportRow, Target, derived_id
from rollscope.tracer import raw
from rollscope.tracer.format.records import (
    CompressionRow,
    DeliveryRow,
    OtherSpanRow,
    RewardRow,
    ToolCallRow,
    TrajectoryRow,
    TurnRow,
)
from rollscope.tracer.operations import as_number
from rollscope.tracer.text import storable

_OUR_FAILURES = ("timeout", "cancelled", "lost", "malformed", "unknown_tool", "dropped")
# Agents that run side by side take turns, so a result need not be in the very next prompt.
PROMPTS_SEARCHED = 8


class TraceCollector:
    """A trace's spans can lie in several documents and files, and its root tends to come last."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._traces: dict[str, dict[str, ForeignSpan]] = defaultdict(dict)

    def add(self, span: ForeignSpan) -> None:
        self._traces[span.trace_id][span.span_id] = span

    def flush(self, *, rootless: bool) -> None:
        """Write the traces that have their root, and with `rootless` all others too."""
        self._write(lambda spans: rootless or any(span.parent_id is None for span in spans))

    def finish(self) -> int:
        """Write the late spans of rollouts that the run has. Returns the number of traces that still lack a root."""
        self._write(lambda spans: self._target.has_rollout(_step_of(spans), spans[0].trace_id))
        return len(self._traces)

    def _write(self, is_ready: Callable[[list[ForeignSpan]], bool]) -> None:
        for trace_id, spans in list(self._traces.items()):
            if is_ready(list(spans.values())):
                ordered = sorted(self._traces.pop(trace_id).values(), key=lambda span: span.start or 0)
                self._target.add(_Trace(ordered, self._target).rows())


def _step_of(spans: list[ForeignSpan]) -> int | None:
    steps = (as_number(int, span.attributes.get("rollscope.step")) for span in spans)
    return next((step for step in steps if step is not None), None)


@dataclass
class _Awaited:
    """A call whose result no prompt has shown yet."""

    row: ToolCallRow
    call_id: str | None
    prompts_left: int = PROMPTS_SEARCHED


@dataclass
class _Context:
    number: int
    turn: int | None = None
    prompt: list[Message] = field(default_factory=list)
    written: list[WrittenCall] = field(default_factory=list)  # the latest reply's calls that have no span yet
    awaited: list[_Awaited] = field(default_factory=list)

    def new_messages(self, prompt: list[Message]) -> list[Message]:
        """Most tools repeat the whole conversation in each call, with the previous reply in a spelling of its own."""
        shared = sum(1 for _ in takewhile(bool, map(operator.eq, self.prompt, prompt)))
        added = prompt[shared:]
        follows_reply = bool(added) and 0 < shared == len(self.prompt) and added[0].role == "assistant"
        return added[follows_reply:]

    def claim(self, tool: str | None, call_id: str | None) -> WrittenCall:
        """The call of the latest reply that a tool's span ran."""
        matches = [call for call in self.written if call_id and call.id == call_id]
        for call in matches or [call for call in self.written if call.tool == tool]:
            self.written.remove(call)
            return call
        return WrittenCall(call_id, tool, None)


class _Trace:
    def __init__(self, spans: list[ForeignSpan], target: Target) -> None:
        self._spans, self._target, self._id = spans, target, spans[0].trace_id
        self._step = _step_of(spans)
        self._turns = target.turns_of(self._step, self._id)
        self._positions: Counter[int | None] = Counter()
        self._tree = SpanTree(spans)
        # By the tool call that they run in. Late spans go on from the turns that the run has.
        self._contexts: dict[str | None, _Context] = {None: _Context(0, self._turns - 1 if self._turns else None)}

    def rows(self) -> list[ImportRow]:
        rows: list[ImportRow] = []
        spans = [span for span in self._spans if not self._target.has_span(self._step, self._id, span.span_id)]
        if not self._target.has_rollout(self._step, self._id):
            roots = (s for s in spans if s.parent_id is None and self._tree.kinds[s.span_id] == "other")
            root = next(roots, None)
            rows.append(self._trajectory(root))
            spans = [span for span in spans if span is not root]
        for span in spans:
            rows += self._rows_of(span)
        return rows

    def _trajectory(self, root: ForeignSpan | None) -> TrajectoryRow:
        """A trace without a root, or whose root is itself a turn or a call, gets one around all of its spans."""
        inferred = ["turns", "tool_calls", "delivered", *["the root span"] * (root is None)]
        if root is None:
            end = max((span.end for span in self._spans if span.end), default=None)
            root = replace(
                self._spans[0], span_id=derived_id(16, self._id), parent_id=None, name="invoke_agent", end=end
            )
            root.error, root.attributes, root.events = None, {}, []
        ours = {key.removeprefix("rollscope."): v for key, v in root.attributes.items() if key.startswith("rollscope.")}
        row = TrajectoryRow(
            **self._common(root),
            validate=ours.get("validate") is True,
            group_id=as_text(ours.get("group_id")),
            sample_index=as_number(int, ours.get("sample_index")),
            rollout_n=as_number(int, ours.get("rollout_n")),
            agent=as_text(root.attributes.get("gen_ai.agent.name", root.name)) or "",
            reward=as_number(float, ours.get("reward")),
        )
        row.end_reason = as_text(ours.get("end_reason")) or ("unknown" if row.status == "ok" else row.status)
        missing = [
            "token ids",
            "logprobs",
            *(key for key in ("step", "group_id", "reward") if getattr(row, key) is None),
        ]
        source = {"format": "otlp", "file": root.file, "line": root.line, "inferred": inferred, "missing": missing}
        row.metadata = raw.encode({"imported": source, **root.context})
        return row

    def _rows_of(self, span: ForeignSpan) -> list[ImportRow]:
        attributes, common = span.attributes, self._common(span)
        match self._tree.kinds[span.span_id]:
            case "turn":
                return self._turn(span)
            case "tool":
                return [self._call(span)]
            case "reward":
                return [RewardRow(**common, reward=as_number(float, attributes.get("gen_ai.evaluation.score.value")))]
            case "compression":
                row = CompressionRow(
                    **common, turn=self._turns, kind=as_text(attributes["rollscope.compression"]) or ""
                )
                row.tokens_before = as_number(int, attributes.get("rollscope.tokens_before"))
                row.tokens_after = as_number(int, attributes.get("rollscope.tokens_after"))
                return [row]
        return [OtherSpanRow(**common)]

    def _turn(self, span: ForeignSpan) -> list[ImportRow]:
        attributes, views = self._tree.attributes(span), self._tree.views_of(span)
        prompt, reply = (
            max((conventions.messages(view.attributes, direction) for view in views), key=len)
            for direction in ("input", "output")
        )
        context = self._contexts.setdefault(self._tree.call_around(span), _Context(len(self._contexts)))
        added = context.new_messages(prompt)
        row = TurnRow(
            **self._common(span),
            turn=self._turns,
            context=context.number,
            turns_back=0 if context.turn is None else self._turns - context.turn,
            prompt_tokens=as_number(int, first(attributes, conventions.INPUT_TOKENS)),
            output_tokens=as_number(int, first(attributes, conventions.OUTPUT_TOKENS)),
            prompt_text=prompt_text([message[:2] for message in added]) if prompt else None,
            output_text="\n".join(message.text for message in reply) if reply else None,
        )
        if prompt:
            listed = [{"role": message.role, "content": message.text} for message in added]
            row.metadata = raw.encode(span.context | {"messages": listed})
        context.turn, context.prompt, self._turns = self._turns, prompt, self._turns + 1
        context.written = [call for message in reply for call in message.calls]
        return [row, *self._deliveries(context, Prompt(added) if prompt else None)]

    def _deliveries(self, context: _Context, prompt: Prompt | None) -> list[DeliveryRow]:
        """Without the prompt, nothing says that the model did not see a result."""
        rows, awaited, context.awaited = [], context.awaited, []
        for call in awaited:
            row = call.row
            if row.result is None and prompt:
                row.result = prompt.answers.get(call.call_id or "")
            shown = prompt.shown(row.result, call.call_id) if prompt and row.result else row.result
            call.prompts_left -= 1
            if shown is not None:
                text = None if shown == row.result else shown
                rows.append(DeliveryRow(trajectory_id=self._id, span_id=row.span_id, step=self._step, text=text))
            elif call.prompts_left:
                context.awaited.append(call)
        return rows

    def _call(self, span: ForeignSpan) -> ToolCallRow:
        attributes, common = self._tree.attributes(span), self._common(span)
        inner = self._tree.views_of(span)[-1]
        if span.error is None and inner.error is not None:  # A framework turns an MCP server's error into a result.
            common |= {key: value for key, value in self._common(inner).items() if key in ("status", "error")}
        context = self._contexts.get(self._tree.call_around(span), self._contexts[None])
        tool, call_id = (
            as_text(first(attributes, conventions.TOOL) or span.name),
            first(attributes, conventions.CALL_ID),
        )
        written = context.claim(tool, as_text(call_id))
        row = ToolCallRow(
            **common,
            turn=context.turn,
            position=self._positions[context.turn],
            tool=tool,
            arguments=as_text(first(attributes, conventions.ARGUMENTS)) or written.arguments,
            result=as_text(first(attributes, conventions.RESULT)),
        )
        self._positions[context.turn] += 1
        context.awaited.append(_Awaited(row, written.id or as_text(call_id)))
        return row

    def _common(self, span: ForeignSpan) -> dict[str, Any]:
        thrown: dict[str, Any] = next(
            (event["attributes"] for event in span.events if event["name"] == "exception"), {}
        )
        summary = ": ".join(str(thrown[key]) for key in ("exception.type", "exception.message") if thrown.get(key))
        status = "error" if span.error is not None else "lost" if span.start and not span.end else "ok"
        own_status = span.attributes.get("rollscope.status")
        return {
            "trajectory_id": self._id,
            "span_id": span.span_id,
            "parent_span_id": span.parent_id,
            "name": storable(span.name),
            "step": self._step,
            "status": own_status if own_status in _OUR_FAILURES else status,
            "started_at": span.start and span.start // 1000,
            "ended_at": span.end and span.end // 1000,
            "error": None if span.error is None else storable(span.error or summary or "The span is marked as failed."),
            "traceback": as_text(thrown.get("exception.stacktrace")),
            "attributes": raw.encode(span.attributes),
            "events": raw.encode(span.events) if span.events else None,
            "metadata": raw.encode(span.context),
        }
