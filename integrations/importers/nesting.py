"""Finds the spans of a trace that stand for one and the same model call or tool call.

An agent framework, its model adapter and the provider's SDK may each put a span around one request. The innermost
model span is the turn, since the outer ones often include the tools' time. The outermost tool span is the call, since
its result is what the agent got. The others keep their place as spans of kind `other`, and fill in what it lacks.
"""

from collections import defaultdict
from itertools import pairwise

from rollscope.integrations.importers import conventions
from rollscope.integrations.importers.conventions import Attributes, Kind, as_text, first
from rollscope.integrations.importers.otlp_json import ForeignSpan


class SpanTree:
    def __init__(self, spans: list[ForeignSpan]) -> None:
        """`spans` are in the order in which they start."""
        self._spans = {span.span_id: span for span in spans}
        self.kinds: dict[str, Kind] = {span.span_id: conventions.kind_of(span.attributes) for span in spans}
        self._copies: dict[str, list[ForeignSpan]] = defaultdict(list)
        # For each span, the closest model or tool span around it, and the tool call that it runs in.
        self._enclosing: dict[str, ForeignSpan | None] = {}
        self._inside_call: dict[str, str | None] = {}
        self._merge_tool_spans(ordered := self._parents_first())
        self._merge_nested_model_spans(ordered)
        self._merge_overlapping_model_spans()

    def views_of(self, span: ForeignSpan) -> list[ForeignSpan]:
        """The span, and then the others that stand for the same call."""
        return [span, *self._copies.get(span.span_id, ())]

    def attributes(self, span: ForeignSpan) -> Attributes:
        return {key: value for view in reversed(self.views_of(span)) for key, value in view.attributes.items()}

    def call_around(self, span: ForeignSpan) -> str | None:
        """The id of the tool call inside which the span runs, as a sub-agent's do."""
        return self._inside_call.get(span.span_id)

    def _parents_first(self) -> list[ForeignSpan]:
        """Spans that are their own ancestors are never reached, and so stay as they are."""
        children = defaultdict(list)
        for span in self._spans.values():
            children[span.parent_id if span.parent_id in self._spans else None].append(span)
        ordered = children[None]
        for span in ordered:
            ordered += children[span.span_id]
            parent = self._spans.get(span.parent_id or "")
            is_call = parent is not None and self.kinds[parent.span_id] in ("turn", "tool")
            self._enclosing[span.span_id] = parent if is_call else self._enclosing.get(span.parent_id or "")
        return ordered

    def _merge_tool_spans(self, ordered: list[ForeignSpan]) -> None:
        calls: dict[str, ForeignSpan] = {}  # for each tool span, the one that stands for its call
        for span in ordered:
            outer = self._enclosing[span.span_id]
            call = calls.get(outer.span_id) if outer else None
            self._inside_call[span.span_id] = call.span_id if call else self.call_around(outer) if outer else None
            if self.kinds[span.span_id] == "tool":
                # A client may put its server's name before the tool's.
                is_copy = call is not None and _tool_of(call).endswith(_tool_of(span))
                calls[span.span_id] = call if call and is_copy else span
                if is_copy:
                    self._demote(span, calls[span.span_id])

    def _merge_nested_model_spans(self, ordered: list[ForeignSpan]) -> None:
        inner: dict[str, list[ForeignSpan]] = defaultdict(list)  # the turns in each model span
        for span in reversed(ordered):
            if self.kinds[span.span_id] != "turn":
                continue
            if turns := inner.pop(span.span_id, None):
                # Around several replies, its tokens and messages belong to none of them. Failed tries are no replies.
                replies = [turn for turn in turns if turn.error is None] or turns
                self._demote(span, replies[0] if len(replies) == 1 else None)
            if (outer := self._enclosing[span.span_id]) and self.kinds[outer.span_id] == "turn":
                inner[outer.span_id] += turns or [span]

    def _merge_overlapping_model_spans(self) -> None:
        """Two instrumentations that share no context report one request side by side, with the same token counts."""
        by_usage = defaultdict(list)
        for span in self._spans.values():
            if self.kinds[span.span_id] == "turn" and span.start and span.end:
                attributes = self.attributes(span)
                usage = [
                    as_text(first(attributes, keys)) for keys in (conventions.INPUT_TOKENS, conventions.OUTPUT_TOKENS)
                ]
                if all(usage):
                    by_usage[tuple(usage)].append(span)
        for spans in by_usage.values():
            for outer, span in pairwise(sorted(spans, key=lambda span: (span.start, -(span.end or 0)))):
                if (span.end or 0) <= (outer.end or 0) and span.context["scope"] != outer.context["scope"]:
                    self._demote(outer, span)

    def _demote(self, span: ForeignSpan, original: ForeignSpan | None) -> None:
        self.kinds[span.span_id] = "other"
        if original is not None:
            self._copies[original.span_id] += self.views_of(span)


def _tool_of(span: ForeignSpan) -> str:
    return as_text(first(span.attributes, conventions.TOOL)) or span.name.rpartition(" ")[2]
