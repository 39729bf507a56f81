"""Puts recorded text on a page.

Most Streamlit elements read Markdown, which alters text and fetches images. Recorded text may go only to `st.text`,
`st.code`, `st.json` and dataframe cells. Labels get our own words and numbers.
"""

from urllib.parse import quote

import streamlit as st

SCROLL_AFTER_LINES = 18
SCROLL_HEIGHT = 400

_STATUS_COLOURS = {
    "ok": "green",
    "running": "blue",
    "error": "red",
    "timeout": "red",
    "lost": "red",
    "malformed": "orange",
    "unknown_tool": "orange",
    "dropped": "orange",
    "cancelled": "gray",
}


def verbatim(text: str) -> None:
    """Long text scrolls inside its box, and is never cut."""
    is_long = text.count("\n") + len(text) // 80 > SCROLL_AFTER_LINES
    # `st.code` drops one newline from each end, and here those are tokens that the model saw.
    st.code(f"\n{text}\n", language=None, wrap_lines=True, height=SCROLL_HEIGHT if is_long else "content")


def raw_metadata(label: str, json_text: str | None) -> None:
    if json_text not in (None, "{}"):
        with st.expander(label):
            st.json(json_text, expanded=2)


def failure(error: str | None, traceback: str | None = None) -> None:
    if error:
        st.caption(":red[Error]")
        verbatim(error)
    if traceback:
        with st.expander("Traceback"):
            verbatim(traceback)


def status_badge(status: str) -> str:
    """Markdown. A status that is not one of ours is not repeated."""
    colour = _STATUS_COLOURS.get(status)
    return f":{colour}-badge[{status.replace('_', ' ')}]" if colour else ":gray-badge[other]"


def replay_url(trajectory_id: str, turn: int | None = None) -> str:
    return f"replay?trajectory={quote(trajectory_id, safe='')}" + (f"&turn={turn}" if turn else "")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def step_name(step: int | None, validate: bool = False) -> str:
    if step is None:
        return "Validation" if validate else "No step"
    return f"Validation at step {step}" if validate else f"Step {step}"
