"""The scribe: a small process that does all disk work for one recorder, so that training does none.

It reads frames from stdin and appends them to the journal, seals full segments and publishes the writer's status.
It answers on stdout when it is ready, and for each FLUSH. The end of its input means that the
recording process is gone, however it went: it then seals what is left and exits.
"""

import os
import select
import signal
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from rollscope.tracer.format.frames import Frame, FrameReader, Kind
from rollscope.tracer.format.layout import RunDirectory
from rollscope.tracer.format.status import Heartbeat, WriterStatus
from rollscope.tracer.losses import Losses
from rollscope.tracer.stuck.alarm import Alarm
from rollscope.tracer.writer.segments import SegmentWriter

STATUS_INTERVAL = 0.5
# A write that has to wake the scribe costs the worker several times as much as one that does not.
BATCHING_PAUSE = 0.02
READ_SIZE = 1 << 20
REPLY = struct.Struct("<q")


class Assignment(msgspec.Struct):
    """What a scribe is told when it starts."""

    run: str
    writer: str
    status: WriterStatus
    segment_bytes: int
    seals: bool


class Scribe:
    def __init__(self, assignment: Assignment) -> None:
        self._run, self._writer = RunDirectory(Path(assignment.run)), assignment.writer
        self._status = assignment.status
        with suppress(OSError, msgspec.DecodeError):  # A replacement carries on with its predecessor's counts.
            self._status = msgspec.json.decode(self._run.writer_status(self._writer).read_bytes(), type=WriterStatus)
        self._status.scribe_pid = os.getpid()
        self._losses = Losses(self._status.scribe_losses)
        self._journal = SegmentWriter(self._run, self._writer, assignment.segment_bytes, assignment.seals, self._losses)
        self._alarm = Alarm(self._status, self._journal.open_frames)

    def serve(self, source: int, replies: int) -> None:
        reader, next_status = FrameReader(), 0.0
        self._publish_status()
        self._reply(replies, REPLY.pack(-os.getpid()))
        while True:
            if select.select([source], [], [], STATUS_INTERVAL)[0]:
                data = os.read(source, READ_SIZE)
                if not data:
                    break
                self._handle(reader.feed(data), replies)
                if len(data) < READ_SIZE // 4 and not reader.has_partial_frame:
                    time.sleep(BATCHING_PAUSE)
            elif not self._recorder_lives():  # A process that it forked can hold the pipe open.
                break
            if reader.damaged:
                self._losses.add("records were cut off on their way to the journal", reader.damaged)
                reader.damaged = 0
            if time.monotonic() >= next_status:
                next_status = time.monotonic() + STATUS_INTERVAL * 0.9
                with self._losses.guard("which calls are stuck"):
                    self._alarm.check()
                self._publish_status()

        if reader.has_partial_frame:
            self._losses.add("records were cut off on their way to the journal")
        self._status.exited = True
        self._publish_status()
        self._journal.close()

    def _handle(self, frames: list[Frame], replies: int) -> None:
        if records := [frame for frame in frames if frame.kind <= Kind.LOST]:
            self._journal.append(records)
        for frame in frames:
            if frame.kind == Kind.HEARTBEAT:
                self._status.heartbeat = msgspec.msgpack.decode(frame.payload, type=Heartbeat)
                self._status.heard_at, self._status.frozen = time.time(), None
                if self._status.heartbeat.open_spans is not None:
                    self._journal.close_inherited(still_open=self._status.heartbeat.open_spans)
            elif frame.kind == Kind.FLUSH:
                self._publish_status()
                self._reply(replies, frame.payload)

    def _publish_status(self) -> None:
        self._status.updated_at, self._status.scribe_losses = time.time(), self._losses.counts
        with suppress(OSError):  # The next one says it all again.
            self._run.publish(self._run.writer_status(self._writer), msgspec.json.encode(self._status))

    def _recorder_lives(self) -> bool:
        try:
            os.kill(self._status.pid, 0)
        except ProcessLookupError:
            return False
        return True

    @staticmethod
    def _reply(replies: int, answer: bytes) -> None:
        with suppress(BrokenPipeError):
            os.write(replies, answer)


def main() -> None:
    # Ray kills a worker's children with it, and the scribe has to outlive the worker by a moment.
    if os.fork():
        os._exit(0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # pyarrow loads these if it can. That would cost more than sealing a segment does, and the scribe needs neither.
    sys.modules.update(dict.fromkeys(("numpy", "pandas")))  # type: ignore[arg-type]
    Scribe(msgspec.json.decode(sys.argv[1], type=Assignment)).serve(sys.stdin.fileno(), sys.stdout.fileno())
