"""Notes where slow calls wait and whether their event loop runs. Judging what is stuck is left to the reader."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from rollscope.tracer.operations import Operation, Reward, ToolCall, Turn
from rollscope.tracer.records import BlockedLoop, Heartbeat
from rollscope.tracer.stacks import await_chain, thread_stack

# A call is sampled at this age and then each time its age has doubled, so a thousand slow calls cost little.
FIRST_SAMPLE_SECONDS = 1.0
MAX_SAMPLE_INTERVAL = 30.0
BLOCKED_SECONDS = 1.0


@dataclass(slots=True)
class _Sample:
    next_at: float
    stack: tuple[str, ...] = ()


class Watchdog:
    def __init__(self, open_operations: dict[int, Operation[Any]]) -> None:
        self._open = open_operations
        self._samples: dict[str, _Sample] = {}
        self._unanswered_since: dict[asyncio.AbstractEventLoop, float] = {}

    def inspect(self) -> Heartbeat:
        calls = [call for call in self._open.copy().values() if isinstance(call, Turn | ToolCall | Reward)]
        self._samples = {call.row.span_id: self._sample(call) for call in calls}
        stacks: dict[tuple[str, ...], int] = {}
        stack_of_span = {
            span: stacks.setdefault(sample.stack, len(stacks)) for span, sample in self._samples.items() if sample.stack
        }
        return Heartbeat(
            stacks=[list(stack) for stack in stacks],
            stack_of_span=stack_of_span,
            blocked_loops=self._probe_loops(calls),
        )

    def _sample(self, call: Operation[Any]) -> _Sample:
        now, started = time.time(), call.row.started_at / 1e6
        sample = self._samples.get(call.row.span_id) or _Sample(started + FIRST_SAMPLE_SECONDS)
        if now < sample.next_at:
            return sample
        task = call.task
        stack = await_chain(task) if task else thread_stack(call.thread_id)
        return _Sample(now + min(now - started, MAX_SAMPLE_INTERVAL), tuple(stack))

    def _probe_loops(self, calls: list[Any]) -> list[BlockedLoop]:
        by_loop: dict[asyncio.AbstractEventLoop, list[Operation[Any]]] = {}
        for call in calls:
            if (task := call.task) is not None:
                by_loop.setdefault(task.get_loop(), []).append(call)
        for loop in [loop for loop in self._unanswered_since.copy() if loop.is_closed()]:
            self._unanswered_since.pop(loop, None)

        blocked = []
        for loop, members in by_loop.items():
            since = self._unanswered_since.get(loop)
            if since is None:
                self._ping(loop)
            elif (seconds := time.monotonic() - since) >= BLOCKED_SECONDS:
                running = asyncio.current_task(loop)
                culprit = next(
                    (call.row.span_id for call in reversed(members) if running and call.task is running), None
                )
                starved = [call.row.span_id for call in members if call.row.span_id != culprit]
                blocked.append(BlockedLoop(seconds, thread_stack(members[0].thread_id), culprit, starved))
        return blocked

    def _ping(self, loop: asyncio.AbstractEventLoop) -> None:
        self._unanswered_since[loop] = time.monotonic()
        try:
            loop.call_soon_threadsafe(self._unanswered_since.pop, loop, None)
        except RuntimeError:  # The loop has closed.
            self._unanswered_since.pop(loop, None)
