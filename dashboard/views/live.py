"""Is the run healthy now, and how is it going?"""

import streamlit as st

from rollscope.dashboard import charts, text
from rollscope.dashboard.data import REFRESH_SECONDS, choose_run, current_store, explain_unreadable
from rollscope.queries import OpenCall, Problem, overview
from rollscope.queries.stuck import problems_among, running_calls

SHOWN_PROBLEMS = 5
SHOWN_RUNNING_CALLS = 200


def show() -> None:
    run = choose_run(current_store())
    _health(run)
    _curves(run)


@st.fragment(run_every=REFRESH_SECONDS)
@explain_unreadable()
def _health(run: str) -> None:
    store = current_store()
    calls, totals = running_calls(store, run=run), overview.totals(store, run)

    with st.container():
        if found := problems_among(store, calls):
            for problem in found[:SHOWN_PROBLEMS]:
                _problem(problem)
        elif totals.live_writers:
            st.success("Recording. No call is stuck.", icon=":material/check_circle:")
        elif totals.rollouts:
            st.info("Nothing is recording to this run now.", icon=":material/stop_circle:")
        else:
            st.info("Waiting for the first rollout. This page updates by itself.", icon=":material/schedule:")
        if losses := overview.losses(store, run):
            st.warning("The recorder lost something, so this run is incomplete.", icon=":material/warning:")
            st.text("\n".join(f"{loss.count:,} x {loss.reason}" for loss in losses))

    counts = {
        "Rollouts": totals.rollouts,
        "Turns": totals.turns,
        "Tool calls": totals.tool_calls,
        "Failed tool calls": totals.failed_calls,
        "Compressions": totals.compressions,
    }
    for column, (label, count) in zip(st.columns(len(counts)), counts.items(), strict=True):
        column.metric(label, f"{count:,}")
    with st.container():
        for step in overview.step_progress(store, run):
            label = (
                f"**{text.step_name(step.step, step.validate)}**: {step.finished} of {step.expected} rollouts finished"
            )
            st.progress(step.finished / step.expected, label + f", {step.failed} failed" * bool(step.failed))
    with st.container():
        if calls:
            _running_calls(calls)


def _problem(problem: Problem) -> None:
    call = problem.calls[0]
    with st.container(border=True, key=f"stuck-{call.run}-{call.span_id}", gap="xsmall"):
        link = f"[Replay the oldest]({text.replay_url(call.trajectory_id, call.turn)})"
        st.markdown(f"**{problem.explanation}** {link}")
        st.text("\n".join([problem.headline, *problem.details]))
        if call.stack:
            with st.expander("The whole stack"):
                text.verbatim("\n".join(call.stack))


def _running_calls(calls: list[OpenCall]) -> None:
    st.caption(f"{len(calls):,} running now, the oldest first")
    rows = [
        {
            "Rollout": text.replay_url(call.trajectory_id, call.turn),
            "Age (s)": round(call.age_seconds, 1),
            "State": call.state,
            "Kind": call.kind,
            "Name": call.name,
            "Arguments": call.arguments or "",
            "Step": call.step,
            "Host": call.host,
        }
        for call in calls[:SHOWN_RUNNING_CALLS]
    ]
    link = st.column_config.LinkColumn(display_text="Replay", width="small")
    st.dataframe(rows, hide_index=True, height=min(len(rows) + 1, 6) * 35 + 3, column_config={"Rollout": link})


@st.fragment(run_every=2 * REFRESH_SECONDS)
@explain_unreadable()
def _curves(run: str) -> None:
    if points := overview.step_curves(current_store(), run):
        for column, field in zip([*st.columns(2), *st.columns(3)], charts.CURVES, strict=True):
            column.plotly_chart(charts.step_curve(points, field), key=field, config={"displayModeBar": False})
