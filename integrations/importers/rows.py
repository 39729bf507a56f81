"""Builds the rows of a rollout whose source has no spans of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollscope.integrations.importers.target import ImportRow, derived_id
from rollscope.integrations.importers.transcripts import Call
from rollscope.tracer import raw
from rollscope.tracer.format.records import CompressionRow, DeliveryRow, RewardRow, ToolCallRow, TrajectoryRow, TurnRow
from rollscope.tracer.text import storable
from rollscope.tracer.tokens.deltas import common_prefix, pack


@dataclass
class Conversation:
    """One context of a rollout. It gets its number with its first turn."""

    parent_span_id: str | None = None  # the call that started it
    number: int | None = None
    latest: TurnRow | None = None
    ids: list[int] = field(default_factory=list)  # the latest prompt and output


def root_row(trajectory_id: str, metadata: dict[str, Any], **columns: Any) -> TrajectoryRow:
    defaults: dict[str, Any] = {"status": "ok", "agent": "unknown", "end_reason": "unknown"}
    return TrajectoryRow(
        trajectory_id=trajectory_id,
        span_id=derived_id(16, trajectory_id),
        name="invoke_agent",
        metadata=raw.encode(metadata),
        **defaults | columns,
    )


def prompt_text(messages: Sequence[tuple[str, str]]) -> str:
    """Roles and texts as a chat template leaves them once its special tokens are gone."""
    return storable("".join(f"{role}\n{text}\n" for role, text in messages))


class RolloutRows:
    """Span ids derive from a row's place in the rollout, so a second import of it finds them all known."""

    def __init__(self, root: TrajectoryRow) -> None:
        self.root = root
        self.rows: list[ImportRow] = [root]
        self.turns = self._contexts = 0
        self._positions: dict[int | None, int] = {}

    def turn(self, conversation: Conversation, **columns: Any) -> TurnRow:
        if conversation.number is None:
            conversation.number, self._contexts = self._contexts, self._contexts + 1
        row = TurnRow(**self._child("chat", self.turns) | columns, turn=self.turns, context=conversation.number)
        row.parent_span_id = conversation.parent_span_id or row.parent_span_id
        row.turns_back = self.turns - conversation.latest.turn if conversation.latest else 0
        conversation.latest, self.turns = row, self.turns + 1
        self.rows.append(row)
        return row

    def tokens(
        self, conversation: Conversation, prompt_ids: list[int], output_ids: list[int], logprobs: Sequence[Any] | None
    ) -> None:
        """Store the ids of the conversation's latest turn, against those of the turn before it."""
        if row := conversation.latest:
            row.shared_tokens = common_prefix(conversation.ids, prompt_ids)
            row.prompt_tokens, row.new_prompt_ids = len(prompt_ids), pack("i", prompt_ids[row.shared_tokens :])
            row.output_tokens, row.output_ids, row.logprobs = (
                len(output_ids),
                pack("i", output_ids),
                pack("f", logprobs),
            )
            conversation.ids = prompt_ids + output_ids

    def call(self, conversation: Conversation, call: Call, **columns: Any) -> ToolCallRow:
        """A call of the conversation's latest turn."""
        turn = conversation.latest.turn if conversation.latest else None
        position = self._positions[turn] = self._positions.get(turn, -1) + 1
        tool, error, result = (text and storable(text) for text in (call.tool, call.error, call.result))
        span: dict[str, Any] = self._child(f"execute_tool {tool or ''}".strip(), turn, position) | {
            "status": call.status
        }
        row = ToolCallRow(**span | columns, turn=turn, position=position, tool=tool, result=result, error=error)
        row.parent_span_id = conversation.parent_span_id or row.parent_span_id
        row.arguments = storable(call.arguments)
        if call.is_truncated:
            row.extras = raw.encode({"truncated": True})
        self.rows.append(row)
        return row

    def inferred_calls(self, conversation: Conversation, calls: list[Call]) -> None:
        """Calls that were read from a transcript, where a result is what the model was shown."""
        for call in calls:
            row = self.call(conversation, call, source="inferred")
            if call.result is not None:
                self.deliver(row)

    def deliver(self, call: ToolCallRow, text: str | None = None) -> None:
        """`text` is what the model was shown, if that was not the result."""
        self.rows.append(DeliveryRow(trajectory_id=call.trajectory_id, span_id=call.span_id, step=call.step, text=text))

    def compression(self, kind: str) -> None:
        """The next turn sees a rewritten context."""
        span = self._child("compress_context", self.turns)
        self.rows.append(CompressionRow(**span, turn=self.turns, kind=storable(kind)))

    def reward(self, extras: object) -> None:
        """The span for the root's reward, if it has one."""
        if self.root.reward is not None:
            self.rows.append(RewardRow(**self._child("reward"), reward=self.root.reward, metadata=raw.encode(extras)))

    def _child(self, name: str, *place: int | None) -> dict[str, Any]:
        return {
            "trajectory_id": self.root.trajectory_id,
            "span_id": derived_id(16, self.root.trajectory_id, name, place),
            "parent_span_id": self.root.span_id,
            "name": name,
            "step": self.root.step,
            "status": "ok",
        }
