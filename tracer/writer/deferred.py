"""Work that recording needs and that a rollout should not wait for, such as decoding tokens."""

import threading
import time
from collections import deque
from collections.abc import Callable

from rollscope.tracer.losses import Losses

MAX_WAITING = 20_000
# The thread looks for work by itself, because waking it would cost the caller more than most of the work does.
POLL_SECONDS = 0.05
NOT_COMPARED = "turns were not compared with the tool results before them"


class Deferred:
    """Runs functions in order, in a thread of its own. `report` is told how many wait, in case of a kill."""

    def __init__(self, losses: Losses, report: Callable[[int], None]) -> None:
        self._losses, self._report = losses, report
        self._waiting: deque[Callable[[], object]] = deque()
        self._running = threading.RLock()
        self._is_stopped = False
        threading.Thread(target=self._work, name="rollscope-deferred", daemon=True).start()

    def add(self, work: Callable[[], object]) -> None:
        if self._is_stopped:
            return
        if len(self._waiting) >= MAX_WAITING:
            self._losses.add(f"{NOT_COMPARED}, because they came too fast")
            return
        self._waiting.append(work)
        self._report(len(self._waiting))

    def finish(self, timeout: float) -> bool:
        """Run what waits now, in this thread. Returns False if that took longer than `timeout`."""
        deadline = time.monotonic() + timeout
        for _ in range(len(self._waiting) + 1):  # One more, to wait for what the other thread has in hand.
            if not self._running.acquire(timeout=min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX)):
                return False
            try:
                if self._waiting and time.monotonic() > deadline:
                    return False
                self._run_next()
            finally:
                self._running.release()
        return True

    def stop(self) -> None:
        self._is_stopped = True

    def abandon(self) -> None:
        """In a forked child, the work is the parent's."""
        self._is_stopped, self._waiting, self._running = True, deque(), threading.RLock()

    def _work(self) -> None:
        while not self._is_stopped:
            time.sleep(POLL_SECONDS)
            while self._waiting and not self._is_stopped:
                with self._running:
                    self._run_next()

    def _run_next(self) -> None:
        if self._waiting:
            try:
                with self._losses.guard("what became of a turn"):
                    self._waiting.popleft()()
            finally:
                self._report(len(self._waiting))
