"""A private OpenTelemetry provider whose span processor journals starts as well as ends."""

import os
import random
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context, get_value
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from rollscope.tracer import raw
from rollscope.tracer.format.frames import Frame, Kind, encode_payload
from rollscope.tracer.operations import OPERATION, Operation
from rollscope.tracer.stuck.thresholds import History
from rollscope.tracer.writer.channel import Channel


class JournalProcessor(SpanProcessor):
    """A hung call never ends, so a processor that waits for ends would miss the one span that matters."""

    def __init__(self, channel: Channel, history: History) -> None:
        self._channel, self._history = channel, history
        self.open: dict[int, Operation[Any]] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        operation = cast("Operation[Any]", get_value(OPERATION, parent_context))
        context, row = span.get_span_context(), operation.row
        row.trajectory_id = trace.format_trace_id(context.trace_id)
        row.span_id = trace.format_span_id(context.span_id)
        row.parent_span_id = trace.format_span_id(span.parent.span_id) if span.parent else None
        row.name, row.started_at = span.name, (span.start_time or 0) // 1000
        self._channel.send(Frame(Kind.OPEN, context.span_id, _encode(operation, span)))
        self.open[context.span_id] = operation

    def on_end(self, span: ReadableSpan) -> None:
        key = span.context.span_id
        frame = Frame(Kind.LOST, key, b"")  # Unless its row can be encoded, it must at least not stay open.
        try:
            operation = self.open[key]
            row = operation.row
            row.ended_at = (span.end_time or 0) // 1000
            if events := span.events:
                row.events = raw.encode(
                    [{"name": e.name, "time_ns": e.timestamp, "attributes": e.attributes} for e in events]
                )
            frame = Frame(Kind.FINAL, key, _encode(operation, span))
            self._history.add(row, operation.queued_seconds())
        finally:
            self._channel.send(frame)
            del self.open[key]


def _encode(operation: Operation[Any], span: ReadableSpan) -> bytes:
    attributes: Any = span.attributes
    operation.row.attributes = raw.encode(dict(attributes.copy()))
    return encode_payload(operation.row)


class _PrivateIds(IdGenerator):
    """The SDK's generator draws from the global `random`. That would shift a seeded run, and seeded workers collide."""

    def __init__(self) -> None:
        self._random = random.Random(os.urandom(16))

    def generate_span_id(self) -> int:
        return self._random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return self._random.getrandbits(128) or 1


def create_tracer(processor: JournalProcessor) -> trace.Tracer:
    """A tracer that no OTEL_* variable can sample, truncate or switch off: those are meant for the user's own spans."""
    unlimited = SpanLimits.UNSET
    provider = TracerProvider(
        sampler=ALWAYS_ON,
        resource=Resource({"service.name": "rollscope"}),
        shutdown_on_exit=False,
        # `add_span_processor` would put it behind a layer that logs its failures, which have to be counted.
        active_span_processor=cast(Any, processor),
        id_generator=_PrivateIds(),
        span_limits=SpanLimits(*[unlimited] * 8),
    )
    provider._disabled = False  # OTEL_SDK_DISABLED has no public override.
    return provider.get_tracer("rollscope")
