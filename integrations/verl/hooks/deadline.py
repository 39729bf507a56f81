"""The optional deadline on any tool: `+rollscope.tool_timeout`."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from rollscope.integrations.tasks import spawn
from rollscope.tracer import ToolCall

RECHECK_WHILE_QUEUED = 1.0


class DeadlineExceeded(TimeoutError):
    """Ours, as opposed to a timeout that the tool raised itself."""


async def within_deadline(work: Coroutine[Any, Any, Any], seconds: float, call: ToolCall) -> Any:
    """The work is cancelled and left behind, not waited for: a tool may ignore its cancellation."""
    task, deadline = spawn(work), time.monotonic() + seconds - call.queued_seconds()
    try:
        while (remaining := deadline + call.queued_seconds() - time.monotonic()) > 0:
            await asyncio.wait(
                [task], timeout=remaining if call.queued_since is None else max(remaining, RECHECK_WHILE_QUEUED)
            )
            if task.done():
                return task.result()
    finally:
        task.cancel()
    raise DeadlineExceeded(f"no answer within {seconds:g} s. The call may have taken effect.")
