"""Tells slow work from a hang, by successive stacks of one thread and by what its process consumes."""

import math
import time
from pathlib import Path

from rollscope.tracer.stuck.stacks import parse_place

# A retry loop also changes its stack, but sleeps nearly all the time.
BUSY_CPU_SHARE = 0.1
CPU_AVERAGING_SECONDS = 5.0
BUSY_DISK_BYTES_PER_SECOND = 1 << 20
MAX_REMEMBERED_STACKS = 100_000


class Motion:
    """Observes the calling process. Times are seconds since 1970."""

    def __init__(self) -> None:
        # When it last did something that a hang does not: run new code, or read or write a lot.
        self.worked_at: float | None = None
        # When it last worked, or computed its way into another function. A long update only repeats itself.
        self.moved_at: float | None = None
        self._cpu_share = 0.0
        self._seen: set[int] = set()
        self._last: tuple[int, float, float, int] | None = None
        self._was_new = False

    def observe(self, stack: list[str]) -> None:
        # Without the innermost line number, a loop that spins inside one function stands still.
        place = hash((*stack[:-1], *parse_place(stack[-1])[::2])) if stack else 0
        now, cpu, disk = time.time(), time.process_time(), _disk_bytes()
        if self._last is not None:
            last_place, then, last_cpu, last_disk = self._last
            seconds = max(now - then, 1e-6)
            weight = 1 - math.exp(-seconds / CPU_AVERAGING_SECONDS)
            self._cpu_share += weight * ((cpu - last_cpu) / seconds - self._cpu_share)
            # One sample is no evidence: a loop that polls for hours is now and then caught on a line of its own.
            is_new = place not in self._seen
            stays_in_new_code, self._was_new = self._was_new and (is_new or place == last_place), is_new
            if stays_in_new_code or disk - last_disk > BUSY_DISK_BYTES_PER_SECOND * seconds:
                self.note_work()
            elif place != last_place and self._cpu_share > BUSY_CPU_SHARE:
                self.moved_at = now
        if len(self._seen) >= MAX_REMEMBERED_STACKS:
            self._seen.clear()
        self._seen.add(place)
        self._last = place, now, cpu, disk

    def note_work(self) -> None:
        self.worked_at = self.moved_at = time.time()


def _disk_bytes() -> int:
    """Read from and written to storage so far. Pipes and sockets do not count, so neither does recording."""
    try:
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    except OSError:  # Only Linux has it, and not in every sandbox.
        return 0
    return int(counters["read_bytes"]) + int(counters["write_bytes"])
