"""Counts what the recorder fails to record, and warns once of each reason. No failure is raised into training."""

import functools
import logging
import os
from types import TracebackType

from rollscope.tracer.text import format_traceback

logger = logging.getLogger("rollscope")


def warn_of(reason: str, detail: str = "") -> None:
    logger.warning("rollscope: %s. Training goes on; the dashboard counts repeats. %s", reason, detail)


class Losses:
    """What could not be recorded, by reason."""

    def __init__(self, counts: dict[str, int] | None = None) -> None:
        self.counts = dict(counts or {})
        # rollscope's own tests set this, so that the guard cannot hide a bug from them.
        self.strict = os.environ.get("ROLLSCOPE_STRICT") == "1"
        # `with guard(activity)` is for rollscope's own code. Cancellation and Ctrl-C pass through it.
        self.guard = functools.cache(functools.partial(_Guard, self))

    def add(self, reason: str, count: int = 1, detail: str = "") -> None:
        if reason not in self.counts:
            warn_of(reason, detail)
        self.counts[reason] = self.counts.get(reason, 0) + count


class _Guard:
    __slots__ = ("_activity", "_losses")

    def __init__(self, losses: Losses, activity: str) -> None:
        self._losses, self._activity = losses, activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or self._losses.strict:
            return False
        self._losses.add(f"failed to record {self._activity}", detail=format_traceback(error))
        return True
