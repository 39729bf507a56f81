"""The recording process's connection to its writer process. Sending never waits.

Records go through the ring. Large values go through the outbox and a socket, so no record ever queues behind one.
"""

import select
import socket
import subprocess
import threading
import time
import weakref
from collections import deque

import msgspec

from rollscope.tracer import secrets
from rollscope.tracer.bulk import MISSING, Bulk
from rollscope.tracer.format.frames import Kind, encode_payload, pack_frame
from rollscope.tracer.format.layout import RunError
from rollscope.tracer.format.records import Row
from rollscope.tracer.format.status import Heartbeat
from rollscope.tracer.losses import Losses, warn_of
from rollscope.tracer.processes import start_python
from rollscope.tracer.stuck.spy import allow_looks_from
from rollscope.tracer.writer import messages
from rollscope.tracer.writer.deferred import Deferred
from rollscope.tracer.writer.messages import REPLY, Assignment, Message
from rollscope.tracer.writer.outbox import Outbox
from rollscope.tracer.writer.ring import Loss, Ring

START_TIMEOUT = 120.0  # Python can be this slow to start from a cluster's shared filesystem.
RESTART_INTERVAL = 2.0
DEFERRED_TIMEOUT = 1.0  # Even a close that waits for no disk gives this long to the work that was put off.

# How full the ring may get. The rest is for the ends of spans whose starts are on record, which would look stuck.
RECORD_SHARE = 7 / 8
# Large records and heartbeats give way first, so that they never displace a small record.
SPARE_SHARE = 1 / 2
LARGE_RECORD_BYTES = 1 << 20
STRIPPED_CHARACTERS = 200


