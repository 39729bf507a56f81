"""The alarm at the top of every page, for all runs."""

from urllib.parse import quote

import streamlit as st

from rollscope.dashboard.data import REFRESH_SECONDS, current_store, explain_unreadable
from rollscope.queries import stuck_calls


@st.fragment(run_every=REFRESH_SECONDS)
@explain_unreadable()
def show() -> None:
    if calls := stuck_calls(current_store()):
        link = f"[See why](./?run={quote(calls[0].run, safe='')})"
        summary = (
            f"**{len(calls):,} stuck call{'s' * (len(calls) > 1)}**, open for up to {calls[0].age_seconds:,.0f} s."
        )
        st.error(f"{summary} {link}", icon=":material/hourglass_bottom:")
