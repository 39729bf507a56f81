"""Makes a rollout of each OpenTelemetry trace. Every span is kept, with its own id, parent, times and attributes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rollscope.integrations.importers import conventions
from rollscope.integrations.importers.conventions import Message, as_text, first
from rollscope.integrations.importers.otlp_json import ForeignSpan
from rollscope.integrations.importers.target import Target, derived_id
from rollscope.tracer import raw
from rollscope.tracer.format.records import (
    CompressionRow,
    DeliveryRow,
    OtherSpanRow,
    RewardRow,
    SpanRow,
    ToolCallRow,
    TrajectoryRow,
    TurnRow,
)
from rollscope.tracer.operations import as_number
from rollscope.tracer.text import storable

_OUR_FAILURES = ("timeout", "cancelled", "lost", "malformed", "unknown_tool", "dropped")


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


class _Trace:
    def __init__(self, spans: list[ForeignSpan], target: Target) -> None:
        self._spans, self._target, self._id = spans, target, spans[0].trace_id
        self._step = _step_of(spans)
        self._turns = target.turns_of(self._step, self._id)
        self._positions: Counter[int] = Counter()
        self._context: list[Message] = []
        self._unseen: list[ToolCallRow] = []

    def rows(self) -> list[SpanRow | DeliveryRow]:
        rows: list[SpanRow | DeliveryRow] = []
        spans = [span for span in self._spans if not self._target.has_span(self._step, self._id, span.span_id)]
        if not self._target.has_rollout(self._step, self._id):
            roots = (s for s in spans if s.parent_id is None and conventions.kind_of(s.attributes) == "other")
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

    def _rows_of(self, span: ForeignSpan) -> list[SpanRow | DeliveryRow]:
        attributes, common = span.attributes, self._common(span)
        match conventions.kind_of(attributes):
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

    def _turn(self, span: ForeignSpan) -> list[SpanRow | DeliveryRow]:
        """Most tools repeat the whole conversation in each call, and a turn keeps what is new."""
        prompt, reply = (conventions.messages(span.attributes, direction) for direction in ("input", "output"))
        shared = next(
            (n for n, pair in enumerate(zip(self._context, prompt, strict=False)) if pair[0] != pair[1]), None
        )
        added = prompt[min(len(self._context), len(prompt)) if shared is None else shared :]
        row = TurnRow(
            **self._common(span),
            turn=self._turns,
            prompt_tokens=as_number(int, first(span.attributes, conventions.INPUT_TOKENS)),
            output_tokens=as_number(int, first(span.attributes, conventions.OUTPUT_TOKENS)),
            prompt_text=storable("".join(f"{role}\n{text}\n" for role, text in added)) if prompt else None,
            output_text="\n".join(text for _, text in reply) if reply else None,
        )
        # Without the prompt, nothing says that the model did not see a result.
        seen = [call for call in self._unseen if not prompt or (call.result or "") in (row.prompt_text or "")]
        self._turns, self._context = self._turns + 1, prompt + reply
        self._unseen = []
        return [row, *(DeliveryRow(trajectory_id=self._id, span_id=call.span_id, step=self._step) for call in seen)]

    def _call(self, span: ForeignSpan) -> ToolCallRow:
        row = ToolCallRow(
            **self._common(span),
            turn=self._turns - 1 if self._turns else None,
            position=self._positions[self._turns],
            tool=as_text(first(span.attributes, conventions.TOOL) or span.name),
            arguments=as_text(first(span.attributes, conventions.ARGUMENTS)),
            result=as_text(first(span.attributes, conventions.RESULT)),
        )
        self._positions[self._turns] += 1
        if row.result is not None:
            self._unseen.append(row)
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
