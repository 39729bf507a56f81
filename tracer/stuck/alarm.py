"""Warns of stuck calls in the training log. The scribe runs it, with the worker's stderr but not its fate."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from rollscope.tracer.format.frames import Frame, decode_row
from rollscope.tracer.format.records import SpanRow
from rollscope.tracer.format.status import Blockage, WriterStatus
from rollscope.tracer.losses import logger
from rollscope.tracer.stuck.diagnosis import SILENT_AFTER, Episodes, OpenCall, diagnose, group_by_cause
from rollscope.tracer.stuck.spy import look_into
from rollscope.tracer.stuck.thresholds import FLOOR, identify

CHECK_INTERVAL = 2.0
CLEAR_AFTER = 3.0
LOOK_INTERVAL = 10.0


class Alarm:
    def __init__(self, status: WriterStatus, open_frames: dict[int, Frame]) -> None:
        self._status, self._open_frames = status, open_frames
        self._calls: dict[int, OpenCall | None] = {}
        self._episodes = Episodes(CLEAR_AFTER)
        self._looker = ThreadPoolExecutor(max_workers=1)
        self._look: Future[Blockage | None] | None = None
        self._next_look = self._next_check = 0.0

    def check(self) -> None:
        now = time.time()
        is_looking = self._look_if_silent(now)
        if now < self._next_check or is_looking:
            return
        self._next_check = now + CHECK_INTERVAL
        self._calls = {
            key: self._calls[key] if key in self._calls else self._call_of(frame)
            for key, frame in self._open_frames.items()
        }
        youngest = now - min([*self._status.stuck_after.values(), *FLOOR.values()])
        calls = [call for call in self._calls.values() if call is not None]
        if any(call.started_at <= youngest for call in calls):
            for call in calls:
                call.cause, call.starves = "waiting", 0
            diagnose(calls, self._status, now, self._status.heartbeat.slow_seconds)
        for message in self._episodes.update(group_by_cause(calls), now):
            logger.warning("rollscope: %s", message)

    def _look_if_silent(self, now: float) -> bool:
        """A frozen worker cannot sample its own stack. Returns whether a look from outside is under way."""
        is_silent = now - self._status.heard_at > SILENT_AFTER * 0.6
        if self._look is not None and self._look.done():
            self._status.frozen, self._look = self._look.result() if is_silent else None, None
        if not is_silent:
            self._next_look = 0.0
        elif self._look is None and self._open_frames and now >= self._next_look:
            self._next_look, self._look = now + LOOK_INTERVAL, self._looker.submit(look_into, self._status.pid)
        return self._look is not None

    def _call_of(self, frame: Frame) -> OpenCall | None:
        row = decode_row(frame.payload)
        if not isinstance(row, SpanRow) or (identity := identify(row)) is None:
            return None
        turn, arguments = getattr(row, "turn", None), getattr(row, "arguments", None)
        started_at = (row.started_at or 0) / 1e6
        return OpenCall(*identity, "", row.trajectory_id, row.step, turn, arguments, row.span_id, "", started_at)
