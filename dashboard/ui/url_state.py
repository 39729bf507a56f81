"""Every place has an address, and the address is all the state that a page has."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import streamlit as st

NO_STEP = "none"
VALIDATION = "validation"


def address(page: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value is not None}, quote_via=quote)
    return f"./{page}?{query}".removesuffix("?")


def here(page: str, /, **changes: object) -> str:
    return address(page, **st.query_params.to_dict() | changes)


def overview(run: str) -> str:
    return address("", run=run)


def step(run: str, number: int | None, validate: bool = False) -> str:
    return address("step", run=run, **step_parameters(number, validate))


def group(run: str, number: int | None, validate: bool, group_id: str) -> str:
    return address("groups", run=run, **step_parameters(number, validate), group=group_id)


def replay(trajectory_id: str, turn: int | None = None) -> str:
    return address("replay", trajectory=trajectory_id, turn=turn)


def tokens(trajectory_id: str, turn: int | None = None, sequence: int | None = None, token: int | None = None) -> str:
    return address("tokens", trajectory=trajectory_id, turn=turn, sequence=sequence, token=token)


def step_parameters(number: int | None, validate: bool) -> dict[str, str | None]:
    return {"step": NO_STEP if number is None else str(number), "split": VALIDATION if validate else None}


def text(name: str) -> str | None:
    return st.query_params.get(name) or None


def integer(name: str) -> int | None:
    digits = text(name) or ""
    return int(digits) if digits.removeprefix("-").isdecimal() and len(digits) < 19 else None


def settle(**parameters: str | None) -> None:
    """Write what a page chose by itself into the address, so that a reload leads to the same place."""
    changes = {name: value for name, value in parameters.items() if value is not None and text(name) != value}
    if changes:
        st.query_params.update(changes)


def select(
    label: str,
    name: str,
    options: Sequence[str],
    *,
    default: str | None = None,
    placeholder: str = "Any",
    resets: Sequence[str] = (),
    **more: Any,
) -> str | None:
    """A select box for one parameter. Without a default, it also takes a value that is not among the options yet."""
    value = text(name) or default
    if default is not None and value not in options:
        value = default
    listed = list(options)
    if value is not None and default is None:
        listed = ["", *options] if value in options else ["", value, *options]
    st.selectbox(
        label,
        listed,
        index=None if value is None else listed.index(value),
        format_func=lambda option: option or placeholder,
        placeholder=placeholder,
        **more,
        **_bound(name, resets),
    )
    return value


def compact_select(
    label: str, name: str, options: Sequence[str], placeholder: str, width: int, **more: Any
) -> str | None:
    """For a page's heading, where there is no room for a label."""
    return select(label, name, options, placeholder=placeholder, width=width, label_visibility="collapsed", **more)


def text_box(label: str, name: str, *, widget: Callable[..., Any] = st.text_input, **more: Any) -> str | None:
    widget(label, text(name) or "", **more, **_bound(name))
    return text(name)


def number_box(label: str, name: str) -> float | None:
    typed = text_box(label, name, placeholder="Any")
    with suppress(ValueError):
        if typed is None or math.isfinite(float(typed)):
            return None if typed is None else float(typed)
    st.caption(":red[Not a number]")
    return None


def toggle(label: str, name: str) -> bool:
    st.toggle(label, bool(text(name)), **_bound(name))
    return bool(text(name))


def _bound(name: str, resets: Sequence[str] = ()) -> dict[str, Any]:
    """Streamlit's own `bind` drops a value that is not an option yet, and clears parameters that pages share.

    Each value gets a widget of its own, whose default it is. A value that is set on a widget reaches the browser only
    once, and if a redraw overtakes it, the browser reports the default as the user's choice.
    """
    key = f"address-{name}-{hash(text(name) or '')}"

    def write() -> None:
        chosen = st.session_state[key]
        kept = {other: item for other, item in st.query_params.items() if other not in (name, "page", *resets)}
        st.query_params.from_dict(kept | {name: "yes" if chosen is True else chosen} if chosen else kept)

    return {"key": key, "on_change": write}
