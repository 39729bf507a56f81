"""Runs as DuckDB views, in a private in-memory database.

`live.<table>` holds what the journals say. `stored.<table>` adds the sealed Parquet, and the public views in
sql/views.sql are built on that. What `stored.<table>` selects from is a variable of the cursor, so one set of views
serves every scope, and a query about one step opens only that step's files.
"""

import functools
import os
import re
import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from rollscope.queries.sql_files import Sql, read_sql
from rollscope.queries.store.discovery import find_runs
from rollscope.queries.store.extensions import EXTENSIONS, Views
from rollscope.queries.store.follower import Changes, RunFollower
from rollscope.queries.store.scopes import Scope, columns, literal, sources
from rollscope.queries.store.step_index import Step
from rollscope.tracer.format.layout import RunError
from rollscope.tracer.format.records import TABLES, SpanRow

QueryError = duckdb.Error
ResultT = TypeVar("ResultT")

DISCOVERY_SECONDS = 5.0
STREAM_ROWS = 256
# Each thread has buffers of its own, so a training node's 200 cores would use up a memory limit by themselves.
LIMITED_THREADS = 4
# DuckDB frees the deleted rows of a table in memory only when the table is written anew.
MAX_DELETED_ROWS = 4000
ATTEMPTS_BESIDE_PRUNE = 4
_SCOPE_PARAMETERS = ("run", "step", "steps", "id")


def connect(directory: str | os.PathLike[str]) -> duckdb.DuckDBPyConnection:
    """A plain DuckDB connection with the views of one run, or of a folder of runs, as they are now.

    It holds no lock and stays valid while training goes on. Connect again, or use `Store.refresh`, to see more.
    """
    return Store(directory).connection


