"""A query's result as lines of a table, of JSON or of CSV."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from rollscope.queries.adhoc import Result
from rollscope.tracer.text import one_line, printable

TABLE_ROWS = 1000
CELL_WIDTH = 80
# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_table(result: Result) -> Iterator[str]:
    if not result.columns:
        return
    rows = list(islice(result.rows, TABLE_ROWS + 1))
    cells = [[one_line("NULL" if v is None else _text(v)) for v in row] for row in [result.columns, *rows[:TABLE_ROWS]]]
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
        line = printable(json.dumps(_plain(dict(zip(keys, values, strict=True))), ensure_ascii=False))
    yield line
    yield "]"


def as_csv(result: Result) -> Iterator[str]:
    for row in chain([result.columns], result.rows):
        line = io.StringIO()
        csv.writer(line).writerow(map(_csv_cell, row))
        yield line.getvalue().removesuffix("\r\n")


FORMATS: dict[str, Callable[[Result], Iterator[str]]] = {"table": as_table, "json": as_json, "csv": as_csv}


def _csv_cell(value: Any) -> str:
    is_formula = isinstance(value, str) and (value.startswith(FORMULA_STARTS) or value.lstrip().startswith("="))
    return "" if value is None else "'" * is_formula + printable(_text(value))


def _text(value: Any) -> str:
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """`value` in the types of strict JSON."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)  # "NaN", "Infinity" or "-Infinity", as a string
        case None | str() | int() | float():
            return value
        case Decimal():
            return int(value) if value == value.to_integral_value() else float(value)
        case pa.MonthDayNano():
            return str(timedelta(days=value.months * 30 + value.days, microseconds=value.nanoseconds / 1000))
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case date() | time():
            return value.isoformat()
    return str(value)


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
