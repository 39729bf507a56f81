"""The recording process's end of the pipe to its scribe. Sending never waits.

A frame in the pipe is safe from `kill -9` and needs no thread of this process to go further, so a call that
then freezes the interpreter is still on record. While the pipe is full, frames wait in a bounded backlog.
"""

import os
import select
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec

from rollscope.tracer.format.frames import Frame, Kind
from rollscope.tracer.format.layout import RunError
from rollscope.tracer.losses import Losses
from rollscope.tracer.stuck.spy import allow_looks_from
from rollscope.tracer.writer.process import REPLY, Assignment

MAX_BACKLOG_BYTES = 128 << 20
PIPE_BYTES = 1 << 20  # the most that Linux gives an ordinary user by default
START_TIMEOUT = 120.0  # Python can be this slow to start from a cluster's shared filesystem.
RESTART_INTERVAL = 2.0
# numpy and Arrow would otherwise start a thread for each of a training node's cores.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Channel:
    def __init__(self, assignment: Assignment, losses: Losses) -> None:
        self._assignment, self._losses = assignment, losses
        self._lock = threading.RLock()  # Garbage collection can end a span in the middle of a send.
        self._backlog: deque[memoryview] = deque()
        self._backlog_bytes = 0
        self._draining = False
        self._dropped_starts: set[int] = set()
        self._has_backlog = threading.Event()
        self._closed = False

        # This process keeps the reading end as well, so that a killed scribe's successor finds the unread frames.
        self._source, self._sink = os.pipe()
        os.set_blocking(self._sink, False)
        with suppress(OSError, AttributeError):
            import fcntl

            fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

        self._reply_lock = threading.Lock()
        self._asked, self._answered = 0, -1  # Flushes are numbered from 1. A scribe that is ready answers -pid.
        self._start_scribe()
        if not self._await_reply(START_TIMEOUT):
            self.abandon()
            raise RunError(f"The process that writes {assignment.run} did not start. Its error is printed above.")

    def send(self, frame: Frame, *, is_bulk: bool = False) -> bool:
        """Hand a frame over, or return False if it had to be dropped. Bulk data leaves room for the spans."""
        data = frame.pack()
        with self._lock:
            if self._closed:
                return False
            start_was_dropped = frame.key in self._dropped_starts
            self._dropped_starts.discard(frame.key)
            room = MAX_BACKLOG_BYTES * (0.75 if is_bulk else 1) - self._backlog_bytes
            if len(data) <= room or frame.kind == Kind.FLUSH:
                self._enqueue(data)
                return True
            if frame.kind == Kind.OPEN:
                self._dropped_starts.add(frame.key)  # Nothing is lost yet: the end repeats all that the start says.
            elif frame.kind == Kind.FINAL:
                if frame.key and not start_was_dropped:
                    self._enqueue(Frame(Kind.LOST, frame.key, b"").pack())  # Or it would look stuck for ever.
                if len(data) > MAX_BACKLOG_BYTES:
                    self._losses.add(f"records larger than {MAX_BACKLOG_BYTES >> 20} MiB were dropped")
                else:
                    what = "pieces of images and arrays" if is_bulk else "records"
                    self._losses.add(f"{what} were dropped because they came faster than they could be written")
            return False

    def pump(self, seconds: float) -> None:
        """Spend `seconds` moving the backlog into the pipe whenever there is room."""
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0 and self._has_backlog.wait(remaining):
            if self._closed:
                return
            self._drain_when_ready(min(remaining, 0.05))

    def revive_scribe(self) -> bool:
        """Start another scribe if someone killed this one, and return whether it did."""
        if time.monotonic() - self._scribe_started < RESTART_INTERVAL or not self._reply_lock.acquire(blocking=False):
            return False
        try:
            if self._closed or self._read_replies(0) is not None:
                return False
            self._losses.add("the process that writes the journal was killed, perhaps with records in hand")
            ended = self._replies
            self._start_scribe()
            os.close(ended)
            return True
        finally:
            self._reply_lock.release()

    def flush(self, timeout: float) -> bool:
        with self._reply_lock:
            self._asked += 1
            return self.send(Frame(Kind.FLUSH, 0, REPLY.pack(self._asked))) and self._await_reply(timeout)

    def close(self, timeout: float) -> None:
        """End the stream, and give the scribe `timeout` seconds to seal the journal."""
        deadline = time.monotonic() + timeout
        self.flush(timeout)
        with self._reply_lock:
            with self._lock:
                if self._closed:
                    return
                if self._backlog:
                    self._losses.add("records were still waiting for the disk at exit", len(self._backlog))
                self._closed = True
                self._has_backlog.set()
                os.close(self._sink)
                os.close(self._source)
            while (remaining := deadline - time.monotonic()) > 0 and self._read_replies(remaining) is not None:
                pass
            os.close(self._replies)

    def abandon(self) -> None:
        """Let go of the pipe without a word, as a forked child must: its frames would cut into its parent's."""
        self._lock, self._reply_lock = threading.RLock(), threading.Lock()
        if not self._closed:
            self._closed = True
            for descriptor in (self._sink, self._source, self._replies):
                os.close(descriptor)

    def _enqueue(self, data: bytes) -> None:
        self._backlog.append(memoryview(data))
        self._backlog_bytes += len(data)
        self._drain()

    def _drain(self) -> None:
        if self._draining or self._closed:
            return
        self._draining = True
        try:
            while self._backlog:
                written = os.write(self._sink, self._backlog[0])
                self._backlog_bytes -= written
                if written == len(self._backlog[0]):
                    self._backlog.popleft()
                else:
                    self._backlog[0] = self._backlog[0][written:]
            if self._has_backlog.is_set():
                self._has_backlog.clear()
        except BlockingIOError:
            self._has_backlog.set()
        finally:
            self._draining = False

    def _drain_when_ready(self, timeout: float) -> None:
        _wait_for(self._sink, select.POLLOUT, timeout)
        with self._lock:
            self._drain()

    def _start_scribe(self) -> None:
        self._scribe_started = time.monotonic()
        replies, scribe_end = os.pipe()
        try:
            subprocess.run(
                [
                    sys.executable,
                    *("-P", "-c", "from rollscope.tracer.writer.process import main; main()"),
                    msgspec.json.encode(self._assignment),
                ],
                stdin=self._source,
                stdout=scribe_end,
                # Ray changes sys.path after Python has started.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))), **ONE_THREAD},
                start_new_session=True,
                check=False,
            )
        finally:
            os.close(scribe_end)
        self._replies = replies

    def _await_reply(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self._answered < self._asked and (remaining := deadline - time.monotonic()) > 0:
            if self._backlog:
                self._drain_when_ready(min(remaining, 0.05))
            if self._read_replies(0 if self._backlog else remaining) is None:
                return False
        return self._answered >= self._asked

    def _read_replies(self, timeout: float) -> int | None:
        """How many replies came within `timeout`, or None if the scribe has exited."""
        if not _wait_for(self._replies, select.POLLIN, timeout):
            return 0
        replies = [number for (number,) in REPLY.iter_unpack(os.read(self._replies, 512 * REPLY.size))]
        for number in replies:
            if number < 0:
                allow_looks_from(-number)
            self._answered = max(self._answered, number, 0)
        return len(replies) or None


def _wait_for(descriptor: int, event: int, timeout: float) -> bool:
    poll = select.poll()  # `select.select` fails on descriptors above 1023, which a busy worker has.
    poll.register(descriptor, event)
    return bool(poll.poll(timeout * 1000))
