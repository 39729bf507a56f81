"""Plotly curves by step. A click on a point opens that step."""

import functools
import html
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from rollscope.dashboard.ui import url_state

BLUE, AMBER, VIOLET, GREEN, RED = "#3b82f6", "#f59e0b", "#a855f7", "#10b981", "#ef4444"
PALETTE = (BLUE, AMBER, GREEN, VIOLET, RED, "#06b6d4", "#ec4899", "#84cc16", "#94a3b8")
MARKERS_UP_TO = 60
LONGEST_LABEL = 60
HEIGHT = 230


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    steps: tuple[int, ...]
    values: tuple[float | None, ...]
    addresses: tuple[str, ...]
    is_dotted: bool = False
    family: str = ""  # The lines of one family share an entry in the legend.


def series(
    run: str, name: str, colour: str, points: Iterable[Any], value: Callable[[Any], float | None]
) -> list[Series]:
    """Training as a line and validation as a dotted one, where they have any values. Each point needs a `step`."""
    found, ordered = [], sorted((point for point in points if point.step is not None), key=lambda point: point.step)
    for validate in (False, True):
        split = [point for point in ordered if getattr(point, "validate", False) == validate]
        values = tuple(map(value, split))
        if any(item is not None for item in values):
            steps = tuple(point.step for point in split)
            label = ", ".join(filter(None, [name, "validation" if validate else "" if name else "training"]))
            addresses = tuple(url_state.step(run, step, validate) for step in steps)
            found.append(
                Series(label, AMBER if validate and not name else colour, steps, values, addresses, validate, name)
            )
    return found


@dataclass(frozen=True)
class Chart:
    title: str
    lines: tuple[Series, ...]
    unit: str = ""  # "%" for shares, "s" for seconds
    is_stacked: bool = False


def grid(charts: Sequence[Chart], columns: int = 3) -> None:
    """Those without any values are left out."""
    shown = [chart for chart in charts if chart.lines]
    columns = min(columns, len(shown)) or 1
    for start in range(0, len(shown), columns):
        for column, chart in zip(st.columns(columns, gap="small"), shown[start : start + columns], strict=False):
            with column.container(border=True):
                st.plotly_chart(_figure(chart), key=f"chart {chart.title}", config={"displayModeBar": False})


def literal(label: str) -> str:
    """Plotly reads HTML in its labels, TeX between dollar signs, and %{...} as a field."""
    cut = label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
    return html.escape(cut, quote=False).replace("$", "&#36;").replace("%", "&#37;")


@functools.lru_cache(maxsize=64)
def _figure(chart: Chart) -> Any:
    steps = [step for line in chart.lines for step in line.steps]
    first, last = min(steps), max(steps)
    layout = {
        "title": {"text": literal(chart.title), "font": {"size": 14}, "y": 0.97, "yanchor": "top"},
        "height": HEIGHT,
        "margin": {"l": 0, "r": 4, "t": 28, "b": 0},
        "hovermode": "x unified",
        "hoverlabel": {"namelength": -1},
        "barmode": "stack",
        "bargap": 0.6 if last - first < 8 else 0.2,
        "showlegend": [line.name for line in chart.lines] != ["training"],
        "legend": {
            "orientation": "h",
            "yref": "container",
            "y": 0,
            "yanchor": "bottom",
            "font": {"size": 11},
            "traceorder": "normal",
            "tracegroupgap": 0,
        },
        "xaxis": {
            "dtick": 1 if last - first <= 10 else None,
            "tickformat": "d",
            "unifiedhovertitle": {"text": "Step %{x}"},
        },
        "yaxis": {
            "rangemode": "tozero",
            "tickformat": ".3~%" if chart.unit == "%" else None,
            "ticksuffix": " s" if chart.unit == "s" else None,
            "hoverformat": ".1%" if chart.unit == "%" else ",.4~r",
            "fixedrange": True,
        },
    }
    families = [line.family or line.name for line in chart.lines]
    traces = [
        _trace(line, chart.is_stacked) | {"legendgroup": family, "showlegend": families.index(family) == index}
        for index, (line, family) in enumerate(zip(chart.lines, families, strict=True))
    ]
    return go.Figure(traces, layout)


def _trace(line: Series, is_stacked: bool) -> dict[str, Any]:
    trace = {"name": literal(line.name), "x": line.steps, "y": line.values, "customdata": line.addresses}
    if is_stacked and len(line.steps) <= MARKERS_UP_TO:
        return trace | {"type": "bar", "marker": {"color": line.colour}}
    if is_stacked:
        return trace | {"type": "scatter", "stackgroup": "all", "line": {"width": 0}, "fillcolor": line.colour}
    return trace | {
        "type": "scatter",
        "mode": "lines+markers" if len(line.steps) <= MARKERS_UP_TO else "lines",
        "line": {"color": line.colour, "width": 2, "dash": "dot" if line.is_dotted else "solid"},
    }
