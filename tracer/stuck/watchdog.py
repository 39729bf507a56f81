"""Notes where slow calls wait and whether their event loop runs. Judging what is stuck is left to the reader."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from rollscope.tracer.format.status import Activity, Blockage, Heartbeat
from rollscope.tracer.operations import Operation, Reward, ToolCall, Turn
from rollscope.tracer.stuck.stacks import await_chain, leads_to, thread_stack

# A call is sampled at this age and then each time its age has doubled, so a thousand slow calls cost little.
FIRST_SAMPLE_SECONDS = 1.0
MAX_SAMPLE_INTERVAL = 30.0
BLOCKED_SECONDS = 1.0

_CALLS = (Turn, ToolCall, Reward)


@dataclass(slots=True)
class _Sample:
    next_at: float
    stack: tuple[str, ...] = ()


class Watchdog:
    def __init__(self, open_operations: dict[int, Operation[Any]]) -> None:
        self._open = open_operations
        self._samples: dict[int, _Sample] = {}
        self._unanswered_since: dict[asyncio.AbstractEventLoop, float] = {}

    def inspect(self) -> Heartbeat:
        now, heartbeat = time.time(), Heartbeat()
        stacks: dict[tuple[str, ...], int] = {}
        by_loop: dict[asyncio.AbstractEventLoop, list[Operation[Any]]] = {}
        earlier, self._samples = self._samples, {}
        for key, call in self._open.copy().items():
            if not isinstance(call, _CALLS):
                continue
            if (task := call.task) is not None:
                by_loop.setdefault(task.get_loop(), []).append(call)
            started = (call.row.started_at or 0) / 1e6
            sample = self._samples[key] = earlier.get(key) or _Sample(started + FIRST_SAMPLE_SECONDS)
            is_queued, queued_seconds = call.queued_since is not None, call.queued_seconds()
            if is_queued:
                sample.next_at = now
            elif now >= sample.next_at:
                sample.stack = tuple(await_chain(task) if task else thread_stack(call.thread_id))
                sample.next_at = now + min(now - started - queued_seconds, MAX_SAMPLE_INTERVAL)
            if sample.stack or is_queued:
                stack = (*sample.stack, *call.remote_stack) if call.remote_stack else sample.stack
                index = None if is_queued else stacks.setdefault(stack, len(stacks))
                heartbeat.activities[call.row.span_id] = Activity(
                    index, call.server, call.progress, is_queued, queued_seconds
                )
        heartbeat.stacks = [list(stack) for stack in stacks]
        heartbeat.blocked_loops = self._probe_loops(by_loop)
        return heartbeat

    def _probe_loops(self, by_loop: dict[asyncio.AbstractEventLoop, list[Operation[Any]]]) -> list[Blockage]:
        for loop in [loop for loop in self._unanswered_since.copy() if loop.is_closed()]:
            self._unanswered_since.pop(loop, None)
        blocked = []
        for loop, calls in by_loop.items():
            since = self._unanswered_since.get(loop)
            if since is None:
                self._ping(loop)
            elif (seconds := time.monotonic() - since) >= BLOCKED_SECONDS:
                running = asyncio.current_task(loop)
                owners = (call for call in reversed(calls) if running and call.task and leads_to(call.task, running))
                culprit = next((call.row.span_id for call in owners), None)
                starved = [call.row.span_id for call in calls if call.row.span_id != culprit]
                blocked.append(Blockage(seconds, thread_stack(calls[0].thread_id), culprit, starved))
        return blocked

    def _ping(self, loop: asyncio.AbstractEventLoop) -> None:
        self._unanswered_since[loop] = time.monotonic()
        try:
            loop.call_soon_threadsafe(self._unanswered_since.pop, loop, None)
        except RuntimeError:  # The loop has closed.
            self._unanswered_since.pop(loop, None)
