"""One step: a lane for each rollout, where the time went, and which rollouts the others waited for."""

import math

import streamlit as st

from rollscope.dashboard.data import PATIENCE, current_store
from rollscope.dashboard.panels import finding_list, live, selection, step_header
from rollscope.dashboard.ui import components, elements, formatting, url_state
from rollscope.dashboard.ui.elements import Content, Element, el
from rollscope.queries import Store
from rollscope.queries.checks.summary import combine, findings_by_step
from rollscope.queries.reports import overview
from rollscope.queries.reports.groups import groups_of_step
from rollscope.queries.reports.overview import StepProgress
from rollscope.queries.reports.timeline import PHASES, Bar, Lane, Timeline, load_timeline

LANES_PER_PAGE = 64
SHOWN_AWAITED = 5
SHOWN_GROUPS = 8
SHOWN_FINDINGS = 8
MOMENTS = 120


def show() -> None:
    store = current_store()
    run = selection.run(store)
    step = selection.step(store, run)
    live.follow(store, run)
    live.redraw_while(step.running > 0)
    with st.container(horizontal=True, vertical_alignment="center"):
        title = formatting.step_name(step.step, step.validate)
        selection.heading(run, (title, None), aside=step_header.neighbours(store, run, step, "step"))
        selection.run_box(store, run)
    timeline = load_timeline(store, run, step.step, step.validate)
    elements.draw("step", _figures(store, run, step, timeline), _time(timeline), _groups(store, run, step))
    elements.draw("step-findings", _findings(store, run, step))


def _figures(store: Store, run: str, step: StepProgress, timeline: Timeline | None) -> Element:
    point = overview.step_point(store, run, step.step, step.validate)
    where = url_state.step_parameters(step.step, step.validate)
    rollouts = url_state.address("rollouts", run=run, **{**where, "split": where["split"] or "training"})
    figures = {
        "Rollouts finished": components.link(f"{step.finished:,} of {step.expected:,}", rollouts, "List them"),
        "Failed": f"{step.failed:,}",
        "Mean reward": formatting.number(point.reward if point else None),
        "Turns per rollout": formatting.number(point.turns if point else None),
        "Failed tool calls": formatting.percent(point.failed_call_share if point else None),
        "Running for" if step.running else "Took": formatting.duration(timeline.seconds if timeline else None),
    }
    return el(".card", components.figures(figures))


def _time(timeline: Timeline | None) -> Content:
    if timeline is None:
        return components.section("Timeline", el("p.muted", "This step's times are not on record."))
    shares = timeline.shares()
    split = el(".split", (el("i", style=f"flex:{share:.4f}", data_phase=phase) for phase, share in shares.items()))
    legend = el(
        ".legend",
        (el("span", f"{phase} {formatting.percent(share)}", data_phase=phase) for phase, share in shares.items()),
    )
    return [
        el(
            ".two",
            components.section("Where the time went", split, legend, _activity(timeline), note="All rollouts together"),
            _awaited(timeline),
        ),
        _lanes(timeline),
    ]


def _activity(timeline: Timeline) -> Element:
    counts = timeline.activity(MOMENTS)
    moments = [{phase: counts[phase][index] for phase in PHASES} for index in range(MOMENTS)]
    peak = max(sum(moment.values()) for moment in moments) or 1

    def column(index: int, moment: dict[str, int]) -> Element:
        busy = {phase: count for phase, count in moment.items() if count}
        at = formatting.duration((index + 0.5) * timeline.seconds / MOMENTS)
        title = f"After {at}: " + (", ".join(f"{count:,} {phase}" for phase, count in busy.items()) or "nothing")
        return el(
            "", (el("i", style=f"height:{n / peak:.1%}", data_phase=phase) for phase, n in busy.items()), title=title
        )

    axis = el(
        ".row.spread.muted.small",
        el("span", "0"),
        el("span", f"Calls in flight, up to {peak:,}"),
        el("span", formatting.duration(timeline.seconds)),
    )
    return el("", el(".activity", (column(*pair) for pair in enumerate(moments))), axis)


