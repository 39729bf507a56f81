"""Is the run healthy now, and how is it going?"""

import itertools
from operator import attrgetter

import streamlit as st

from rollscope.dashboard.data import LONG_PATIENCE, PATIENCE, current_store
from rollscope.dashboard.panels import charts, finding_list, live, selection
from rollscope.dashboard.panels.charts import Chart
from rollscope.dashboard.ui import components, elements, formatting, url_state
from rollscope.dashboard.ui.elements import Content, Element, el
from rollscope.queries import OpenCall, Problem, Store
from rollscope.queries.checks.summary import combine, findings_by_step
from rollscope.queries.reports import overview
from rollscope.queries.reports.overview import StepPoint, StepProgress
from rollscope.queries.reports.stuck import problems_among, running_calls

SHOWN_PROBLEMS = 5
SHOWN_FINDINGS = 4
SHOWN_RUNNING_CALLS = 100
SHOWN_COMPONENTS = 8
TOTALS = {
    "rollouts": "Rollouts",
    "turns": "Turns",
    "tool_calls": "Tool calls",
    "failed_calls": "Failed calls",
    "compressions": "Compressions",
}
CURVES = {
    "reward": ("Mean reward", ""),
    "turns": ("Turns per rollout", ""),
    "output_tokens": ("Generated tokens per rollout", ""),
    "failed_call_share": ("Failed tool calls", "%"),
    "compressions": ("Compressions per rollout", ""),
    "longest_context": ("Peak context tokens per rollout", ""),
    "seconds": ("Time for a step's rollouts", "s"),
}
_END_COLOURS = {
    "answered": charts.BLUE,
    "env_done": charts.GREEN,
    "error": charts.RED,
    "max_turns": charts.AMBER,
    "response_length": charts.VIOLET,
}


def show() -> None:
    store = current_store()
    run = selection.run(store)
    live.follow(store, run)
    live.redraw_on_change(lambda: overview.is_recording(store, run))
    live.redraw_on_change(lambda: store.runs[run].losses())
    with st.container(horizontal=True, vertical_alignment="center"):
        selection.heading(run)
        selection.run_box(store, run)
        other = _other_run(store, run)
    elements.draw("health", _health(store, run))
    findings = st.container()  # They can take longest, so they are filled in last.
    _curves(store, run, other)
    with findings:
        elements.draw("top-findings", _findings(store, run))


def _other_run(store: Store, run: str) -> str | None:
    if not (others := sorted(store.runs.keys() - {run})):
        return None
    other = url_state.compact_select("Overlay", "compare", others, "Overlay another run", 260)
    return other if other in others else None


def _health(store: Store, run: str) -> Content:
    calls, totals = running_calls(store, run=run), overview.totals(store, run, patience=PATIENCE)
    live.redraw_while(bool(calls) or not totals.is_final)
    if problems := problems_among(store, calls):
        state: Content = [_problem(problem) for problem in problems[:SHOWN_PROBLEMS]]
    elif overview.is_recording(store, run):
        state = components.notice("good", "Recording.", "No call is stuck.")
    elif totals.total_steps:
        state = components.notice("quiet", "Nothing is recording to this run now.")
    else:
        state = components.notice("quiet", "Waiting for the first rollout.", "This page updates by itself.")
    losses = [el("", f"{loss.count:,} x {loss.reason}") for loss in overview.losses(store, run)]
    so_far = "+" * (len(totals.by_step) < totals.total_steps)
    counts = {name: f"{sum(map(attrgetter(field), totals.rows)):,}{so_far}" for field, name in TOTALS.items()}
    return [
        el(
            ".stack",
            state,
            losses and components.notice("warning", "The recorder lost something.", el(".advice", losses)),
        ),
        el(
            ".health",
            el(".card", components.figures(counts)),
            el(".card", [_progress(run, step) for step in overview.step_progress(store, run)], _running(calls)),
        ),
    ]


def _problem(problem: Problem) -> Element:
    call = problem.calls[0]
    return el(
        ".card.stuck",
        el(
            ".row",
            el("strong", problem.headline),
            components.link("Replay the oldest", url_state.replay(call.trajectory_id, call.turn)),
        ),
        el("", problem.explanation),
        el("pre", "\n".join(problem.details)),
        call.stack and components.details("The whole stack", el("pre.raw", "\n".join(call.stack))),
        key=repr(problem.key),
    )


