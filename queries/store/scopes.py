"""Writes the SQL behind the `stored.<table>` views: the journals' rows, and the Parquet files that a query needs."""

import functools
import glob
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from rollscope.queries.store.follower import RunFollower
from rollscope.queries.store.step_index import Selection, Step
from rollscope.tracer.format.records import TABLES
from rollscope.tracer.format.tables import defaults, schema

_TYPES = {
    pa.string(): "VARCHAR",
    pa.binary(): "BLOB",
    pa.bool_(): "BOOLEAN",
    pa.int8(): "TINYINT",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.timestamp("us"): "TIMESTAMP",
}
_PATTERN = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Scope:
    """The part of the runs that a query sees. None leaves it open, and a trajectory stands for its whole step."""

    run: str | None = None
    steps: Collection[Step] | None = None
    trajectory_id: str | None = None

    def select(self, follower: RunFollower) -> Selection | None:
        index, steps = follower.index, self.steps
        if self.trajectory_id is not None:
            own = [index.step_of[self.trajectory_id]] if self.trajectory_id in index.step_of else []
            steps = [step for step in own if steps is None or step in steps]
        return None if steps is None else index.select(step for step in index.versions if step in steps)


def sources(runs: Mapping[str, RunFollower], scope: Scope) -> dict[str, str]:
    """A SELECT for each table."""
    selections = {name: scope.select(follower) for name, follower in runs.items() if scope.run in (None, name)}
    found = {}
    for table in TABLES:
        conditions = {name: _condition(table, selection) for name, selection in selections.items()}
        wanted = " OR ".join(f"(run = {literal(name)} AND {condition})" for name, condition in conditions.items())
        parts = [f"SELECT * EXCLUDE (segment, is_open) FROM live.{table} WHERE {wanted or 'false'}"]
        for name, selection in selections.items():
            if files := _files(runs[name], table, selection):
                # An experiment called "lr=1e-4[b]" must be taken neither for a Hive partition nor for a pattern.
                paths = _list(glob.escape(path) if _PATTERN.search(path) else path for path in files)
                parts.append(
                    f"SELECT {literal(name)} AS run, * "
                    f"FROM read_parquet([{paths}], hive_partitioning = false, schema = {_file_schema(table)}) "
                    f"WHERE {conditions[name]}"
                )
        found[table] = " UNION ALL ".join(parts)
    return found


def columns(table: str) -> dict[str, str]:
    """DuckDB's type for each column of a table."""
    return {
        field.name: f"{_TYPES[field.type.value_type]}[]" if pa.types.is_list(field.type) else _TYPES[field.type]
        for field in schema(table)
    }


def literal(text: str) -> str:
    """For the places where DuckDB takes no parameter, such as the body of a view."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def _files(follower: RunFollower, table: str, selection: Selection | None) -> list[str]:
    if selection is None:
        segments = list(follower.sealed.values())
    elif not _has_step(table):
        segments = list(follower.sealed.values()) if selection.steps else []
    else:
        ids = selection.update_segments if table == "updates" else selection.segments
        segments = [follower.sealed[segment] for segment in sorted(ids) if segment in follower.sealed]
    return [segment.files[table] for segment in segments if table in segment.contents.rows and table in segment.files]


def _condition(table: str, selection: Selection | None) -> str:
    if selection is None or not _has_step(table):
        return "true"
    numbers = sorted(step for step in selection.steps if step is not None)
    condition = "false"
    if numbers:
        has_gaps = numbers[-1] - numbers[0] >= len(numbers)
        condition = f"step IN ({str(numbers)[1:-1]})" if has_gaps else f"step BETWEEN {numbers[0]} AND {numbers[-1]}"
    if None in selection.steps:
        condition = f"({condition} OR step IS NULL)"
    if table == "updates" and selection.groups_from_outside:
        condition = f"({condition} AND group_id NOT IN ({_list(selection.groups_from_outside)}))"
    if table == "updates" and selection.groups_trained_outside:
        condition = f"({condition} OR group_id IN ({_list(selection.groups_trained_outside)}))"
    return condition


@functools.cache
def _file_schema(table: str) -> str:
    """A file from before a column was added gets that column's default, and one from after loses what we don't know."""
    entries = []
    for name, kind in columns(table).items():
        default = defaults(table).get(name)
        value = literal(str(default)) if isinstance(default, str | int | float) else "NULL"
        entries.append(f"'{name}': {{name: '{name}', type: '{kind}', default_value: {value}}}")
    return f"MAP {{{', '.join(entries)}}}"


def _has_step(table: str) -> bool:
    return "step" in TABLES[table].__struct_fields__


def _list(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))
