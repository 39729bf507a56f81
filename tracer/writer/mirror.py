"""Copies journals from a node's spool to the run, for nodes that share no filesystem with it.

The run's own files are the only state: the receiver says what it holds, and the spool sends what lies beyond that.
So either side can be restarted at any moment, and nothing is doubled.
"""

from dataclasses import dataclass, field

import msgspec

from rollscope.tracer.format.frames import BULK_SUFFIX, writer_of
from rollscope.tracer.format.layout import RunDirectory, SegmentId
from rollscope.tracer.format.status import WriterStatus

PARCEL_BYTES = 32 << 20


@dataclass(frozen=True)
class Holdings:
    journal_bytes: dict[SegmentId, int]
    sealed_up_to: dict[str, int]  # by writer
    assets: set[str]  # paths inside the run


@dataclass
class Parcel:
    assets: dict[str, bytes] = field(default_factory=dict)
    chunks: list[tuple[SegmentId, int, bytes]] = field(default_factory=list)  # with their offsets, in order
    statuses: dict[str, WriterStatus] = field(default_factory=dict)
    has_journals: bool = False


def holdings(run: RunDirectory) -> Holdings:
    sizes = {}
    for segment in run.journal_segments():
        try:
            sizes[segment] = run.journal(segment).stat().st_size
        except FileNotFoundError:  # It was sealed just now, which the listing below shows.
            continue
    return Holdings(sizes, dict(run.sealed_segments()), _assets(run))


def collect(spool: RunDirectory, held: Holdings) -> Parcel:
    """What the run lacks. Segments that it has sealed are deleted from the spool."""
    parcel, room = Parcel(), PARCEL_BYTES
    # The statuses are read first, so that one which says `exited` travels with all of that writer's records.
    for writer in spool.writers():
        parcel.statuses[writer] = msgspec.json.decode(spool.writer_status(writer).read_bytes(), type=WriterStatus)
    parcel.assets = {name: (spool.path / name).read_bytes() for name in _assets(spool) - held.assets}
    # Large values go last, so that they hold up no record.
    for segment in sorted(spool.journal_segments(), key=lambda segment: segment.writer.endswith(BULK_SUFFIX)):
        if segment.number <= held.sealed_up_to.get(segment.writer, 0):
            spool.journal(segment).unlink()
            continue
        parcel.has_journals = True
        if room <= 0:
            if status := parcel.statuses.get(writer_of(segment.writer)):
                status.exited = False
            continue
        offset = held.journal_bytes.get(segment, 0)
        with spool.journal(segment).open("rb") as file:
            file.seek(offset)
            data = file.read()
        if data or segment not in held.journal_bytes:
            parcel.chunks.append((segment, offset, data))
            room -= len(data)
    return parcel


def deliver(run: RunDirectory, parcel: Parcel) -> None:
    for name, content in parcel.assets.items():
        run.publish(run.path / name, content)
    for segment, offset, data in parcel.chunks:
        if run.sealed(segment).exists():
            continue
        if not run.journal(segment).exists():
            run.publish(run.journal(segment), data)  # At once, since it begins with the spans that are open.
        else:
            with run.journal(segment).open("r+b") as file:
                file.seek(offset)
                file.write(data)
    for writer, status in parcel.statuses.items():
        content, path = msgspec.json.encode(status), run.writer_status(writer)
        if not path.exists() or path.read_bytes() != content:  # Readers take the file's time for a sign of life.
            run.publish(path, content)


def complete_segments(run: RunDirectory, parcel: Parcel) -> list[tuple[SegmentId, bool]]:
    """For each journal of the parcel's writers, the newest segment that can be sealed, and whether it is the last."""
    journals = run.journal_segments()
    complete = []
    for writer, status in parcel.statuses.items():
        for name in (writer, writer + BULK_SUFFIX):
            own = [segment for segment in journals if segment.writer == name]
            complete += [(segment, status.exited) for segment in (own if status.exited else own[:-1])[-1:]]
    return complete


def _assets(directory: RunDirectory) -> set[str]:
    return {
        f"{folder}/{path.name}" for folder in ("configs", "tokenizers") for path in (directory.path / folder).iterdir()
    }
