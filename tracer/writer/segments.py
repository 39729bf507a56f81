"""Appends one writer's frames to its journal, segment by segment, and has the finished segments sealed."""

import os
import shutil
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rollscope.tracer.format.frames import Frame, Kind, SegmentReader
from rollscope.tracer.format.layout import RunDirectory, SegmentId
from rollscope.tracer.losses import Losses, logger

# Larger segments mean fewer files, and more for a reader to parse when it first opens a live run.
SEGMENT_BYTES = 16 << 20
SEGMENT_SECONDS = 6 * 3600
# A living scribe writes its status twice a second. This leaves room for clocks that are off, and for a stalled disk.
ORPHAN_SECONDS = 6 * 3600


class SegmentWriter:
    """Each segment begins with the spans that are open, so only a writer's newest segment says what still runs."""

    def __init__(self, run: RunDirectory, writer: str, segment_bytes: int, seals: bool, losses: Losses) -> None:
        self._run, self._writer, self._segment_bytes, self._losses = run, writer, segment_bytes, losses
        self._seals = seals
        self._sealer = ThreadPoolExecutor(max_workers=1)
        self._file: int | None = None
        self._size = 0
        self._started = 0.0
        self.open_frames: dict[int, Frame] = {}
        known = self._own(run.journal_segments() + run.sealed_segments())
        self._segment = max(known, default=SegmentId(writer, 0))
        if run.journal(self._segment).exists():  # This scribe replaces one that was killed.
            reader = SegmentReader()
            reader.feed(run.journal(self._segment).read_bytes())
            self.open_frames = reader.open_frames
        self._inherited = set(self.open_frames)
        if seals:
            self._sealer.submit(_seal_orphans, run)

    def append(self, frames: list[Frame]) -> None:
        frames = [tracked for frame in frames if (tracked := self._track(frame))]
        try:
            if self._file is None or self._is_full():
                self._start_segment([frame for frame in frames if frame.kind != Kind.OPEN])
            else:
                self._write(_packed(frames))
        except OSError as error:
            # Open spans are not lost: the next segment begins with them.
            if lost := sum(frame.kind != Kind.OPEN for frame in frames):
                self._losses.add(f"records could not be written ({error.strerror})", lost, str(self._run.path))
            self._close_file()

    def close_inherited(self, still_open: list[int]) -> None:
        """Of the spans that a killed scribe left open, some ended while it held their ends."""
        if gone := (self._inherited & self.open_frames.keys()).difference(still_open):
            self._losses.add("the ends of spans were lost with a killed scribe", len(gone))
            self.append([Frame(Kind.LOST, key, b"") for key in gone])

    def close(self) -> None:
        if self._file is None and self._segment.number:
            self.append([])  # A write failed, so the newest segment may show spans as open that have ended.
        self._close_file()
        self._sealer.shutdown()
        self._seal_up_to(self._segment, ends_journal=True)

    def _track(self, frame: Frame) -> Frame | None:
        if frame.kind == Kind.OPEN:
            self.open_frames[frame.key] = frame
            return frame
        start = self.open_frames.pop(frame.key, None)
        if frame.kind == Kind.LOST:
            return start and start._replace(kind=Kind.LOST)
        return frame

    def _is_full(self) -> bool:
        age = time.monotonic() - self._started
        return self._size >= self._segment_bytes or age >= SEGMENT_SECONDS

    def _start_segment(self, ended: list[Frame]) -> None:
        self._close_file()
        previous, segment = self._segment, self._segment._replace(number=self._segment.number + 1)
        carried, new = _packed(self.open_frames.values()), _packed(ended)
        self._run.publish(self._run.journal(segment), carried + new)
        self._segment, self._size, self._started = segment, len(new), time.monotonic()
        self._sealer.submit(self._seal_up_to, previous, ends_journal=False)
        with suppress(OSError):  # These frames are written, and the next ones try a new segment.
            self._file = os.open(self._run.journal(segment), os.O_WRONLY | os.O_APPEND)

    def _write(self, data: bytes) -> None:
        assert self._file is not None
        end = os.fstat(self._file).st_size
        try:
            pending = memoryview(data)
            while pending:
                pending = pending[os.write(self._file, pending) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._file, end)  # All or nothing, so that the count of lost records is exact.
            raise
        self._size += len(data)

    def _close_file(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.close(self._file)
            self._file = None

    def _seal_up_to(self, newest: SegmentId, *, ends_journal: bool) -> None:
        if self._seals and newest.number:
            seal_up_to(self._run, newest, ends_journal=ends_journal)

    def _own(self, segments: list[SegmentId]) -> list[SegmentId]:
        return [segment for segment in segments if segment.writer == self._writer]


def seal_up_to(run: RunDirectory, newest: SegmentId, *, ends_journal: bool) -> None:
    """Seal a writer's segments in order. One that fails stays a journal, and is tried again with the next."""
    try:
        for segment in run.journal_segments():
            if segment.writer == newest.writer and segment <= newest:
                from rollscope.tracer.writer.sealing import seal

                seal(run, segment, is_last=ends_journal and segment == newest)
    except Exception as error:
        logger.warning("rollscope: could not seal a journal in %s, which stays readable: %s", run.path, error)


def _seal_orphans(run: RunDirectory) -> None:
    """Finish for the scribes of earlier jobs that died with their node."""
    cutoff = time.time() - ORPHAN_SECONDS
    for writer, number in dict(run.journal_segments()).items():
        with suppress(OSError):
            if run.writer_status(writer).stat().st_mtime < cutoff:
                is_newest = all(other.number <= number for other in run.sealed_segments() if other.writer == writer)
                seal_up_to(run, SegmentId(writer, number), ends_journal=is_newest)
    with suppress(OSError):
        for leftover in run.scratch().parent.iterdir():
            if leftover.stat().st_mtime < cutoff:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def _packed(frames: Iterable[Frame]) -> bytes:
    return b"".join(frame.pack() for frame in frames)
