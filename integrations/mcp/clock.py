"""Deadlines that count only the time in which this event loop ran.

A worker stands still while it is stopped, swapped out, or blocked by a synchronous tool. The server may have answered
long ago, so that time must not count against it.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

BEAT_SECONDS = 0.05
# Of a longer gap between two beats, only this much counts as running.
LONGEST_GAP = 0.1
# From here on, a pause can be why a connection failed.
PAUSE_SECONDS = 1.0

_clocks: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LoopClock]" = weakref.WeakKeyDictionary()


class LoopClock:
    """Notices pauses by the lateness of a timer, which beats only while somebody is `watching`."""

    def __init__(self) -> None:
        self._paused = 0.0
        self._watchers = 0
        self._last_beat = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def now(self) -> float:
        return asyncio.get_running_loop().time() - self.paused()

    def paused(self) -> float:
        """All the seconds for which the loop has been seen to stand still, the gap since the last beat included."""
        gap = asyncio.get_running_loop().time() - self._last_beat if self._timer else 0.0
        return self._paused + max(gap - LONGEST_GAP, 0.0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._timer is None:
            self._beat()
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1
            if not self._watchers and self._timer:
                self._timer.cancel()
                self._timer = None

    def _beat(self) -> None:
        loop = asyncio.get_running_loop()
        self._paused, self._last_beat = self.paused(), loop.time()
        self._timer = loop.call_later(BEAT_SECONDS, self._beat)


def loop_clock() -> LoopClock:
    loop = asyncio.get_running_loop()
    return _clocks.get(loop) or _clocks.setdefault(loop, LoopClock())


@asynccontextmanager
async def running_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, on the loop's own clock."""
    loop, clock = asyncio.get_running_loop(), loop_clock()
    timer: asyncio.TimerHandle

    def expire_if_due() -> None:
        nonlocal timer
        if (left := deadline - clock.now()) > 0:
            timer = loop.call_later(left, expire_if_due)
        else:
            timeout.reschedule(loop.time())

    with clock.watching():
        deadline = clock.now() + seconds
        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(seconds, expire_if_due)
            try:
                yield
            finally:
                timer.cancel()
