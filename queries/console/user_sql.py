"""Runs a query that the user wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import duckdb

from rollscope.queries.store import Store

BATCH_ROWS = 1024
CONVERTED_BYTES = 1 << 20  # at once. As Python objects they take ten times as much.


@dataclass(frozen=True)
class Result:
    columns: list[str]
    is_json: list[bool]
    rows: Iterator[tuple[Any, ...]]


def run_query(store: Store, query: str) -> Result:
    """Rows are streamed, so a `QueryError` can also come while they are read."""
    connection = store.connection
    if not connection.extract_statements(query):
        raise duckdb.InvalidInputException('The query is empty. Try "SHOW TABLES".')
    relation = connection.sql(query)
    if relation is None:  # a statement without a result
        return Result([], [], iter(()))
    # Through Arrow, because DuckDB's own conversion of a TIMESTAMPTZ such as now() needs pytz.
    batches = relation.to_arrow_reader(BATCH_ROWS)
    return Result(relation.columns, [str(kind) == "JSON" for kind in relation.types], _rows(batches))


def _rows(batches: Any) -> Iterator[tuple[Any, ...]]:
    try:
        for batch in batches:
            yield from _converted(batch)
    except (OSError, ValueError, OverflowError) as error:  # Arrow passes DuckDB's errors on as these.
        raise duckdb.Error(str(error)) from None


def _converted(batch: Any) -> Iterator[tuple[Any, ...]]:
    """A few rows at a time, so that a reader who has had enough stops before the rest become Python objects."""
    if len(batch) > 1 and batch.nbytes > CONVERTED_BYTES:
        yield from _converted(batch.slice(0, len(batch) // 2))
        yield from _converted(batch.slice(len(batch) // 2))
    else:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
