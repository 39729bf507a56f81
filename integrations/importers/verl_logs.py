"""The trainer's metrics from verl's `file` logger, and from its console output with whatever else was printed."""

import codecs
import gzip
import io
import math
import re
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollscope.queries import RunError, Store
from rollscope.tracer.format.layout import RunDirectory, SegmentId
from rollscope.tracer.format.parquet import write_segment
from rollscope.tracer.format.records import MetricRow
from rollscope.tracer.format.tables import to_tables
from rollscope.tracer.operations import as_number
from rollscope.tracer.text import storable

MAX_LINE_CHARACTERS = 1 << 20  # A step's hundred figures take 5,000. A longer line is read in pieces.

is_console_name = re.compile(r".+\.(log|out)(\.gz)?", re.IGNORECASE).fullmatch
_ANSI = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Ray, a scheduler or a progress bar may have put anything before it.
_STEP = re.compile(r"(?<![\w/.-])step:(\d{1,18}) - ")
# verl prints with `pprint`, which for NumPy 2 gives np.float64(0.5). Another process's output can follow at once.
_FIGURE = re.compile(r"(.+?):(?:np\.\w+\()?(-?(?:\d++\.?\d*+(?:e[-+]?\d++)?|nan|inf)|True|False)\)?(?=$|[\s(\[])")


def is_log_row(value: dict[str, Any]) -> bool:
    return "step" in value and isinstance(value.get("data"), dict)


class MetricCollector:
    """Gathers the metrics of one import. A step that a resumed job logged again replaces the earlier one's figures."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._values: dict[tuple[int, str], float | None] = {}
        self.new = self.known = 0

    def add_row(self, row: dict[str, Any]) -> None:
        """A line of the `file` log. Raises `ValueError` if it names no step."""
        step = as_number(int, row["step"]) if type(row["step"]) is int else None
        if step is None:
            raise ValueError('its "step" is not a whole number')
        for name, value in row["data"].items():
            self._values[step, storable(name)] = as_number(float, value) if isinstance(value, int | float) else None

    def read_console(self, path: Path) -> bool:
        """Returns whether the file has any line of metrics. Raises `OSError` if it cannot be opened."""
        has_any = False
        for line in _lines_of(path):
            if "step:" not in line or not (start := _STEP.search(line := _ANSI.sub("", line))):
                continue
            for part in line[start.end() :].split(" - "):
                if figure := _FIGURE.match(part.strip()):
                    has_any, number = True, {"True": "1", "False": "0"}.get(figure[2], figure[2])
                    self._values[int(start[1]), storable(figure[1])] = float(number)
        return has_any

    def write(self) -> None:
        """Add to the run those that it lacks."""
        if not self._values:
            return
        stored, now = self._stored(), time.time_ns() // 1000
        rows = [
            MetricRow(step=step, name=name, value=value, recorded_at=now)
            for (step, name), value in sorted(self._values.items())
            if not any(_is_same(value, other) for other in stored.get((step, name), ()))
        ]
        self.new, self.known = len(rows), len(self._values) - len(rows)
        if rows:
            segment = SegmentId(f"import{uuid.uuid4().hex[:8]}", 1)
            try:
                write_segment(RunDirectory.create(self._run), segment, to_tables(rows, segment.writer))
            except OSError as error:
                raise RunError(f"Cannot write to {self._run}: {error.strerror or error}.") from None

    def summary(self) -> str:
        known = f" {self.known:,} were there already." * bool(self.known)
        steps = len({step for step, _ in self._values})
        return f"Imported {self.new:,} values of the trainer's metrics, from {steps:,} steps, into {self._run}.{known}"

    def _stored(self) -> dict[tuple[int, str], list[float | None]]:
        stored = defaultdict(list)
        if RunDirectory(self._run).manifest.exists():
            for row in Store(self._run).attempt("all").stream("export/stored_metrics", dict):
                stored[row["step"], row["name"]].append(row["value"])
        return stored


def _is_same(one: float | None, other: float | None) -> bool:
    """The `file` log has null for what is not finite, and each log spells a float32 in its own way."""
    if one is None or other is None or not (math.isfinite(one) and math.isfinite(other)):
        return not any(value is not None and math.isfinite(value) for value in (one, other))
    return math.isclose(one, other, rel_tol=1e-6)


def _lines_of(path: Path) -> Iterator[str]:
    """A compressed log that was cut off gives the lines before the cut."""
    with path.open("rb") as stored:
        content: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
        try:
            is_utf16 = content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(content, "utf-16" if is_utf16 else "utf-8-sig", "replace")
            yield from iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return