class Channel:
    def __init__(self, assignment: Assignment, losses: Losses) -> None:
        self._assignment, self._losses = assignment, losses
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Kind, int, Row | bytes]] = deque()
        self._is_sending = self._closed = self._is_forked = False
        self._dropped_starts: set[int] = set()
        self._told_secrets = secrets.known()

        self._reply_lock = threading.Lock()
        self._asked, self._answered = 0, -1  # Flushes are numbered from 1. A writer that is ready answers -pid.
        self._has_folder = True
        try:
            self._ring = Ring.create()
            self._start_writer()
        except OSError as error:
            raise RunError(f"Cannot start the process that writes {assignment.run}: {error.strerror}.") from None
        if not self._await_reply(START_TIMEOUT):
            self._link.close()
            raise RunError(f"The process that writes {assignment.run} did not start. Its error is printed above.")
        self._outbox = Outbox(assignment.writer, losses, self._send_message)
        self.deferred = Deferred(losses, self._ring.set_deferred)

    def send(self, kind: Kind, key: int, content: Row | bytes) -> None:
        with self._lock:
            if self._closed:
                if self._is_forked and (kind == Kind.OPEN or (kind == Kind.FINAL and not key)):
                    self._ring.count(Loss.FORKED)
                return
            # Garbage collection or a signal handler can end a span in the middle of a send.
            self._waiting.append((kind, key, content))
            if not self._is_sending:
                self._is_sending = True
                try:
                    while self._waiting:
                        self._put(*self._waiting.popleft())
                finally:
                    self._is_sending = False

    def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        is_needed = heartbeat.is_last or heartbeat.open_spans is not None
        if is_needed or self._ring.used < SPARE_SHARE * self._ring.size:
            self.send(Kind.HEARTBEAT, 0, encode_payload(heartbeat))

    def store(self, bulk: Bulk) -> str:
        """Queue a large value, and return its placeholder."""
        return MISSING if self._closed else self._outbox.store(bulk)

    def revive_writer(self, *, at_once: bool = False) -> bool:
        """Start another writer process if this one was killed, and return whether it did."""
        is_too_soon = not at_once and time.monotonic() - self._writer_started < RESTART_INTERVAL
        if is_too_soon or not self._reply_lock.acquire(blocking=False):
            return False
        try:
            if self._closed or self._read_replies(0):
                return False
            self._losses.add("the process that writes the journal was killed, perhaps with records in hand")
            ended = self._link
            self._start_writer()
            ended.close()
            return True
        finally:
            self._reply_lock.release()

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        if not self.deferred.finish(timeout):
            return False
        with self._reply_lock:
            if self._closed:
                return False
            self._asked += 1
            self._outbox.flush(self._asked)
            return self._await_reply(deadline - time.monotonic()) and self._has_folder

    def close(self, timeout: float) -> None:
        """End the stream, and wait up to `timeout` seconds for the journal to be sealed. That goes on afterwards."""
        deadline = time.monotonic() + timeout
        self.deferred.finish(max(timeout, DEFERRED_TIMEOUT))
        self.deferred.stop()
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._outbox.close()
        if timeout > 0:  # A finalizer passes 0, and may have interrupted a flush in this very thread.
            with self._reply_lock:
                while (remaining := deadline - time.monotonic()) > 0 and self._read_replies(remaining):
                    pass

    def abandon(self) -> None:
        """Let go in a forked child, whose records would cut into its parent's. From now on they are only counted."""
        self._lock, self._reply_lock = threading.RLock(), threading.Lock()
        self._is_forked, self._closed = self._is_forked or not self._closed, True
        self.deferred.abandon()
        self._link.close()

    def _put(self, kind: Kind, key: int, content: Row | bytes) -> None:
        ring, known = self._ring, secrets.known()
        if known is not self._told_secrets and ring.put(pack_frame(Kind.SECRETS, 0, encode_payload(known))):
            self._told_secrets = known
        if isinstance(content, bytes):
            ring.put(pack_frame(kind, key, content))
            return
        frame = pack_frame(kind, key, encode_payload(content))
        if ring.put(frame, SPARE_SHARE if len(frame) > LARGE_RECORD_BYTES else RECORD_SHARE):
            self._dropped_starts.discard(key)
            return
        # With no start on record, the end is kept only if its size was the trouble.
        share = RECORD_SHARE if kind == Kind.OPEN or key in self._dropped_starts else 1.0
        self._dropped_starts.discard(key)
        stripped = pack_frame(kind, key, encode_payload(_stripped(content)))
        is_kept = bool(key) and ring.put(stripped, share)
        if kind == Kind.FINAL and not (is_kept and stripped == frame):
            loss = Loss.STRIPPED if is_kept else Loss.DROPPED
            if ring.count(loss) == 1:
                warn_of(loss.reason)
        elif not is_kept:
            self._dropped_starts.add(key)  # Nothing is lost yet: the end repeats all that the start says.

    def _start_writer(self) -> None:
        self._writer_started, ring = time.monotonic(), self._ring.file.fileno()
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        with theirs:
            start_python(
                "rollscope.tracer.writer.process:main",
                *(self._assignment.run, str(ring)),  # The run is named for whoever reads `ps`.
                detached=True,
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                pass_fds=[ring],
            )
        messages.send(ours, msgspec.structs.replace(self._assignment, secrets=secrets.known()))
        self._link = ours
        weakref.finalize(self, ours.close).atexit = False

    def _send_message(self, message: Message | None, data: bytes) -> None:
        """Runs in the outbox's thread. What a killed writer process did not take goes to the next one."""
        while True:
            link = self._link
            try:
                return link.shutdown(socket.SHUT_WR) if message is None else messages.send(link, message, data)
            except OSError:
                while self._link is link:
                    if self._closed:
                        return None
                    time.sleep(0.1)

    def _await_reply(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self._answered < self._asked and (remaining := deadline - time.monotonic()) > 0:
            if not self._read_replies(remaining):
                return False
        return self._answered >= self._asked

    def _read_replies(self, timeout: float) -> bool:
        """Wait up to `timeout` for some. Returns False if the writer process has exited."""
        poll = select.poll()  # `select.select` fails on descriptors above 1023, which a busy worker has.
        poll.register(self._link, select.POLLIN)
        if not poll.poll(min(timeout, 3600) * 1000):
            return True
        try:
            replies = self._link.recv(512 * REPLY.size)
        except ConnectionResetError:
            return False
        for number, self._has_folder in REPLY.iter_unpack(replies):
            if number < 0:
                allow_looks_from(-number)
            self._answered = max(self._answered, number, 0)
        return bool(replies)


def _stripped(row: Row) -> Row:
    """A span with its identity, status and times, and without what can be large."""
    changes: dict[str, object] = {}
    for name, value in msgspec.structs.asdict(row).items():
        if isinstance(value, bytes):
            changes[name] = None
        elif isinstance(value, str) and len(value) > STRIPPED_CHARACTERS:
            changes[name] = value[:STRIPPED_CHARACTERS] if name in ("name", "error", "agent", "tool", "kind") else None
    return msgspec.structs.replace(row, **changes)
