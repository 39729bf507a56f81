"""The script that Streamlit runs for each page view."""

import streamlit as st

from rollscope.dashboard import banner
from rollscope.dashboard.data import explain_unreadable
from rollscope.dashboard.views import live, replay, rollouts

st.set_page_config(
    page_title="rollscope", page_icon="🔭", layout="wide"
)  # A Material icon here is fetched from Google.
pages = [
    st.Page(live.show, title="Live", default=True),
    st.Page(rollouts.show, title="Rollouts", url_path="rollouts"),
    st.Page(replay.show, title="Replay", url_path="replay"),
]
st.html("<style>.stMainBlockContainer { padding: 4.5rem 2.5rem 3rem; }</style>")
page = st.navigation(pages, position="top")
with explain_unreadable():
    banner.show()
    page.run()
