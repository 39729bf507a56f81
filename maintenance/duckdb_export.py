"""Writes runs, or a selection from them, into one `.duckdb` file. bundle.py reads it back.

The file gets the stored tables, and the same views over them. So it stays as lean as the run, where a table of each
turn's whole prompt would grow with the square of a rollout's length.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from rollscope.queries.export.selection import Selection, selected_rollouts, selected_steps
from rollscope.queries.sql_files import read_sql
from rollscope.queries.store import Store, define_views
from rollscope.queries.store.duckdb_file import SMALL_FOLDERS, is_of_run
from rollscope.tracer.format.layout import RunDirectory, RunError
from rollscope.tracer.format.records import TABLES

BATCH_ROWS = 2048
STEPS_AT_ONCE = 8
_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "memory_limit": "2GB"}
_SCHEMAS = ("stored", "audit")
_WHOLE_TABLES = ("writers", "losses")
# How a table's rows belong to the chosen rollouts: by the first of these for which it has the columns.
_LINKS = (("trajectory_id",), ("group_id", "rollout_n"))

Connection = duckdb.DuckDBPyConnection


def write_bundle(store: Store, selection: Selection, output: Path, progress: Callable[[str], None]) -> int:
    """Returns the number of rollouts. The file appears whole or not at all."""
    if (name := output.name.partition(".")[0]).lower() in _SCHEMAS:
        raise RunError(f"DuckDB would confuse a file called {name} with its schema of that name. Choose another.")
    try:
        with tempfile.TemporaryDirectory(prefix=".rollscope-", dir=output.parent) as scratch:
            draft = Path(scratch, "bundle.duckdb")
            with duckdb.connect(draft, config=_SETTINGS) as file:
                file.execute(read_sql("maintenance/export_setup"))
                with store.scoped(steps=()) as source:
                    for table in (*TABLES, *_WHOLE_TABLES):
                        empty = source.table(f"stored.{table}").limit(0).to_arrow_table()
                        file.from_arrow(empty).create(f"stored.{table}")
                rollouts = sum(_copy_run(store, run, selection, file, progress) for run in store.runs)
                define_views(file)
            if not rollouts and selection != Selection():
                raise RunError(f"No rollout in {store.directory} matches the filters, so nothing was written.")
            draft.replace(output)
    except OSError as error:
        raise RunError(f"Cannot write {output}: {error.strerror}.") from None
    return rollouts


def _copy_run(store: Store, run: str, selection: Selection, file: Connection, progress: Callable[[str], None]) -> int:
    steps, rollouts = list(selected_steps(store, run, selection)), 0
    for start in range(0, len(steps), STEPS_AT_ONCE):
        some = steps[start : start + STEPS_AT_ONCE]
        ids = [trajectory for step in some for trajectory in selected_rollouts(store, run, step, selection)]
        if ids or selection.takes_whole_steps:
            with store.scoped(run=run, steps=some) as source:
                _copy_steps(source, None if selection.takes_whole_steps else ids, file)
        rollouts += len(ids)
        progress(f"{run}, step {some[-1]}: {rollouts:,} rollouts copied")
    if rollouts or selection == Selection():
        with store.scoped(run=run) as source:
            for table in _WHOLE_TABLES:
                _append(file, table, source.table(f"stored.{table}").filter(is_of_run(run)))
            if rollouts:
                _copy_blobs(source, run, file)
        _copy_files(run, store.runs[run].directory, file)
    return rollouts


def _copy_steps(source: Connection, ids: list[str] | None, file: Connection) -> None:
    """With `ids`, only the rows of those rollouts."""
    chosen = (
        None if ids is None else _matching(source, "trajectories", pa.table({"trajectory_id": ids})).to_arrow_table()
    )
    for table in TABLES.keys() - {"blobs"}:
        link = next((link for link in _LINKS if set(link) <= set(TABLES[table].__struct_fields__)), None)
        if chosen is None:
            _append(file, table, source.table(f"stored.{table}"))
        elif link is not None:
            _append(file, table, _matching(source, table, chosen.select(link)))


def _copy_blobs(source: Connection, run: str, file: Connection) -> None:
    tables = [f"stored.{table}" for table, row in TABLES.items() if "metadata" in row.__struct_fields__]
    named = [
        file.sql(read_sql("maintenance/export_blobs"), params={"table": t, "run": run}).to_arrow_table() for t in tables
    ]
    if len(digests := pa.concat_tables(named)):
        _append(file, "blobs", _matching(source, "blobs", digests))


def _copy_files(name: str, run: RunDirectory, file: Connection) -> None:
    for path in [run.manifest, *(path for folder in SMALL_FOLDERS for path in run.path.glob(f"{folder}/*.json"))]:
        row = {"run": [name], "path": [path.relative_to(run.path).as_posix()], "content": [path.read_bytes()]}
        file.from_arrow(pa.table(row)).insert_into("stored.files")


def _matching(source: Connection, table: str, keys: pa.Table) -> duckdb.DuckDBPyRelation:
    return source.table(f"stored.{table}").join(source.from_arrow(keys), ", ".join(keys.column_names), "semi")


def _append(file: Connection, table: str, rows: duckdb.DuckDBPyRelation) -> None:
    file.from_arrow(rows.to_arrow_reader(BATCH_ROWS)).insert_into(f"stored.{table}")
