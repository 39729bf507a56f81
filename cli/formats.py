"""A query's result as lines of a table, of JSON or of CSV."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, islice

from rollscope.queries.cells import as_text, csv_line, plain
from rollscope.queries.console.user_sql import Result
from rollscope.tracer.text import one_line, printable

TABLE_ROWS = 1000
CELL_WIDTH = 80


def as_table(result: Result) -> Iterator[str]:
    if not result.columns:
        return
    rows = list(islice(result.rows, TABLE_ROWS + 1))
    cells = [
        [one_line("NULL" if v is None else as_text(v)) for v in row] for row in [result.columns, *rows[:TABLE_ROWS]]
    ]
    widths = [min(max(map(len, column)), CELL_WIDTH) for column in zip(*cells, strict=True)]
    for row in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        yield "  ".join(_fit(cell, width) for cell, width in zip(row, widths, strict=True)).rstrip()
    if len(rows) > TABLE_ROWS or any(len(cell) > CELL_WIDTH for row in cells for cell in row):
        yield f"(A table shows {TABLE_ROWS:,} rows and {CELL_WIDTH} characters a cell. --format json or csv gives all.)"


def as_json(result: Result) -> Iterator[str]:
    keys = _distinct(result.columns)
    line = "["
    for index, row in enumerate(result.rows):
        yield line + ("," if index else "")
        values = [
            json.loads(v) if nested and v is not None else v for v, nested in zip(row, result.is_json, strict=True)
        ]
        line = printable(json.dumps(plain(dict(zip(keys, values, strict=True))), ensure_ascii=False))
    yield line
    yield "]"


def as_csv(result: Result) -> Iterator[str]:
    return map(csv_line, chain([result.columns], result.rows))


FORMATS: dict[str, Callable[[Result], Iterator[str]]] = {"table": as_table, "json": as_json, "csv": as_csv}


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and an object would keep only the last."""
    keys: list[str] = []
    for name in names:
        while name in keys:
            name += "_"
        keys.append(name)
    return keys


def _fit(cell: str, width: int) -> str:
    return cell.ljust(width) if len(cell) <= width else cell[: width - 1] + "…"
