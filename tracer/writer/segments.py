"""Appends one writer's frames to its journal, segment by segment, and has the finished segments sealed."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from rollscope.tracer.format.frames import Frame, Kind, SegmentReader, writer_of
from rollscope.tracer.format.layout import RunDirectory, SegmentId
from rollscope.tracer.losses import Losses, logger
from rollscope.tracer.writer.folder import Folder

# Larger segments mean fewer files, and more for a reader to parse when it first opens a live run.
SEGMENT_BYTES = 16 << 20
SEGMENT_SECONDS = 6 * 3600
# A living writer publishes its status twice a second. This leaves room for wrong clocks, and for a stalled disk.
ORPHAN_SECONDS = 6 * 3600


class SegmentWriter:
    """Each segment begins with the spans that are open, so only a writer's newest segment says what still runs."""

    def __init__(self, folder: Folder, name: str, segment_bytes: int, seals: bool, losses: Losses) -> None:
        self._folder, self._run, self._losses = folder, folder.run, losses
        self._segment_bytes, self._seals = segment_bytes, seals
        self._sealer = ThreadPoolExecutor(max_workers=1)
        self._sealing: list[Future[None]] = []
        self._file: int | None = None
        self._size = self._deletions = 0
        self._started = 0.0
        self._records: Counter[SegmentId] = Counter()
        self.open_frames: dict[int, Frame] = {}
        self._provisional: dict[int, Frame] = {}
        known = self._run.journal_segments() + self._run.sealed_segments()
        self._segment = max((segment for segment in known if segment.writer == name), default=SegmentId(name, 0))
        if self._run.journal(self._segment).exists():  # This process replaces one that was killed.
            reader = SegmentReader()
            reader.feed(self._run.journal(self._segment).read_bytes())
            self.open_frames = reader.open_frames
        self._inherited = set(self.open_frames)

    def append(self, frames: list[Frame]) -> None:
        """Writes all of them, or raises `OSError` and writes none."""
        frames = [tracked for frame in frames if (tracked := self._track(frame))]
        try:
            self.notice_deletion()
            if not ((self._file is None or self._is_full()) and self._start_segment(frames)):
                self._write(_packed(frames))
        except OSError:
            self._close_file()
            raise
        self._records[self._segment] += sum(frame.kind != Kind.OPEN for frame in frames)

    def notice_deletion(self) -> bool:
        """If the folder or the open journal is gone, count what went with it, and prepare to start again."""
        self._folder.restore()
        is_unlinked = self._file is not None and not os.fstat(self._file).st_nlink
        if not is_unlinked and self._deletions == self._folder.deletions:
            return False
        self._deletions = self._folder.deletions
        self._close_file()
        gone = [s for s in self._records if not (self._run.journal(s).exists() or self._run.sealed(s).exists())]
        if count := sum(map(self._records.pop, gone)):
            reason = "records were lost because the run's files were deleted or moved during the job"
            self._losses.add(reason, count, str(self._run.path))
        return True

    def ends_of_inherited(self, still_open: list[int]) -> list[Frame]:
        """Of the spans that a killed writer process left open, some ended while it held their ends."""
        if gone := (self._inherited & self.open_frames.keys()).difference(still_open):
            self._losses.add("the ends of spans were lost with a killed writer process", len(gone))
        return [Frame(Kind.LOST, key, b"") for key in gone]

    def seal_orphans(self) -> None:
        if self._seals:
            self._sealer.submit(_seal_orphans, self._run)

    def wait_for_sealing(self) -> None:
        """Until one segment at most is left to seal. Every live reader holds the unsealed ones in memory."""
        for sealing in self._sealing[:-1]:
            sealing.result()

    def close(self) -> None:
        if self._file is None and self._segment.number and self._folder.is_there():
            with suppress(OSError):
                self.append([])  # A write failed, so the newest segment may show spans as open that have ended.
        self._close_file()
        self._sealer.shutdown()
        self._seal_up_to(self._segment, ends_journal=True)

    def _track(self, frame: Frame) -> Frame | None:
        if frame.kind == Kind.OPEN:
            self.open_frames[frame.key] = frame
            return frame
        start = self.open_frames.pop(frame.key, None)
        if frame.kind == Kind.PROVISIONAL:
            frame = self._provisional[frame.key] = frame._replace(kind=Kind.OPEN)
            return frame
        self._provisional.pop(frame.key, None)
        if frame.kind == Kind.LOST:
            return start and start._replace(kind=Kind.LOST)
        return frame

    def _is_full(self) -> bool:
        age = time.monotonic() - self._started
        return self._size >= self._segment_bytes or age >= SEGMENT_SECONDS

    def _start_segment(self, frames: list[Frame]) -> bool:
        """Returns False if the folder takes no new file, and the open segment has to go on growing."""
        previous, segment = self._segment, self._segment._replace(number=self._segment.number + 1)
        named = {frame.key for frame in frames}
        carried = _packed(frame for key, frame in (self.open_frames | self._provisional).items() if key not in named)
        new = _packed(frames)
        try:
            self._run.publish(self._run.journal(segment), carried + new)
        except OSError:
            if self._file is None:
                raise
            return False
        self._close_file()
        self._segment, self._size, self._started = segment, len(new), time.monotonic()
        if not self._seals:
            self._records.clear()  # A spool's segments are deleted once they are shipped.
        self._sealing = [*self._sealing[-1:], self._sealer.submit(self._seal_up_to, previous, ends_journal=False)]
        with suppress(OSError):  # These frames are written, and the next ones try a new segment.
            self._file = os.open(self._run.journal(segment), os.O_WRONLY | os.O_APPEND)
        return True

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
    """Finish for the writers of earlier jobs that died with their node."""
    cutoff = time.time() - ORPHAN_SECONDS
    for writer, number in dict(run.journal_segments()).items():
        with suppress(OSError):
            if run.writer_status(writer_of(writer)).stat().st_mtime < cutoff:
                is_newest = all(other.number <= number for other in run.sealed_segments() if other.writer == writer)
                seal_up_to(run, SegmentId(writer, number), ends_journal=is_newest)
    with suppress(OSError):
        for leftover in run.scratch().parent.iterdir():
            if leftover.stat().st_mtime < cutoff:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def _packed(frames: Iterable[Frame]) -> bytes:
    return b"".join(frame.pack() for frame in frames)