def _awaited(timeline: Timeline) -> Element:
    lanes, start = timeline.awaited(), timeline.tail_start
    if start is None:
        return components.section("Who the others waited for", el("p.muted", "Most rollouts are still running."))
    if not lanes:
        return components.section("Who the others waited for", el("p.muted", "No rollout finished after the others."))

    def row(lane: Lane) -> Element:
        longest = max(lane.bars, key=lambda bar: bar.seconds, default=None)
        address = url_state.replay(lane.trajectory_id, longest.turn if longest else None)
        name = [
            components.link(formatting.short_id(lane.trajectory_id), address),
            lane.status != "ok" and components.badge(lane.status),
        ]
        wait = longest is not None and el("span.keyed.clipped", _describe(longest), data_phase=longest.phase)
        return components.row(
            el(".row", name), wait, formatting.duration(lane.end - start), data_href=address, key=lane.trajectory_id
        )

    tail = timeline.seconds - start
    share = formatting.percent(tail / timeline.seconds)
    note = f"{formatting.count(len(lanes), 'rollout')} added {formatting.duration(tail)}, {share} of the step"
    table = components.table(["Rollout", "Its longest call", ">Late by"], map(row, lanes[:SHOWN_AWAITED]))
    return components.section("Who the others waited for", table, note=note)


def _describe(bar: Bar) -> str:
    what = bar.phase if bar.tool is None else f"{bar.tool} queued" if bar.phase == "queued" else bar.tool
    state = "" if bar.status == "ok" else f", {formatting.label(bar.status)}"
    return f"{what}{'' if bar.turn is None else f' in turn {bar.turn}'}: {formatting.duration(bar.seconds)}{state}"


def _lanes(timeline: Timeline) -> Element:
    count, length = len(timeline.lanes), timeline.seconds or 1
    page = components.page_number(count, LANES_PER_PAGE)

    def bar(lane: Lane, bar: Bar) -> Element:
        return el(
            "a",
            href=url_state.replay(lane.trajectory_id, bar.turn),
            title=_describe(bar),
            style=f"left:{bar.start / length:.3%};width:{bar.seconds / length:.3%}",
            data_phase=bar.phase,
            data_status=bar.status,
            tabindex=-1,
        )

    def lane(lane: Lane) -> Element:
        life = el("i", style=f"left:{lane.start / length:.3%};width:{(lane.end - lane.start) / length:.3%}")
        outcome = formatting.number(lane.reward) if lane.status == "ok" else components.badge(lane.status)
        name = el("a.mono", formatting.short_id(lane.trajectory_id), href=url_state.replay(lane.trajectory_id))
        track = el(".track", life, (bar(lane, each) for each in lane.bars))
        return el(".lane", name, track, el("span", outcome), key=lane.trajectory_id)

    ticks = (el("span", label, style=f"left:{at / length:.2%}") for at, label in _ticks(length))
    shown = timeline.lanes[page * LANES_PER_PAGE :][:LANES_PER_PAGE]
    lanes = el(
        ".card.lanes",
        el(".lane.axis", el("span", "Rollout"), el(".track", ticks), el("span", "Reward")),
        map(lane, shown),
    )
    pager = components.pager("step", page, count, LANES_PER_PAGE)
    return components.section(
        "Timeline", lanes, note=el("span.row", "The last to finish first. Click a bar to open its turn.", pager)
    )


def _ticks(seconds: float) -> list[tuple[float, str]]:
    unit, size = ("min", 60.0) if seconds > 600 else ("s", 1.0) if seconds > 1 else ("ms", 0.001)
    magnitude = 10.0 ** math.floor(math.log10(seconds / size / 8))
    gap = next(factor * magnitude for factor in (1, 2, 5, 10) if seconds / size / (factor * magnitude) <= 8)
    return [(n * gap * size, f"{n * gap:g} {unit}") for n in range(math.ceil(0.96 * seconds / size / gap))]


def _groups(store: Store, run: str, step: StepProgress) -> Content:
    groups = groups_of_step(store, run, step.step, step.validate)
    everything = url_state.address("groups", run=run, **url_state.step_parameters(step.step, step.validate))
    note = components.link(f"See all {len(groups):,}", everything)
    return bool(groups) and components.section(
        "Groups", step_header.group_table(run, groups, slice(SHOWN_GROUPS)), note=note
    )


def _findings(store: Store, run: str, step: StepProgress) -> Content:
    found = findings_by_step(store, run, steps=[step.step], patience=PATIENCE)
    live.redraw_while(not found.is_final)
    groups = combine(found.rows)
    if not groups:
        return components.section("Findings", el("p.muted", "None in this step." if found.by_step else "Looking..."))
    note = components.link(f"See all {len(groups):,}", url_state.address("findings", run=run, step=step.step))
    return components.section("Findings", finding_list.summary(run, groups[:SHOWN_FINDINGS], step=step.step), note=note)
