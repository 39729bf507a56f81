"""A step's timeline, with a lane for each rollout."""

import math

from rollscope.dashboard.ui import components, formatting, url_state
from rollscope.dashboard.ui.elements import Element, el
from rollscope.queries.reports.timeline import Activity, Bar, Lane, Timeline

LANES_PER_PAGE = 64
CONTEXT_ROWS = 6  # in one lane. Later contexts share the rows of earlier ones.
_NAMES = {"other": "the loop's own code", "start": "waiting to start"}


def name_of(activity: Activity) -> str:
    if activity.tool is None:
        return _NAMES.get(activity.phase, activity.phase)
    return f"{activity.tool} queued" if activity.phase == "queued" else activity.tool


def describe(bar: Bar) -> str:
    turn = "" if bar.turn is None else f" in turn {bar.turn}"
    state = "" if bar.status == "ok" else f", {formatting.label(bar.status)}"
    context = f" (context {bar.context})" if bar.context else ""
    return f"{name_of(bar.activity)}{turn}{context}: {formatting.duration(bar.seconds)}{state}"


def draw(timeline: Timeline) -> Element:
    count, length = len(timeline.lanes), timeline.seconds or 1
    page = components.page_number(count, LANES_PER_PAGE)
    lanes = [_lane(lane, length) for lane in timeline.lanes[page * LANES_PER_PAGE :][:LANES_PER_PAGE]]
    pager = components.pager("step", page, count, LANES_PER_PAGE)
    return components.section(
        "Timeline",
        el(".card.lanes", _axis(length, "Rollout", "Reward"), lanes),
        note=el("span.row", "The last to finish first. Click a bar to open its turn.", pager),
    )


def _lane(lane: Lane, length: float) -> Element:
    rows = min(max((bar.context for bar in lane.bars), default=0) + 1, CONTEXT_ROWS)
    bars = (
        el(
            "a",
            href=url_state.replay(lane.trajectory_id, bar.turn),
            title=describe(bar),
            style=_extent(bar.start, bar.end, length) + f";--row:{bar.context % rows}" * (rows > 1),
            data_phase=bar.phase,
            data_status=bar.status,
            tabindex=-1,
        )
        for bar in lane.bars
    )
    return el(
        ".lane",
        el("a.mono", formatting.short_id(lane.trajectory_id), href=url_state.replay(lane.trajectory_id)),
        el(".track", el("i", style=_extent(lane.start, lane.end, length)), bars),
        el("span", formatting.number(lane.reward) if lane.status == "ok" else components.badge(lane.status)),
        key=lane.trajectory_id,
        style=f"--rows:{rows}" if rows > 1 else None,
    )


def _extent(start: float, end: float, length: float) -> str:
    return f"left:{start / length:.3%};width:{(end - start) / length:.3%}"


def _axis(seconds: float, left: str, right: str) -> Element:
    unit, size = ("min", 60.0) if seconds > 600 else ("s", 1.0) if seconds > 1 else ("ms", 0.001)
    magnitude = 10.0 ** math.floor(math.log10(seconds / size / 8))
    gap = next(factor * magnitude for factor in (1, 2, 5, 10) if seconds / size / (factor * magnitude) <= 8)
    ticks = (
        el("span", f"{n * gap:g} {unit}", style=f"left:{n * gap * size / seconds:.2%}")
        for n in range(math.ceil(0.96 * seconds / size / gap))
    )
    return el(".lane.axis", el("span", left), el(".track", ticks), el("span", right))
