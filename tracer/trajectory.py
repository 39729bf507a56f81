"""One rollout: the root span, and the order of the turns, calls and compressions inside it."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from rollscope.tracer import raw
from rollscope.tracer.format.records import (
    CompressionRow,
    DeliveryRow,
    EndReason,
    RewardRow,
    ToolCallRow,
    TrajectoryRow,
    TurnRow,
)
from rollscope.tracer.operations import Compression, Operation, Reward, SpanRecorder, ToolCall, Turn, as_number
from rollscope.tracer.text import storable
from rollscope.tracer.tokens.deliveries import deliveries
from rollscope.tracer.tokens.deltas import ContextWindow, Delta, as_list, pack
from rollscope.tracer.tokens.sequences import encode_sequence

_current: "ContextVar[Trajectory | None]" = ContextVar("rollscope_trajectory", default=None)


def current_trajectory() -> "Trajectory | None":
    """The trajectory inside whose `with` block this code runs. Tasks that are started there inherit it."""
    trajectory = _current.get()
    return trajectory if trajectory is not None and not trajectory.ended else None


class Trajectory(Operation[TrajectoryRow]):
    def __init__(self, recorder: SpanRecorder, row: TrajectoryRow) -> None:
        super().__init__(recorder, row)
        self.end_reason: EndReason | None = None
        self.turn_count = 0
        self.calls_this_turn: list[ToolCall] = []
        self._window = ContextWindow()
        self._latest_turn: Turn | None = None
        self._turn_rows: list[TurnRow] = []
        self._undelivered: list[ToolCall] = []
        self._declared_compression = False
        self._reward: Reward | None = None
        self._sequence_count = 0
        self._end_callbacks: list[Callable[[], object]] = []

    @property
    def id(self) -> str:
        return self.row.trajectory_id

    def turn(
        self, prompt_ids: Iterable[int], sampling_params: Mapping[str, Any] | None = None, **metadata: object
    ) -> Turn:
        """Start a generate call. A prompt that does not extend the last prompt and output is a compression."""
        turn = Turn(self.recorder, TurnRow(step=self.row.step, turn=self.turn_count))
        turn.note(sampling_params=sampling_params, **metadata)
        with self.recorder.losses.guard("a turn"):
            prompt = as_list(prompt_ids)
            delta = self._window.replace(prompt)
            compacted = delta.is_rewrite or self._declared_compression
            if delta.is_rewrite and not self._declared_compression:
                with self.compression("undeclared") as compression:
                    compression.compressed(
                        tokens_before=delta.tokens_before, tokens_after=len(prompt), first_differing_token=delta.shared
                    )
            if self._latest_turn is not None:
                self._latest_turn.window = None
            self._latest_turn, turn.window = turn, self._window
            self.turn_count, self.calls_this_turn, self._declared_compression = self.turn_count + 1, [], False

            turn.row.prompt_tokens, turn.row.shared_tokens = len(prompt), delta.shared
            turn.row.new_prompt_ids = pack("i", delta.new_ids)
            model, sampling = self.recorder.model, sampling_params or {}
            attributes = {
                "gen_ai.operation.name": "chat",
                "gen_ai.request.model": model,
                "gen_ai.request.temperature": as_number(float, sampling.get("temperature")),
                "gen_ai.request.top_p": as_number(float, sampling.get("top_p")),
                "gen_ai.usage.input_tokens": len(prompt),
                "gen_ai.conversation.compacted": compacted or None,
            }
            turn.start(f"chat {model}" if model else "chat", attributes, self.span)
            self._turn_rows.append(turn.row)
            self._deliver_results(delta, compacted)
        return turn

    def tool_call(self, tool: str | None, arguments: object = None, *, position: int | None = None) -> ToolCall:
        """Start a call of the latest turn. `arguments` is the text that the model wrote, or any value."""
        row = ToolCallRow(step=self.row.step, turn=self.turn_count - 1 if self.turn_count else None)
        call = ToolCall(self.recorder, row)
        with self.recorder.losses.guard("a tool call"):
            row.tool = None if tool is None else storable(str(tool))
            row.position = len(self.calls_this_turn) if position is None else int(position)
            if arguments is not None:
                is_text = isinstance(arguments, str)
                row.arguments = storable(str(arguments)) if is_text else raw.encode(arguments, self.recorder.losses)
            self.calls_this_turn.append(call)
            self._undelivered.append(call)
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": row.tool}
            call.start(f"execute_tool {row.tool}" if row.tool else "execute_tool", attributes, self.span)
        return call

    def compression(self, kind: str) -> Compression:
        """Declare that the next turn sees a rewritten context."""
        compression = Compression(self.recorder, CompressionRow(step=self.row.step, turn=self.turn_count))
        self._declared_compression = True
        with self.recorder.losses.guard("a compression"):
            compression.row.kind = storable(kind)
            compression.start(f"compress_context {kind}", {}, self.span)
        return compression

    def reward(self) -> Reward:
        """Start computing the reward. The latest one becomes the trajectory's."""
        self._reward = Reward(self.recorder, RewardRow(step=self.row.step))
        with self.recorder.losses.guard("a reward"):
            self._reward.start("reward", {"gen_ai.evaluation.name": "reward"}, self.span)
        return self._reward

    def sequence(
        self,
        prompt_ids: Iterable[int],
        response_ids: Iterable[int],
        response_mask: Iterable[int],
        logprobs: Iterable[float] | None = None,
        **metadata: object,
    ) -> None:
        """Record tokens as they go to the trainer."""
        self._sequence_count += 1
        with self.recorder.losses.guard("a training sequence"):
            turns = self._turn_rows if len(self._turn_rows) == self.turn_count else None
            row = encode_sequence(turns, prompt_ids, response_ids, response_mask, logprobs)
            row.trajectory_id, row.step, row.sequence = self.id, self.row.step, self._sequence_count - 1
            row.metadata = self.recorder.encode(metadata)
            self.recorder.write(row)

    def on_end(self, callback: Callable[[], object]) -> None:
        """Have `callback` called when the trajectory ends, however it ends."""
        self._end_callbacks.append(callback)

    def end(self) -> None:
        while self._end_callbacks:
            with self.recorder.losses.guard("the end of a trajectory"):
                self._end_callbacks.pop()()
        self.row.end_reason = (
            storable(str(self.end_reason or "unknown")) if self.row.status == "running" else self.row.status
        )
        self.row.reward = self._reward.row.reward if self._reward else None
        super().end()

    def _deliver_results(self, delta: Delta, compacted: bool) -> None:
        ended = [call for call in self._undelivered if call.ended]
        self._undelivered = [call for call in self._undelivered if not call.ended]
        for call, (shown, copies) in deliveries(ended, delta, compacted, self.recorder.vocabulary).items():
            row = DeliveryRow(trajectory_id=self.id, span_id=call.row.span_id, step=self.row.step, copies=copies)
            row.text = None if shown == call.row.result else shown
            self.recorder.write(row)

    def __enter__(self) -> Self:
        self._outer = _current.get()
        _current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if _current.get() is self:  # An abandoned coroutine is closed in whatever context collects it.
            _current.set(self._outer)
        super().__exit__(kind, error, traceback)
