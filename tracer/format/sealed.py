"""A sealed segment, as a reader finds it."""

import functools
import os
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa

from rollscope.tracer.format.contents import Contents, contents_of
from rollscope.tracer.format.layout import CONTENTS_FILE
from rollscope.tracer.format.records import TABLES

_decode_contents = msgspec.json.Decoder(Contents).decode


class SealedSegment:
    """Opening it reads one small file. Its Parquet is looked at only once a query wants it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.missing_rows: dict[str, int] = {}  # by file, once `files` was asked for
        try:
            self.contents = _decode_contents((folder / CONTENTS_FILE).read_bytes())
        except (OSError, ValueError):
            self.contents = self._contents_from_parquet()

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """By table. One cut-off file would fail every query, so it is left out and counted."""
        files = {}
        for table in TABLES.keys() & self.contents.rows:
            path = f"{self.folder}{os.sep}{table}.parquet"
            if _is_whole(path):
                files[table] = path
            else:
                self.missing_rows[f"{table}.parquet"] = self.contents.rows[table]
        return files

    def _contents_from_parquet(self) -> Contents:
        import pyarrow.parquet as pq

        tables, paths = {}, sorted(self.folder.glob("*.parquet"))
        for path in paths:
            with suppress(OSError, pa.ArrowException), pq.ParquetFile(path) as file:
                tables[path.stem] = file.read(["step", "trajectory_id", "group_id"])
        contents = contents_of(tables)
        contents.rows = {path.stem: 1 for path in paths} | contents.rows
        return contents


def _is_whole(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (thousands of files)
            file.seek(-4, os.SEEK_END)
            return file.read() == b"PAR1"
    except OSError:
        return False
