"""Sees each request behind a turn. verl's async trainers abort generation for a weight sync, and resume it unseen."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rollscope.integrations.patching import Wrapper, wrap_method
from rollscope.integrations.verl import versions
from rollscope.tracer import Turn

_current: ContextVar[tuple[Turn, list[dict[str, Any]]] | None] = ContextVar("rollscope_attempts", default=None)


def may_resume(client: Any) -> bool:
    """Whether this client puts its own `generate` around verl's plain one. Only then is the plain one hooked."""
    plain = versions.load(versions.CLIENT_CLASS)
    if not isinstance(client, plain) or type(client).generate is plain.generate:
        return False
    wrap_method(plain, "generate", _observe)
    return True


@contextmanager
def recording_attempts(turn: Turn) -> Iterator[None]:
    attempts: list[dict[str, Any]] = []
    outer = _current.get()
    _current.set((turn, attempts))
    try:
        yield
    finally:
        _current.set(outer)
        if attempts:
            turn.note(attempts=attempts)


async def _observe(original: Wrapper, client: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (current := _current.get()) is None:
        return await original(client, *args, **kwargs)
    (turn, attempts), started = current, time.time()
    output = await original(client, *args, **kwargs)
    with turn.recorder.losses.guard("a request behind a turn"):
        attempts.append(
            {
                "started_at": started,
                "seconds": time.time() - started,
                "output_tokens": len(output.token_ids),
                "stop_reason": output.stop_reason,
                "num_preempted": output.num_preempted,
                "extra_fields": dict(output.extra_fields),  # The resuming client keeps only some of these.
            }
        )
        if output.stop_reason in ("aborted", "abort"):
            tokens = sum(attempt["output_tokens"] for attempt in attempts)
            turn.progress = f"aborted after {tokens} tokens, and resumes once the server takes requests again"
            turn.span.add_event("generation_aborted", {"output_tokens": tokens})
    return output
