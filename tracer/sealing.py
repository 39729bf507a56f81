"""Turns one finished journal segment into one folder of Parquet files.

The folder appears by a single rename, and only then does the journal go. A reader that finds both takes the
folder, so a kill at any moment loses nothing and doubles nothing.
"""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq

from rollscope.tracer.journal import SegmentReader
from rollscope.tracer.layout import RunDirectory, SegmentId
from rollscope.tracer.tables import to_tables


def seal(run: RunDirectory, segment: SegmentId, *, is_last: bool) -> None:
    """Spans that are open at the end of a segment live on in the next one. After the last one, they are lost."""
    if not run.sealed(segment).exists():
        scratch = run.scratch()
        try:
            _write_folder(scratch, run.journal(segment).read_bytes(), segment.writer, is_last)
            scratch.rename(run.sealed(segment))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    run.journal(segment).unlink(missing_ok=True)


def _write_folder(folder: Path, journal: bytes, writer: str, is_last: bool) -> None:
    reader = SegmentReader()
    rows = reader.feed(journal)
    if is_last:
        rows += reader.open_rows(lost=True)
    tables = to_tables(rows, writer)

    folder.mkdir()
    for name, table in tables.items():
        # Dictionary encoding makes token ids and logprobs larger.
        pq.write_table(table, folder / f"{name}.parquet", compression="zstd", use_dictionary=False)
    summary = {"rows": {name: len(table) for name, table in tables.items()}, "damaged": reader.damaged(complete=True)}
    (folder / "segment.json").write_text(json.dumps(summary))

    # The journal is about to be deleted, so its replacement has to survive a power cut.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
