"""Runs a query that the user wrote."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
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

    def objects(self) -> Iterator[dict[str, Any]]:
        """With JSON columns nested. A join can give two columns one name, and the later then gets an underscore."""
        keys: list[str] = []
        for name in self.columns:
            while name in keys:
                name += "_"
            keys.append(name)
        for row in self.rows:
            cells = zip(keys, row, self.is_json, strict=True)
            yield {key: json.loads(cell) if is_json and cell is not None else cell for key, cell, is_json in cells}


def run_query(store: Store, query: str, cursor: duckdb.DuckDBPyConnection | None = None) -> Result:
    """Rows are streamed, so a `QueryError` can also come while they are read. `cursor` is one from `store.scoped`."""
    try:
        result = _start(cursor or store.connection, query)
        return replace(result, rows=chain(list(islice(result.rows, 1)), result.rows))
    except duckdb.Error as error:
        if cursor or not store.recover_from(error):
            raise
        return _start(store.connection, query)


def _start(connection: duckdb.DuckDBPyConnection, query: str) -> Result:
    if not connection.extract_statements(query):
        raise duckdb.InvalidInputException('The query is empty. Try "SHOW TABLES".')
    relation = connection.sql(query)
    return Result([], [], iter(())) if relation is None else rows_of(relation)


def rows_of(relation: duckdb.DuckDBPyRelation) -> Result:
    # Through Arrow, because DuckDB's own conversion of a TIMESTAMPTZ such as now() needs pytz.
    batches = relation.to_arrow_reader(BATCH_ROWS)
    return Result(relation.columns, [str(kind) == "JSON" for kind in relation.types], _rows(batches))


def decode_source(data: bytes) -> str:
    """A file that somebody saved, whether their editor wrote UTF-8, UTF-16 or Windows's own encoding."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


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
