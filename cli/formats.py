"""A query's result as lines of a table, of JSON or of CSV."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from rollscope.queries.cells import as_text, csv_line, plain
from rollscope.queries.console.user_sql import Result
from rollscope.queries.conversation.messages import shorten
from rollscope.tracer.text import one_line, printable

TABLE_ROWS = 1000
CELL_WIDTH = 80


class Bounded:
    """A result with at most so many rows, and so many characters in a cell. Once it is read, `notes` says what went."""

    def __init__(self, result: Result, rows: int | None, characters: int | None) -> None:
        self.notes: list[str] = []
        self._whole, self._rows, self._characters, self._cut_cells = result, rows, characters, 0
        # A JSON value that has lost its middle is only text.
        self.result = replace(
            result, is_json=[is_json and not characters for is_json in result.is_json], rows=self._read()
        )

    def _read(self) -> Iterator[tuple[Any, ...]]:
        for row in islice(self._whole.rows, self._rows):
            yield tuple(map(self._cell, row)) if self._characters else row
        if next(self._whole.rows, None) is not None:
            self.notes.append(f"There are more than these {self._rows:,} rows. Raise --limit, or page with OFFSET.")
        if self._cut_cells:
            self.notes.append(f"{self._cut_cells:,} cells are cut in the middle. Raise --max-chars for more of them.")

    def _cell(self, value: Any) -> Any:
        if isinstance(value, str | bytes | list | dict) and len(text := as_text(value)) > (self._characters or 0):
            self._cut_cells += 1
            return shorten(text, self._characters)
        return value


def as_table(result: Result, *, most_rows: int = TABLE_ROWS, cell_width: int = CELL_WIDTH) -> Iterator[str]:
    if not result.columns:
        return
    rows = list(islice(result.rows, most_rows + 1))
    cells = [
        [one_line("NULL" if v is None else as_text(v)) for v in row] for row in [result.columns, *rows[:most_rows]]
    ]
    widths = [min(max(map(len, column)), cell_width) for column in zip(*cells, strict=True)]
    for row in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        yield "  ".join(_fit(cell, width) for cell, width in zip(row, widths, strict=True)).rstrip()
    if len(rows) > most_rows or any(len(cell) > cell_width for row in cells for cell in row):
        yield f"(A table shows {most_rows:,} rows and {cell_width} characters a cell. --format json or csv gives all.)"


def as_json(result: Result) -> Iterator[str]:
    line = "["
    for index, row in enumerate(result.objects()):
        yield line + ("," if index else "")
        line = printable(json.dumps(plain(row), ensure_ascii=False))
    yield line
    yield "]"


def as_csv(result: Result) -> Iterator[str]:
    return map(csv_line, chain([result.columns], result.rows))


FORMATS: dict[str, Callable[[Result], Iterator[str]]] = {"table": as_table, "json": as_json, "csv": as_csv}


def _fit(cell: str, width: int) -> str:
    return cell.ljust(width) if len(cell) <= width else cell[: width - 1] + "…"