def _progress(run: str, step: StepProgress) -> Element:
    name = components.link(
        el("strong", formatting.step_name(step.step, step.validate)), url_state.step(run, step.step, step.validate)
    )
    done = f"{step.finished:,} of {step.expected:,} rollouts finished" + f", {step.failed:,} failed" * bool(step.failed)
    return el(".progress", el(".row", name, el("span.muted", done)), components.meter(step.finished / step.expected))


def _running(calls: list[OpenCall]) -> Element | None:
    rows = [
        components.row(
            components.link(call.name, url_state.replay(call.trajectory_id, call.turn)),
            components.badge(call.state, "error" if call.state == "stuck" else None),
            el(".clipped.mono", (call.arguments or "")[:200]),
            formatting.duration(call.age_seconds),
            key=call.span_id,
        )
        for call in calls[:SHOWN_RUNNING_CALLS]
    ]
    summary = el("summary", f"{formatting.count(len(calls), 'call')} running now")
    table = el(".scrolls", components.table(["Call", "State", "Arguments", ">Age"], rows))
    return el("details", summary, table, hidden=not calls)  # Hidden, not absent, so that it stays open between calls.


def _findings(store: Store, run: str) -> Content:
    found = findings_by_step(store, run, patience=PATIENCE)
    live.redraw_while(not found.is_final)
    groups, reading = combine(found.rows), components.progress_note(len(found.by_step), found.total_steps)
    worst = combine({group.kind: group for group in reversed(groups)}.values())  # one of each kind
    everything = bool(groups) and components.link(f"See all {len(groups):,}", url_state.address("findings", run=run))
    body = finding_list.summary(run, worst[:SHOWN_FINDINGS]) if groups else not reading and el("p.muted", "None.")
    return found.total_steps > 0 and components.section("Findings", body, note=el("span.row", reading, everything))


def _curves(store: Store, run: str, other: str | None) -> None:
    points = {name: _finished_points(store, name) for name in filter(None, [run, other])}
    if other is not None:
        live.follow(store, other)
    if not any(points.values()):
        return
    hint = "Finished steps, with validation dotted. Click a point to open its step. Drag to zoom."
    elements.draw("curves", components.section("By step", note=hint))

    def curve(field: str, title: str, unit: str) -> Chart:
        lines = [
            line
            for (name, own), colour in zip(points.items(), (charts.BLUE, charts.VIOLET), strict=False)
            for line in charts.series(name, name.rpartition("/")[2] if other else "", colour, own, attrgetter(field))
        ]
        return Chart(title, tuple(lines), unit)

    reward, *rest = [curve(field, *described) for field, described in CURVES.items()]
    charts.grid([reward, _components(store, run), _end_reasons(run, points[run]), *rest])


def _finished_points(store: Store, run: str) -> list[StepPoint]:
    unfinished, curves = overview.unfinished_steps(store, run), overview.curves_so_far(store, run, LONG_PATIENCE)
    live.redraw_while(not curves.is_final)
    return [point for point in curves.rows if (point.step, point.validate) not in unfinished]


def _components(store: Store, run: str) -> Chart:
    found, unfinished = overview.reward_components(store, run, patience=PATIENCE), overview.unfinished_steps(store, run)
    live.redraw_while(not found.is_final)
    points = [point for point in found.rows if (point.step, point.validate) not in unfinished]
    names = sorted({point.name for point in points})[:SHOWN_COMPONENTS]
    lines = [
        line
        for name, colour in zip(names, charts.PALETTE, strict=False)
        for line in charts.series(run, name, colour, [p for p in points if p.name == name], attrgetter("mean"))
    ]
    return Chart("Reward components", tuple(lines))


def _end_reasons(run: str, points: list[StepPoint]) -> Chart:
    training = [point for point in points if not point.validate]
    spare = itertools.cycle(colour for colour in charts.PALETTE if colour not in _END_COLOURS.values())

    def share_of(reason: str) -> list[charts.Series]:
        colour = _END_COLOURS.get(reason) or next(spare)
        return charts.series(
            run, formatting.label(reason), colour, training, lambda p: p.end_reasons.get(reason, 0) / p.rollouts
        )

    reasons = sorted({reason for point in training for reason in point.end_reasons})
    lines = tuple(line for reason in reasons for line in share_of(reason))
    return Chart("How training rollouts ended", lines, "%", is_stacked=True)
