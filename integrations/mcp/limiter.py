"""A token bucket that hands out start times in the order of asking, so that nobody polls and nobody is overtaken."""

import threading
import time
from typing import Protocol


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
