"""How the tools are doing, and a chart of any number in the raw metadata."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import streamlit as st

from rollscope.dashboard.data import LONG_PATIENCE, PATIENCE, NothingToShow, current_store
from rollscope.dashboard.panels import charts, live, selection
from rollscope.dashboard.panels.charts import Chart
from rollscope.dashboard.ui import components, elements, formatting, url_state
from rollscope.dashboard.ui.elements import Content, Element, el
from rollscope.queries import Store
from rollscope.queries.reports import overview
from rollscope.queries.reports.metadata import MetadataError, find_keys, key_curve
from rollscope.queries.reports.tools import (
    ErrorGroup,
    ToolStats,
    combine_errors,
    combine_stats,
    tool_errors,
    tool_stats,
)

NO_TOOL = "(malformed or unknown)"
CHARTED_TOOLS = 6
SHOWN_ERRORS = 30
PERCENTILES = ("p50", "p95", "p99")
_UNKNOWN: Sequence[float | None] = (None,) * len(PERCENTILES)


def show() -> None:
    store = current_store()
    run = selection.run(store)
    live.follow(store, run)
    stats, errors = tool_stats(store, run, patience=LONG_PATIENCE), tool_errors(store, run, patience=PATIENCE)
    live.redraw_while(not (stats.is_final and errors.is_final))
    with st.container(horizontal=True, vertical_alignment="center"):
        selection.heading(run, ("Tools", None))
        tool = url_state.compact_select(
            "Tool", "tool", sorted({row.tool for row in stats.rows if row.tool}), "Every tool", 200
        )
        step = selection.step_box(store, run)
        selection.run_box(store, run)

    reading = components.progress_note(len(stats.by_step), stats.total_steps)
    chosen = [row for row in stats.rows if tool in (None, row.tool)]
    totals = combine_stats(row for row in chosen if step in (None, row.step))
    failures = combine_errors(row for row in errors.rows if tool in (None, row.tool) and step in (None, row.step))
    elements.draw(
        "tools",
        el(".muted", reading),
        _table(run, totals) if totals else not reading and el("p.muted", "No tool call has ended."),
    )
    unfinished = {number for number, _ in overview.unfinished_steps(store, run)}
    charts.grid(_curves(run, [row for row in chosen if row.tool and row.step not in unfinished], totals), columns=4)
    elements.draw(
        "errors", _errors(failures) if failures else None, components.section("Any number in the raw metadata")
    )
    _metadata_chart(store, run, unfinished)


def _table(run: str, totals: list[ToolStats]) -> Element:
    def row(stats: ToolStats) -> Element:
        rollouts = url_state.address("rollouts", run=run, tool=stats.tool, step=url_state.integer("step"))
        times = [*(stats.call_percentiles or _UNKNOWN), *(stats.queue_percentiles or _UNKNOWN)]
        return components.row(
            el("a.mono", stats.tool, href=url_state.here("tools", tool=stats.tool))
            if stats.tool
            else el("span.muted", NO_TOOL),
            components.link(f"{stats.calls:,}", rollouts, "Its rollouts") if stats.tool else f"{stats.calls:,}",
            f"{stats.failures:,}",
            formatting.percent(stats.failures / stats.calls),
            *map(formatting.duration, times),
            key=stats.tool,
        )

    timings = [f">{phase} {name}" for phase in ("Call", "Queue") for name in PERCENTILES]
    return components.table(["Tool", ">Calls", ">Failed", ">Error rate", *timings], map(row, totals))


def _curves(run: str, rows: list[ToolStats], totals: list[ToolStats]) -> list[Chart]:
    tools = [stats.tool for stats in totals if stats.tool][:CHARTED_TOOLS]

    def by_tool(title: str, value: Callable[[ToolStats], float | None], unit: str = "") -> Chart:
        lines = [
            line
            for tool, colour in zip(tools, charts.PALETTE, strict=False)
            for line in charts.series(run, tool, colour, [row for row in rows if row.tool == tool], value)
        ]
        return Chart(title, tuple(lines), unit)

    def percentile(field: str, index: int) -> Callable[[ToolStats], float | None]:
        return lambda row: (getattr(row, field) or _UNKNOWN)[index]

    def timing(title: str, field: str) -> Chart:
        if len(tools) > 1:
            return by_tool(f"{title}, p95", percentile(field, 1), "s")
        named = zip(PERCENTILES, (charts.BLUE, charts.AMBER, charts.RED), strict=True)
        lines = [charts.series(run, name, colour, rows, percentile(field, i)) for i, (name, colour) in enumerate(named)]
        return Chart(title, tuple(line for each in lines for line in each), "s")

    return [
        by_tool("Calls by step", attrgetter("calls")),
        by_tool("Error rate", lambda row: row.failures / row.calls, "%"),
        timing("Call time", "call_percentiles"),
        timing("Queue time", "queue_percentiles"),
    ]


def _errors(groups: list[ErrorGroup]) -> Element:
    def example(trajectory_id: str, turn: int | None, error: str | None, arguments: str | None) -> Content:
        link = components.link(f"Rollout {formatting.short_id(trajectory_id)}", url_state.replay(trajectory_id, turn))
        return el(".example", link, el("pre", arguments), el(".failure", el("pre", error)))

    def row(group: ErrorGroup) -> Element:
        message = (group.examples[0]["error"] or "(no message)").partition("\n")[0]
        examples = el("details", el("summary.mono", message), (example(**e) for e in group.examples))
        return components.row(
            el("span.mono", group.tool) if group.tool else el("span.muted.nowrap", NO_TOOL),
            components.badge(group.status),
            el(".wide", examples),
            formatting.number(group.step),
            f"{group.count:,}",
            key=f"{group.tool} {group.status} {group.signature}",
        )

    table = components.table(["Tool", "Status", "Message", ">Last step", ">Calls"], map(row, groups[:SHOWN_ERRORS]))
    left_out = f"The commonest {SHOWN_ERRORS} of {len(groups):,}. " * (len(groups) > SHOWN_ERRORS)
    return components.section("Errors", table, note=f"{left_out}Open a message for examples.")


def _metadata_chart(store: Store, run: str, unfinished: set[int | None]) -> None:
    keys = find_keys(store, run, patience=PATIENCE)
    names = sorted(
        {key.name for key in keys.rows if key.is_number}, key=lambda name: (not name.startswith("tool"), name)
    )
    hint = "Choose a key, or type one such as tool.hits"
    key = url_state.compact_select("Metadata key", "key", names, hint, 520, accept_new_options=True)
    live.redraw_while(not keys.is_final)
    if key is None:
        return
    try:
        curve = key_curve(store, run, key, patience=LONG_PATIENCE)
    except MetadataError as error:
        raise NothingToShow("That is not a key.", str(error)) from None
    live.redraw_while(not curve.is_final)
    points = [point for point in curve.rows if point.step not in unfinished]
    if not points and curve.is_final:
        raise NothingToShow("No finished step has a number under this key.", el("code", key))
    lines = {"mean": charts.BLUE, "highest": charts.GREEN, "lowest": charts.RED}
    drawn = [
        line for name, colour in lines.items() for line in charts.series(run, name, colour, points, attrgetter(name))
    ]
    charts.grid([Chart(key, tuple(drawn))], columns=1)
