"""A private OpenTelemetry provider whose span processor journals starts as well as ends."""

import os
import random
from typing import Any, cast

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context, get_value
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from rollscope.tracer import raw
from rollscope.tracer.bulk import MAX_INLINE_RESULT, BulkTags
from rollscope.tracer.format.frames import Kind
from rollscope.tracer.format.records import Row, SpanRow, ToolCallRow
from rollscope.tracer.operations import Operation
from rollscope.tracer.stuck.thresholds import History
from rollscope.tracer.writer.channel import Channel

OPERATION = "rollscope.operation"


class JournalProcessor(SpanProcessor):
    """A hung call never ends, so a processor that waits for ends would miss the one span that matters."""

    def __init__(self, channel: Channel, history: History, bulk: BulkTags) -> None:
        self._channel, self._history, self._bulk = channel, history, bulk
        self.open: dict[int, Operation[Any]] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        operation = cast("Operation[Any]", get_value(OPERATION, parent_context))
        context, row = span.get_span_context(), operation.row
        row.trajectory_id = trace.format_trace_id(context.trace_id)
        row.span_id = trace.format_span_id(context.span_id)
        row.parent_span_id = trace.format_span_id(span.parent.span_id) if span.parent else None
        row.name, row.started_at = span.name, (span.start_time or 0) // 1000
        self._channel.send(Kind.OPEN, context.span_id, _with_attributes(row, span))
        self.open[context.span_id] = operation

    def on_end(self, span: ReadableSpan) -> None:
        key = span.context.span_id
        try:
            operation = self.open[key]
            row = operation.row
            row.ended_at = (span.end_time or 0) // 1000
            if events := span.events:
                row.events = raw.encode(
                    [{"name": e.name, "time_ns": e.timestamp, "attributes": e.attributes} for e in events]
                )
            self._channel.send(Kind.FINAL, key, without_long_result(_with_attributes(row, span), self._bulk))
        except Exception:
            self._channel.send(Kind.LOST, key, b"")  # A row that cannot be encoded must at least not stay open.
            raise
        finally:
            del self.open[key]
        self._history.add(row, operation.queued_seconds())


def without_long_result(row: Row, bulk: BulkTags) -> Row:
    if not isinstance(row, ToolCallRow) or row.result is None or len(row.result) <= MAX_INLINE_RESULT:
        return row
    preview, digest = bulk.result(row.result, row.step)
    return msgspec.structs.replace(row, result=preview, result_length=len(row.result), result_digest=digest)


def _with_attributes(row: SpanRow, span: ReadableSpan) -> SpanRow:
    attributes: Any = span.attributes
    row.attributes = raw.encode(dict(attributes.copy()))
    return row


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
