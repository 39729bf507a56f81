"""Every rollout of a run, to filter and to open."""

import math

import streamlit as st

from rollscope.dashboard import text
from rollscope.dashboard.data import REFRESH_SECONDS, choose_run, current_store, explain_unreadable
from rollscope.queries.rollouts import FilterChoices, RolloutFilter, count_rollouts, filter_choices, list_rollouts

PAGE_SIZE = 50
SPLITS = {"training": False, "validation": True}


def show() -> None:
    _rollouts(choose_run(current_store()))


@st.fragment(run_every=REFRESH_SECONDS)
@explain_unreadable()
def _rollouts(run: str) -> None:
    store = current_store()
    where = _filters(filter_choices(store, run))
    count = count_rollouts(store, run, where)
    if not count:
        st.info("No rollout matches these filters." if where != RolloutFilter() else "No rollout has started yet.")
        return
    with st.container(horizontal=True, vertical_alignment="center", horizontal_alignment="distribute"):
        st.caption(f"{count:,} rollout{'s' * (count > 1)}, the newest first")
        page = st.pagination(math.ceil(count / PAGE_SIZE), key="page", bind="query-params")

    # A link names its rollout. A selected row would not: it is a position, and new rollouts move it.
    rows = [
        {
            "Open": text.replay_url(rollout.trajectory_id),
            "Step": rollout.step,
            "Split": "validation" if rollout.validate else "training",
            "Group": (rollout.group_id or "")[:8],
            "Sample": rollout.sample_index,
            "N": rollout.rollout_n,
            "Status": rollout.status,
            "End reason": rollout.end_reason,
            "Reward": rollout.reward,
            "Turns": rollout.turns,
            "Failed calls": rollout.failed_calls,
            "Compressions": rollout.compressions,
            "Seconds": rollout.seconds,
        }
        for rollout in list_rollouts(store, run, where, page=page - 1, page_size=PAGE_SIZE)
    ]
    columns = {
        "Open": st.column_config.LinkColumn(display_text="Replay"),
        "Reward": st.column_config.NumberColumn(format="%.3f"),
        "Seconds": st.column_config.NumberColumn(format="%.1f"),
    }
    st.dataframe(rows, hide_index=True, height="content", placeholder="", column_config=columns, key="rollouts")


def _filters(choices: FilterChoices) -> RolloutFilter:
    columns = iter(st.columns([2, 2, 2, 3, 3, 2, 2, 3], vertical_alignment="bottom"))

    def select(label: str, key: str, options: list[str]) -> str | None:
        return next(columns).selectbox(label, options, index=None, placeholder="Any", key=key, bind="query-params")

    def number(label: str, key: str) -> float | None:
        return next(columns).number_input(label, value=None, placeholder="Any", key=key, bind="query-params")

    step = select("Step", "step", [str(step) for step in choices.steps])
    return RolloutFilter(
        step=None if step is None else int(step),
        validate=SPLITS.get(select("Split", "split", list(SPLITS)) or ""),
        status=select("Status", "status", choices.statuses),
        end_reason=select("End reason", "end_reason", choices.end_reasons),
        call_status=select("Has a call that is", "call_status", choices.call_statuses),
        min_reward=number("Reward from", "min_reward"),
        max_reward=number("Reward up to", "max_reward"),
        compressed=next(columns).toggle("Compressed", key="compressed", bind="query-params"),
    )
