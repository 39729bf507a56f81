"""Writes the SQL behind the `stored.<table>` views: the journals' rows, and the Parquet files that a query needs."""

import functools
import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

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


# Small runs are read in one scan, since DuckDB would spend longer on planning one for each.
POOLED_SEGMENTS = 16

# Which rollouts count: those that no later job has superseded, all of them, or those of the job with this number.
Line = Literal["surviving", "all"] | int
# Beside the tables, the rollouts that the scope's updates may be about.
CANDIDATES = "candidates"
SOURCES = (*TABLES, CANDIDATES)


@dataclass(frozen=True)
class Scope:
    """The part of the runs that a query sees. None leaves it open, and a trajectory stands for its whole step."""

    run: str | Collection[str] | None = None
    steps: Collection[Step] | None = None
    trajectory_id: str | None = None
    line: Line = "all"
    # The query wants only these, so sealed files that have a row of none of them need not be opened.
    rollouts: frozenset[str] | None = None

    def has_run(self, name: str) -> bool:
        return self.run is None or name in ([self.run] if isinstance(self.run, str) else self.run)

    def select(self, follower: RunFollower) -> Selection | None:
        index, steps = follower.index, self.steps
        if self.trajectory_id is not None:
            own = [index.step_of[self.trajectory_id]] if self.trajectory_id in index.step_of else []
            steps = [step for step in own if steps is None or step in steps]
        if steps is None:
            return None
        selection = index.select(step for step in index.versions if step in steps)
        if (rollouts := self.rollouts) is None:
            return selection
        sealed = {name: follower.sealed[name].contents.steps for name in selection.segments & follower.sealed.keys()}
        others = {name for name, parts in sealed.items() if all(rollouts.isdisjoint(p.trajectories) for p in parts)}
        return replace(selection, segments=selection.segments - others)


def sources(runs: Mapping[str, RunFollower], scope: Scope) -> dict[str, str]:
    """A SELECT for each table. Its rows also have `run`, `job` and `superseded`."""
    chosen = (_RunSource(name, follower, scope) for name, follower in runs.items() if scope.has_run(name))
    parts = [part for part in chosen if part.selection is None or part.selection.steps]
    return {source: _union(source, parts) for source in SOURCES}


def _union(source: str, parts: list["_RunSource"]) -> str:
    table = _table_of(source)
    alike = defaultdict(list)
    for part in parts:
        alike[part.clauses(source), part.is_small or part.name].append(part)
    selects = []
    for ((added, condition), _), members in alike.items():
        names = _list(part.name for part in members)
        scans = [f"SELECT * EXCLUDE (segment, is_open) FROM live.{table} WHERE run IN ({names})"]
        if files := [(part.name, path) for part in members for path in part.files(source)]:
            run = names if len(members) == 1 else f"[{_list(name for name, _ in files)}][file_index::BIGINT + 1]"
            # An experiment called "lr=1e-4[b]" must be taken neither for a Hive partition nor for a pattern.
            paths = _list(glob.escape(path) if _PATTERN.search(path) else path for _, path in files)
            options = f"hive_partitioning = false, schema = {_file_schema(table)}"
            scans.append(f"SELECT {run} AS run, * FROM read_parquet([{paths}], {options})")
        selects.append(f"FROM (SELECT *, {added} FROM ({' UNION ALL '.join(scans)})) WHERE {condition}")
    nothing = "1::BIGINT AS job, false AS superseded" + ", true AS in_scope" * (source == CANDIDATES)
    return " UNION ALL ".join(selects or [f"SELECT * EXCLUDE (segment, is_open), {nothing} FROM live.{table} LIMIT 0"])


