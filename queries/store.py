"""Runs as DuckDB views, in a private in-memory database.

`live.<table>` holds what the journals say. `stored.<table>` adds the sealed Parquet, and the public views in
sql/views.sql are built on that.
"""

import functools
import glob
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from rollscope.queries.discovery import find_runs
from rollscope.queries.follower import Changes, RunFollower
from rollscope.tracer.layout import RunError
from rollscope.tracer.records import TABLES
from rollscope.tracer.tables import schema, to_tables

QueryError = duckdb.Error
ResultT = TypeVar("ResultT")

DISCOVERY_SECONDS = 5.0
_SQL = resources.files("rollscope.queries") / "sql"


def connect(directory: str | os.PathLike[str]) -> duckdb.DuckDBPyConnection:
    """A plain DuckDB connection with the views of one run, or of a folder of runs, as they are now.

    It holds no lock and stays valid while training goes on. Connect again, or use `Store.refresh`, to see more.
    """
    return Store(directory).connection


class Store:
    """The runs in `directory`. It can be shared between threads, and `refresh` reads only what is new."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).expanduser()
        self.runs: dict[str, RunFollower] = {}
        self._lock = threading.Lock()
        self._tables_with_open_rows: dict[str, set[str]] = {}
        self._refreshed_at = float("-inf")
        self._discover()

        # Left alone, DuckDB downloads an extension when a query seems to want one.
        self.connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.connection.execute(_read_sql("setup"))
        for table in TABLES:
            self.connection.register("shape", schema(table).empty_table())
            self.connection.execute(
                f"CREATE TABLE live.{table} AS SELECT '' AS run, *, '' AS segment, false AS is_open FROM shape"
            )
            self.connection.unregister("shape")
            self._define_stored(self.connection, table)
        self.connection.execute(_read_sql("views"))
        findings = sorted(file.name.removesuffix(".sql") for file in (_SQL / "findings").iterdir())
        union = " UNION ALL BY NAME ".join(f"({_read_sql(f'findings/{name}')})" for name in findings)
        self.connection.execute(
            f"CREATE VIEW findings AS SELECT run, kind, severity, step, trajectory_id, turn, detail FROM ({union})"
        )
        self.refresh()

    def refresh(self, *, max_age: float = 0.0) -> None:
        """Catch up with the disk, unless that was done in the last `max_age` seconds."""
        with self._lock:
            if time.monotonic() - self._refreshed_at < max_age:
                return
            if time.monotonic() - self._discovered_at > DISCOVERY_SECONDS:
                self._discover()
            with self.connection.cursor() as cursor:
                cursor.begin()  # A query in another thread sees a segment as journal or as Parquet, never as both.
                try:
                    for name, follower in self.runs.items():
                        self._apply(cursor, name, follower.poll())
                except OSError as error:
                    raise RunError(f"Cannot read {error.filename or self.directory}: {error.strerror}.") from None
                finally:
                    self._replace_writers(cursor)
                    cursor.commit()
            self._refreshed_at = time.monotonic()

    def fetch(self, query: str, result: type[ResultT], **parameters: Any) -> list[ResultT]:
        """Run sql/<query>.sql, and build one `result` from the named columns of each row."""
        with self.connection.cursor() as cursor:
            rows = cursor.execute(_read_sql(query), parameters).fetchall()
            names = [column[0] for column in cursor.description]
        return [result(**dict(zip(names, row, strict=True))) for row in rows]

    def _discover(self) -> None:
        known = {follower.directory for follower in self.runs.values()}
        found = find_runs(self.directory).items()
        self.runs = {name: RunFollower(run) for name, run in found if run not in known} | self.runs
        self._discovered_at = time.monotonic()

    def _apply(self, cursor: duckdb.DuckDBPyConnection, run: str, changes: Changes) -> None:
        additions = defaultdict(list)
        for is_open, rows_by_segment in ((False, changes.new_rows), (True, changes.open_rows)):
            for segment, rows in rows_by_segment.items():
                for table, batch in to_tables(rows, segment.writer).items():
                    batch = batch.append_column("segment", pa.repeat(str(segment), len(batch)))
                    additions[table].append(batch.append_column("is_open", pa.repeat(is_open, len(batch))))

        sealed = [str(segment) for segment in changes.newly_sealed]
        for table in TABLES:
            if sealed or table in self._tables_with_open_rows.get(run, ()):
                cursor.execute(
                    f"DELETE FROM live.{table} WHERE run = ? AND (is_open OR list_contains(?::TEXT[], segment))",
                    [run, sealed],
                )
            if sealed:
                self._define_stored(cursor, table)
            if table in additions:
                _insert(cursor, f"live.{table}", pa.concat_tables(additions[table]), run)
        self._tables_with_open_rows[run] = {row.table for rows in changes.open_rows.values() for row in rows}

    def _define_stored(self, cursor: duckdb.DuckDBPyConnection, table: str) -> None:
        parts = [f"SELECT * EXCLUDE (segment, is_open) FROM live.{table}"]
        for name, follower in self.runs.items():
            if paths := follower.parquet_files[table]:
                # An experiment called "lr=1e-4[b]" must be taken neither for a Hive partition nor for a pattern.
                files = ", ".join(_literal(glob.escape(str(path))) for path in paths)
                parts.append(
                    f"SELECT {_literal(name)} AS run, * FROM read_parquet([{files}], hive_partitioning = false)"
                )
        cursor.execute(f"CREATE OR REPLACE VIEW stored.{table} AS {' UNION ALL BY NAME '.join(parts)}")

    def _replace_writers(self, cursor: duckdb.DuckDBPyConnection) -> None:
        cursor.execute("DELETE FROM stored.writers; DELETE FROM stored.losses")
        for name, follower in self.runs.items():
            writers = [
                {
                    "writer": writer,
                    "host": status.host,
                    "pid": status.pid,
                    "state": follower.state_of(writer),
                    "clock_error_seconds": follower.clock_errors[writer],
                    "started_at": _timestamp(status.started_at),
                    "heard_at": _timestamp(status.heard_at),
                    "config": status.config,
                }
                for writer, status in follower.writers.items()
            ]
            losses = [
                {"writer": w, "reason": reason, "count": count} for (w, reason), count in follower.losses().items()
            ]
            tables: Mapping[str, list[Any]] = {"stored.writers": writers, "stored.losses": losses}
            for table, rows in tables.items():
                if rows:
                    _insert(cursor, table, pa.Table.from_pylist(rows), name)


def _insert(cursor: duckdb.DuckDBPyConnection, table: str, rows: pa.Table, run: str) -> None:
    cursor.register("incoming", rows)
    cursor.execute(f"INSERT INTO {table} BY NAME SELECT {_literal(run)} AS run, * FROM incoming")
    cursor.unregister("incoming")


@functools.cache
def _read_sql(name: str) -> str:
    """`#include other` stands for the text of other.sql."""
    text = (_SQL / f"{name}.sql").read_text(encoding="utf-8")
    return re.sub(r"#include (\w+)", lambda match: _read_sql(match[1]), text)


def _literal(text: str) -> str:
    """For the places where DuckDB takes no parameter, such as the body of a view."""
    return "'" + text.replace("'", "''") + "'"


def _timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
