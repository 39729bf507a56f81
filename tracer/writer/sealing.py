"""Turns one finished journal segment into one folder of Parquet files.

The folder appears by a single rename, and only then does the journal go. A reader that finds both takes the
folder, so a kill at any moment loses nothing and doubles nothing.
"""

from rollscope.tracer.format.frames import READ_BYTES, SegmentReader
from rollscope.tracer.format.layout import RunDirectory, SegmentId
from rollscope.tracer.format.parquet import write_segment
from rollscope.tracer.format.tables import to_tables


def seal(run: RunDirectory, segment: SegmentId, *, is_last: bool) -> None:
    """Spans that are open at the end of a segment live on in the next one. After the last one, they are lost."""
    if not run.sealed(segment).exists():
        reader, rows = SegmentReader(), []
        with run.journal(segment).open("rb", buffering=0) as journal:
            while data := journal.read(READ_BYTES):
                rows += reader.feed(data)
        if is_last:
            rows += reader.open_rows(lost=True)
        write_segment(run, segment, to_tables(rows, segment.writer), reader.damaged(complete=True))
    run.journal(segment).unlink(missing_ok=True)
