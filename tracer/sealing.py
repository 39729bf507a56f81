"""Turns one finished journal segment into one folder of Parquet files.

The folder appears by a single rename, and only then does the journal go. A reader that finds both takes the
folder, so a kill at any moment loses nothing and doubles nothing.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rollscope.tracer.contents import contents_of
from rollscope.tracer.journal import READ_BYTES, SegmentReader
from rollscope.tracer.layout import CONTENTS_FILE, RunDirectory, SegmentId
from rollscope.tracer.tables import to_tables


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


def write_segment(run: RunDirectory, segment: SegmentId, tables: Mapping[str, pa.Table], damaged: int = 0) -> None:
    scratch = run.scratch()
    try:
        scratch.mkdir()
        for name, table in tables.items():
            write_parquet(table, scratch / f"{name}.parquet")
        (scratch / CONTENTS_FILE).write_bytes(msgspec.json.encode(contents_of(tables, damaged)))
        _sync(scratch / CONTENTS_FILE)
        scratch.rename(run.sealed(segment))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_parquet(table: pa.Table, path: Path) -> None:
    lists = [f"{field.name}.list.element" for field in table.schema if pa.types.is_list(field.type)]
    with pa.OSFile(os.fspath(path), "wb") as file:
        pq.write_table(
            table,
            file,
            compression="zstd",
            compression_level=3,
            use_dictionary=False,  # It makes token ids and logprobs larger.
            use_byte_stream_split=lists,
            write_statistics=["step", "status", "trajectory_id", "started_at"],
            store_schema=False,
        )
    _sync(path)


def _sync(path: Path) -> None:
    """What this file replaces is about to be deleted, so it has to survive a power cut."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
