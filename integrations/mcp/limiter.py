"""The rate limit: a token bucket that hands out start times, and the queue in which a worker's calls wait for them."""

import asyncio
import contextvars
import math
import threading
import time
from collections import deque
from typing import Protocol

from rollscope.integrations.tasks import spawn

# A start time that was missed by more than this is given up, or all that a pause missed would be used at once.
LATE_SECONDS = 0.15


class Limiter(Protocol):
    async def reserve(self) -> float:
        """Take the next token, and return the seconds until it may be used."""


class TokenBucket:
    def __init__(self, rate: float, burst: int) -> None:
        self._interval = 1 / rate
        self._head_start = (burst - 1) * self._interval
        self._next_token_at = float("-inf")
        self._lock = threading.Lock()

    async def reserve(self) -> float:
        return self.reserve_at(time.monotonic())

    def reserve_at(self, now: float) -> float:
        with self._lock:
            token_at = max(self._next_token_at, now - self._head_start)
            self._next_token_at = token_at + self._interval
        return max(token_at - now, 0.0)


class CallQueue:
    """One event loop's calls. Each brings a start time, and each start time that is met lets the oldest call go."""

    def __init__(self, limiter: Limiter, rate: float) -> None:
        self._limiter = limiter
        self._quiet_seconds = max(1 / rate, LATE_SECONDS)
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._last_start = -math.inf

    async def wait(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        spawn(self._start_one(), contextvars.Context())
        await turn

    async def _start_one(self) -> None:
        try:
            while self._oldest() and not await self._meet_a_start_time():
                pass
        except Exception as error:
            if turn := self._oldest():
                turn.set_exception(error)
        else:
            if turn := self._oldest():
                self._last_start = time.monotonic()
                turn.set_result(None)

    async def _meet_a_start_time(self) -> bool:
        asked = time.monotonic()
        seconds = await self._limiter.reserve()
        # The answer may itself have waited out a pause.
        due = min(time.monotonic(), asked + LATE_SECONDS) + seconds
        if (left := due - time.monotonic()) > 0:
            await asyncio.sleep(left)
        now = time.monotonic()
        # The first call after a silence may be late, so that a loop which always lags still gets on.
        return now - due <= LATE_SECONDS or now - self._last_start >= self._quiet_seconds

    def _oldest(self) -> "asyncio.Future[None] | None":
        while self._waiting and self._waiting[0].done():
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None