class Store:
    """The runs in `directory`. It can be shared between threads, and `refresh` reads only what is new.

    With a `memory_limit` such as "400MB", DuckDB spills what goes beyond it to a temporary folder.
    """

    def __init__(self, directory: str | os.PathLike[str], *, memory_limit: str | None = None) -> None:
        self.directory = Path(directory).expanduser()
        self.runs: dict[str, RunFollower] = {}
        self._lock = threading.RLock()
        self._deleted_rows: Counter[str] = Counter()
        self._has_whole_views = False
        self._extensions: list[Views] = []
        self._refreshed_at = float("-inf")
        self._discover()

        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,  # Left alone, DuckDB downloads one when a query seems to want it.
            "temp_directory": str(Path(tempfile.gettempdir(), f"rollscope-{uuid.uuid4().hex}")),  # made when needed
        }
        if memory_limit is not None:
            config |= {"memory_limit": memory_limit, "threads": min(os.cpu_count() or 1, LIMITED_THREADS)}
        self._database = duckdb.connect(config=config)
        self._database.execute(read_sql("store/setup"))
        for table in TABLES:
            declared = ", ".join(f'"{name}" {kind}' for name, kind in columns(table).items())
            self._database.execute(f"CREATE TABLE live.{table} (run TEXT, {declared}, segment TEXT, is_open BOOLEAN)")
        _define_whole(self._database, sources({}, Scope()))
        for table in TABLES:
            source = f"coalesce(getvariable('rollscope_scope')['{table}'], stored.whole_{table}())"
            self._database.execute(f"CREATE VIEW stored.{table} AS FROM query({source})")
        self._database.execute(read_sql("store/views"))
        self.refresh()

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """The database, with views over all of the runs. A thread of its own needs a `cursor()` of its own."""
        with self._lock:
            if not self._has_whole_views:
                self._define_extensions()
                _define_whole(self._database, sources(self.runs, Scope()))
                self._publish_writers(self._database)
                self._has_whole_views = True
        return self._database

    def refresh(self, *, max_age: float = 0.0) -> None:
        """Catch up with the disk, unless that was done in the last `max_age` seconds."""
        with self._lock:
            if time.monotonic() - self._refreshed_at < max_age:
                return
            names = set(self.runs)
            if time.monotonic() - self._discovered_at > DISCOVERY_SECONDS:
                self._discover()
            has_new_files = names != self.runs.keys()
            with self._database.cursor() as cursor:
                cursor.begin()  # A query in another thread sees a segment as journal or as Parquet, never as both.
                try:
                    for name, follower in self.runs.items():
                        changes = follower.poll()
                        has_new_files |= changes.has_new_files
                        self._apply(cursor, name, changes)
                    for views in self._extensions:
                        if views.refresh:
                            views.refresh(cursor, self.runs)
                except OSError as error:
                    raise RunError(f"Cannot read {error.filename or self.directory}: {error.strerror}.") from None
                finally:
                    if has_new_files and self._has_whole_views:
                        _define_whole(cursor, sources(self.runs, Scope()))
                    self._publish_writers(cursor)
                    cursor.commit()
            self._refreshed_at = time.monotonic()

    def step_versions(self, run: str) -> dict[Step, int]:
        """For each step that has rows, a number that changes whenever they do. It reads no file."""
        with self._lock:
            return dict(self.runs[run].index.versions)

    def last_steps_of(self, run: str, writers: Iterable[str]) -> set[Step]:
        with self._lock:
            return self.runs[run].last_steps_of(writers)

    def fetch(self, query: str, result: type[ResultT], **parameters: Any) -> list[ResultT]:
        """Run `query`, which is a file's name or `Sql`, and build one `result` from the named columns of each row.

        The parameters `run`, `step`, `steps` and `id` also set its scope, as in `scoped`, unless they are None. They
        need not appear in the SQL.
        """
        for _ in range(ATTEMPTS_BESIDE_PRUNE - 1):
            try:
                return list(self.stream(query, result, **parameters))
            except (duckdb.OutOfMemoryException, duckdb.InterruptException):
                raise
            except QueryError:
                # DuckDB opens a file once for its footer and again for its rows, and `prune` may replace it between.
                if not any(follower.directory.prune_log.exists() for follower in self.runs.values()):
                    raise
        return list(self.stream(query, result, **parameters))

    def stream(self, query: str, result: type[ResultT], **parameters: Any) -> Iterator[ResultT]:
        """As `fetch`, a few rows at a time."""
        sql = query if isinstance(query, Sql) else read_sql(query)
        run, step, steps, trajectory_id = map(parameters.get, _SCOPE_PARAMETERS)
        if steps is not None:
            steps = parameters["steps"] = list(steps)
        if step is not None:
            steps = [step] if steps is None or step in steps else []
        unused = set(_SCOPE_PARAMETERS) - _parameters_of(sql)
        scope = Scope(run, None if steps is None else set(steps), trajectory_id)
        with self._cursor(scope, sql) as cursor:
            cursor.execute(sql, {name: value for name, value in parameters.items() if name not in unused})
            names = [column[0] for column in cursor.description]
            while rows := cursor.fetchmany(STREAM_ROWS):
                yield from (result(**dict(zip(names, row, strict=True))) for row in rows)

    @contextmanager
    def scoped(
        self, *, run: str | None = None, steps: Collection[Step] | None = None, trajectory_id: str | None = None
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        """A cursor whose views hold only that run, those steps, and the whole step of that trajectory."""
        with self._cursor(Scope(run, steps, trajectory_id)) as cursor:
            yield cursor

    @contextmanager
    def _cursor(self, scope: Scope, sql: str | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._lock:
            self._define_extensions(sql)
            damage = _count_damage(self.runs)
            selects = sources(self.runs, scope)
            cursor = self._database.cursor()
            if _count_damage(self.runs) != damage:
                cursor.begin()
                self._publish_writers(cursor)
                cursor.commit()
            cursor.begin()
            cursor.execute("FROM stored.losses LIMIT 0").fetchall()  # This ties the live rows to the choice of files.
        with cursor:
            cursor.execute("SET VARIABLE rollscope_scope = " + _struct(selects))
            yield cursor

    def _discover(self) -> None:
        known = {follower.directory for follower in self.runs.values()}
        found = find_runs(self.directory).items()
        self.runs = {name: RunFollower(run) for name, run in found if run not in known} | self.runs
        self._discovered_at = time.monotonic()

    def _define_extensions(self, sql: str | None = None) -> None:
        """Those that `sql` needs, or all. DuckDB takes longer over the `findings` view than `stuck` takes in all."""
        for views in EXTENSIONS:
            if views not in self._extensions and (sql is None or any(word in sql for word in views.words)):
                with self._database.cursor() as cursor:
                    cursor.execute("SET VARIABLE rollscope_scope = " + _struct(sources({}, Scope())))
                    views.define(cursor, lambda: self.runs)
                    if views.refresh:
                        views.refresh(cursor, self.runs)
                self._extensions.append(views)

    def _apply(self, cursor: duckdb.DuckDBPyConnection, run: str, changes: Changes) -> None:
        additions = defaultdict(list)
        for is_open, tables_by_segment in ((False, changes.new_rows), (True, changes.open_rows)):
            for segment, tables in tables_by_segment.items():
                for table, batch in tables.items():
                    batch = batch.append_column("segment", pa.repeat(str(segment), len(batch)))
                    additions[table].append(batch.append_column("is_open", pa.repeat(is_open, len(batch))))

        gone = [f"segment = {literal(str(segment))}" for segment in changes.newly_sealed]
        replaced = [f"is_open AND segment = {literal(str(segment))}" for segment in changes.open_rows]
        for table, row_class in TABLES.items():
            if stale := gone + (replaced if issubclass(row_class, SpanRow) else []):
                self._delete(cursor, f"live.{table}", f"run = {literal(run)} AND ({' OR '.join(stale)})")
            if table in additions:
                _insert(cursor, f"live.{table}", pa.concat_tables(additions[table]), run)

    def _delete(self, cursor: duckdb.DuckDBPyConnection, table: str, condition: str) -> None:
        self._deleted_rows[table] += cursor.execute(f"DELETE FROM {table} WHERE {condition}").fetchall()[0][0]
        if self._deleted_rows[table] > MAX_DELETED_ROWS:
            cursor.execute(f"CREATE OR REPLACE TABLE {table} AS FROM {table}")
            self._deleted_rows[table] = 0

    def _publish_writers(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self._delete(cursor, "stored.writers", "true")
        self._delete(cursor, "stored.losses", "true")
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


def define_views(connection: duckdb.DuckDBPyConnection) -> None:
    """Add the public views to a database that has the tables of `stored`."""
    connection.execute(read_sql("store/views"))
    for views in EXTENSIONS:
        views.define(connection, None)


@functools.cache
def _parameters_of(sql: str) -> set[str]:
    return set(re.findall(r"\$(\w+)", re.sub(r"'[^']*'|--.*", "", sql)))


def _define_whole(cursor: duckdb.DuckDBPyConnection, selects: Mapping[str, str]) -> None:
    for table, select in selects.items():
        cursor.execute(f"CREATE OR REPLACE MACRO stored.whole_{table}() AS {literal(select)}")


def _struct(texts: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"'{name}': {literal(text)}" for name, text in texts.items()) + "}"


def _count_damage(runs: Mapping[str, RunFollower]) -> int:
    return sum(len(segment.missing_rows) for follower in runs.values() for segment in follower.sealed.values())


def _insert(cursor: duckdb.DuckDBPyConnection, table: str, rows: pa.Table, run: str) -> None:
    cursor.register("incoming", rows)
    cursor.execute(f"INSERT INTO {table} BY NAME SELECT {literal(run)} AS run, * FROM incoming")
    cursor.unregister("incoming")


def _timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
