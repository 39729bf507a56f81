"""Follows one run on disk, reading each byte once. It takes no lock, so it cannot hold up a writer."""

import json
import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rollscope.tracer.diagnosis import SILENT_AFTER
from rollscope.tracer.journal import SegmentReader
from rollscope.tracer.layout import RunDirectory, SegmentId
from rollscope.tracer.records import TABLES, Row, WriterStatus

# A scribe reports a dead worker at once. When the scribe is gone too, as with its whole node, only time tells.
LOST_AFTER = 600.0
# A status file's own time stands in for its writer's clock, up to this far off. Beyond it, the run was copied.
MAX_CLOCK_ERROR = 3600.0

WriterState = Literal["alive", "silent", "exited", "lost"]


@dataclass
class Changes:
    newly_sealed: list[SegmentId] = field(default_factory=list)
    new_rows: dict[SegmentId, list[Row]] = field(default_factory=dict)
    open_rows: dict[SegmentId, list[Row]] = field(default_factory=dict)  # all of them, not only the new


@dataclass
class _Tail:
    reader: SegmentReader = field(default_factory=SegmentReader)
    offset: int = 0
    is_complete: bool = False


class RunFollower:
    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.writers: dict[str, WriterStatus] = {}
        self.parquet_files: dict[str, list[Path]] = defaultdict(list)
        self._created_at = directory.manifest.stat().st_mtime
        self.clock_errors: dict[str, float] = {}  # how far each writer's clock is ahead of ours
        self._polled_at = 0.0
        self._sealed: set[SegmentId] = set()
        self._tails: dict[SegmentId, _Tail] = {}
        self._sealed_losses: Counter[tuple[str, str]] = Counter()

    def poll(self) -> Changes:
        # The order matters. A writer says `exited` after its last record, and a segment is sealed before its journal
        # goes, so whatever one look misses, a later look finds.
        self._read_writers()
        changes = Changes()
        journals = [segment for segment in self.directory.journal_segments() if segment not in self._sealed]
        for segment in journals:
            changes.new_rows[segment] = self._read_journal(segment)
        for segment in self.directory.sealed_segments():
            if segment not in self._sealed:
                self._adopt_sealed(segment)
                changes.new_rows.pop(segment, None)
                changes.newly_sealed.append(segment)

        newest = dict(sorted([*self._sealed, *self._tails]))
        for segment, tail in self._tails.items():
            is_newest = newest[segment.writer] == segment.number
            writer_is_gone = self.state_of(segment.writer) in ("exited", "lost")
            tail.is_complete = writer_is_gone or not is_newest
            if is_newest:
                changes.open_rows[segment] = tail.reader.open_rows(lost=writer_is_gone)
        return changes

    def last_activity(self) -> float:
        return max((status.heard_at for status in self.writers.values()), default=self._created_at)

    def losses(self) -> Counter[tuple[str, str]]:
        """Counts by writer and reason."""
        losses = self._sealed_losses.copy()
        for segment, tail in self._tails.items():
            losses[segment.writer, _DAMAGED_JOURNAL] += tail.reader.damaged(complete=tail.is_complete)
        for writer, status in self.writers.items():
            for counts in (status.scribe_losses, status.heartbeat.losses):
                losses.update({(writer, reason): count for reason, count in counts.items()})
        return +losses

    def clock_of(self, writer: str) -> float:
        return time.time() + self.clock_errors.get(writer, 0.0)

    def state_of(self, writer: str) -> WriterState:
        status, now = self.writers.get(writer, WriterStatus()), self.clock_of(writer)
        if status.exited:
            return "exited"
        unwritten = now - status.updated_at
        if unwritten > LOST_AFTER or (unwritten > SILENT_AFTER and self._is_history(writer)):
            return "lost"
        return "silent" if now - status.heard_at > SILENT_AFTER else "alive"

    def just_killed(self) -> list[str]:
        """The workers that died a short while ago, in a job that may still be waiting for them."""
        return [
            writer
            for writer, status in self.writers.items()
            if status.exited
            and not status.heartbeat.is_last
            and self.clock_of(writer) - status.updated_at < LOST_AFTER
            and not self._is_history(writer)
        ]

    def _is_history(self, writer: str) -> bool:
        """Whether its job has ended, or another has started since it was last heard of."""
        ours = self.writers[writer]
        if ours.trainer in self.writers and self.writers[ours.trainer].exited:
            return True
        last_seen = ours.updated_at - self.clock_errors[writer]
        return any(other.started_at - self.clock_errors[name] > last_seen for name, other in self.writers.items())

    def _read_writers(self) -> None:
        now = time.time()
        for writer in self.directory.writers():
            known = self.writers.get(writer)
            if known is not None and known.exited:
                continue
            try:
                with self.directory.writer_status(writer).open("rb") as file:
                    status = msgspec.json.decode(file.read(), type=WriterStatus)
                    written_at = os.fstat(file.fileno()).st_mtime
            except (OSError, ValueError):
                continue  # NFS can fail the read of a file that is being replaced.
            if known is None or known.updated_at != status.updated_at:
                if abs(written_at - status.updated_at) > MAX_CLOCK_ERROR:
                    written_at = status.updated_at
                if known is not None and written_at < self._polled_at - SILENT_AFTER:
                    written_at = now  # It changed since the last look, whatever any other clock says.
                self.clock_errors[writer] = status.updated_at - min(written_at, time.time())
                self.writers[writer] = status
        self._polled_at = now

    def _read_journal(self, segment: SegmentId) -> list[Row]:
        try:
            with self.directory.journal(segment).open("rb") as file:
                tail = self._tails.setdefault(segment, _Tail())
                file.seek(tail.offset)
                data = file.read()
        except OSError as error:
            if isinstance(error, FileNotFoundError) or self.directory.sealed(segment).exists():
                return []  # It was sealed just now.
            raise
        tail.offset += len(data)
        return tail.reader.feed(data)

    def _adopt_sealed(self, segment: SegmentId) -> None:
        folder = self.directory.sealed(segment)
        self._sealed.add(segment)
        self._tails.pop(segment, None)
        try:
            summary = json.loads((folder / "segment.json").read_bytes())
            row_counts = dict(summary["rows"])
            self._sealed_losses[segment.writer, _DAMAGED_JOURNAL] += summary["damaged"]
        except (OSError, ValueError, KeyError, TypeError):
            row_counts = {path.stem: 1 for path in folder.glob("*.parquet")}
        for table in TABLES.keys() & row_counts:
            path = folder / f"{table}.parquet"
            try:
                pq.read_metadata(path)  # One cut-off file would otherwise fail every query.
                self.parquet_files[table].append(path)
            except (OSError, pa.ArrowException):
                reason = f"rows are missing because sealed/{segment}/{path.name} is damaged or gone"
                self._sealed_losses[segment.writer, reason] += row_counts[table]


_DAMAGED_JOURNAL = "journal records were damaged or cut off"