class _RunSource:
    """One run's share of a scope."""

    def __init__(self, name: str, follower: RunFollower, scope: Scope) -> None:
        self.name, self._follower, self._line = name, follower, scope.line
        self.selection = scope.select(follower)
        self.is_small = len(follower.sealed) <= POOLED_SEGMENTS
        self._steps = "true" if self.selection is None else _among(self.selection.steps)
        later = "".join(f" WHEN writer IN ({_list(job.writers)}) THEN {job.number}" for job in follower.jobs[1:])
        self._job = f"(CASE{later} ELSE 1 END)::BIGINT" if later else "1::BIGINT"

    def clauses(self, source: str) -> tuple[str, str]:
        """The columns to add to its rows, and the condition that chooses among them."""
        table, selection = _table_of(source), self.selection
        added = f"{self._job} AS job, {self._superseded(table)} AS superseded"
        on_line = {"all": "true", "surviving": "NOT superseded"}.get(str(self._line), f"job = {self._line}")
        condition = self._steps
        if source == CANDIDATES:
            if selection and selection.recurring_groups:
                condition += f" OR group_id IN ({_list(sorted(selection.recurring_groups))})"
            return f"{added}, coalesce({self._steps} AND {on_line}, false) AS in_scope", condition
        if source == "updates":  # Which line an update is on is for its rollout to say.
            if selection and selection.groups_from_outside:
                condition += f" AND group_id NOT IN ({_list(selection.groups_from_outside)})"
            if selection and selection.groups_trained_outside:
                condition += f" OR group_id IN ({_list(selection.groups_trained_outside)})"
            return added, condition
        if source == "labels":
            return added, condition
        return added, f"{condition} AND {on_line}" if _has(table, "step") else "true"

    def files(self, source: str) -> list[str]:
        table, sealed, selection = _table_of(source), self._follower.sealed, self.selection
        segments = list(sealed.values())
        if selection is not None and _has(table, "step"):
            wider = {"updates": selection.update_segments, CANDIDATES: selection.candidate_segments}
            segments = [sealed[name] for name in sorted(wider.get(source, selection.segments)) if name in sealed]
        return [each.files[table] for each in segments if table in each.contents.rows and table in each.files]

    def _superseded(self, table: str) -> str:
        cases = []
        # A label is of no job. Like an update, it is on the line of its rollout.
        for job in self._follower.jobs if _has(table, "step") and table != "labels" else ():
            if job.superseded_steps:
                cases.append(f"job = {job.number} AND {_among(job.superseded_steps)}")
            if job.superseded_validation and _has(table, "validate"):
                cases.append(f"job = {job.number} AND validate AND {_among(job.superseded_validation)}")
            elif _has(table, "trajectory_id") and (ids := self._follower.superseded_validation_ids(job)):
                cases.append(f"trajectory_id IN ({_list(sorted(ids))})")
        return f"coalesce({' OR '.join(cases)}, false)" if cases else "false"


def _among(steps: Collection[Step]) -> str:
    numbers = sorted(step for step in steps if step is not None)
    condition = "false"
    if numbers:
        has_gaps = numbers[-1] - numbers[0] >= len(numbers)
        condition = f"step IN ({str(numbers)[1:-1]})" if has_gaps else f"step BETWEEN {numbers[0]} AND {numbers[-1]}"
    return f"({condition} OR step IS NULL)" if None in steps else condition


def columns(table: str) -> dict[str, str]:
    """DuckDB's type for each column of a table."""
    return {
        field.name: f"{_TYPES[field.type.value_type]}[]" if pa.types.is_list(field.type) else _TYPES[field.type]
        for field in schema(table)
    }


def literal(text: str) -> str:
    """For the places where DuckDB takes no parameter, such as the body of a view."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


@functools.cache
def _file_schema(table: str) -> str:
    """A file from before a column was added gets that column's default, and one from after loses what we don't know."""
    entries = []
    for name, kind in columns(table).items():
        default = defaults(table).get(name)
        value = literal(str(default)) if isinstance(default, str | int | float) else "NULL"
        entries.append(f"'{name}': {{name: '{name}', type: '{kind}', default_value: {value}}}")
    return f"MAP {{{', '.join(entries)}}}"


def _table_of(source: str) -> str:
    return "trajectories" if source == CANDIDATES else source


def _has(table: str, column: str) -> bool:
    return column in TABLES[table].__struct_fields__


def _list(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))
