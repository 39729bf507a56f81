"""The script that Streamlit runs for each page view."""

import streamlit as st

from rollscope.dashboard.data import explain_problems
from rollscope.dashboard.panels import live, navigation
from rollscope.dashboard.ui import elements
from rollscope.dashboard.views import explain, findings, groups, overview, replay, rollouts, sql, step, tokens, tools

# A Material icon as the page's icon would be fetched from Google.
st.set_page_config(page_title="rollscope", page_icon=elements.asset("icon.svg"), layout="wide")
pages = [
    st.Page(overview.show, title="Overview", default=True),
    st.Page(findings.show, title="Findings", url_path="findings"),
    st.Page(explain.show, title="Changes", url_path="explain"),
    st.Page(step.show, title="Step", url_path="step"),
    st.Page(tools.show, title="Tools", url_path="tools"),
    st.Page(rollouts.show, title="Rollouts", url_path="rollouts"),
    st.Page(groups.show, title="Groups", url_path="groups"),
    st.Page(replay.show, title="Replay", url_path="replay"),
    st.Page(tokens.show, title="Tokens", url_path="tokens"),
    st.Page(sql.show, title="SQL", url_path="sql"),
]
page = st.navigation(pages, position="hidden")
elements.install()
navigation.draw(page.url_path)
with live.page(), explain_problems():
    page.run()
