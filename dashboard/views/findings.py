"""What is worth a look in a run: a summary, and the single findings of one kind."""

import streamlit as st

from rollscope.dashboard.data import LONG_PATIENCE, NothingToShow, current_store
from rollscope.dashboard.panels import charts, finding_list, live, selection
from rollscope.dashboard.ui import components, elements, formatting, url_state
from rollscope.dashboard.ui.elements import Element, el
from rollscope.queries import Store
from rollscope.queries.checks.findings import SEVERITIES, Finding, FindingGroup
from rollscope.queries.checks.summary import combine, findings_by_step, latest_findings
from rollscope.queries.store.step_cache import Answers

SHOWN_GROUPS = 100
PAGE_SIZE = 50
_COLOURS = dict(zip(SEVERITIES, (charts.RED, charts.AMBER, charts.BLUE), strict=True))


def show() -> None:
    store = current_store()
    run = selection.run(store)
    live.follow(store, run)
    step = url_state.integer("step")
    found = findings_by_step(store, run, steps=None if step is None else [step], patience=LONG_PATIENCE)
    live.redraw_while(not found.is_final)
    with st.container(horizontal=True, vertical_alignment="center"):
        selection.heading(run, ("Findings", None))
        kind = url_state.compact_select("Kind", "kind", sorted({group.kind for group in found.rows}), "Every kind", 220)
        selection.step_box(store, run)
        selection.run_box(store, run)

    groups = combine(group for group in found.rows if kind in (None, group.kind))
    reading = components.progress_note(len(found.by_step), found.total_steps)
    if not groups:
        raise NothingToShow(
            "Nothing found so far." if reading else "Nothing found.",
            reading or "No check found anything in what is on record.",
        )
    left_out = len(groups) > SHOWN_GROUPS and f"The first {SHOWN_GROUPS} of {len(groups):,} causes"
    summary = finding_list.summary(run, groups[:SHOWN_GROUPS], step=step, with_advice=True)
    elements.draw("findings", el(".row.muted", reading, left_out), summary)
    if step is None:
        charts.grid([_by_step(run, found, kind)], columns=1)
    if kind is not None:
        elements.draw("each-finding", _each(store, run, kind, groups))


def _by_step(run: str, found: Answers[FindingGroup], kind: str | None) -> charts.Chart:
    def line(severity: str) -> charts.Series:
        counts = tuple(
            sum(g.count for g in found.by_step[step] if g.severity == severity and kind in (None, g.kind))
            for step in steps
        )
        return charts.Series(
            severity, _COLOURS[severity], steps, counts, tuple(url_state.step(run, step) for step in steps)
        )

    steps = tuple(sorted(step for step in found.by_step if step is not None))
    lines = tuple(each for each in map(line, SEVERITIES) if any(each.values))
    return charts.Chart("Findings by step", lines, is_stacked=True)


def _each(store: Store, run: str, kind: str, groups: list[FindingGroup]) -> Element:
    def row(finding: Finding) -> Element:
        address = finding_list.address_of(finding)
        subject = finding.trajectory_id or finding.group_id
        return components.row(
            formatting.MISSING
            if finding.step is None
            else components.link(str(finding.step), url_state.step(run, finding.step)),
            subject and el("a.mono", formatting.short_id(subject), href=address),
            formatting.number(finding.turn),
            formatting.number(finding.token),
            el(".wide", finding.detail),
            data_href=address,
        )

    count = sum(group.count for group in groups)
    page = components.page_number(count, PAGE_SIZE)
    findings = latest_findings(store, run, groups, offset=page * PAGE_SIZE, limit=PAGE_SIZE)
    table = components.table([">Step", "Where", ">Turn", ">Token", "Detail"], map(row, findings))
    rollouts = components.link(
        "Their rollouts", url_state.address("rollouts", run=run, finding=kind, step=url_state.integer("step"))
    )
    return components.section(
        "Each of them", table, note=el("span.row", rollouts, components.pager("findings", page, count, PAGE_SIZE))
    )
