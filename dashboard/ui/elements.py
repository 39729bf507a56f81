"""Pages are trees of elements, in which a string is always text.

Most of Streamlit's own elements read Markdown, which alters what a model wrote and fetches the images that it names.
So recorded text reaches a page only through here, or as the options of a select box and the cells of a dataframe.
A redraw changes only the elements that differ, which keeps the scroll position, the selection and what is unfolded.
"""

import functools
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any, NamedTuple, TypeAlias

import msgspec
import streamlit as st

_ASSETS = resources.files("rollscope.dashboard") / "assets"


class Element(NamedTuple):
    tag: str
    attributes: dict[str, str]
    children: list["Element | str"]


Content: TypeAlias = "Element | str | bool | Iterable[Content] | None"


def el(selector: str, /, *content: Content, **attributes: object) -> Element:
    """`el("a.muted", "text", href=url, data_turn=3)`. None and False are left out, as content and as attributes.

    The selector must never hold recorded text. An element with a `key` is kept when others come before it.
    """
    tag, *classes = selector.split(".")
    shown = {
        name.replace("_", "-"): "" if value is True else str(value)
        for name, value in attributes.items()
        if value is not None and value is not False
    }
    return Element(tag or "div", shown | {"class": " ".join(classes)} if classes else shown, _flatten(content))


def _flatten(content: Iterable[Content]) -> list[Element | str]:
    children: list[Element | str] = []
    for item in content:
        if item and isinstance(item, Element | str):
            children.append(item)
        elif item and not isinstance(item, bool):
            children += _flatten(item)
    return children


def draw(key: str, *content: Content) -> None:
    mount("tree", key, el(".rs", *content))


def mount(script: str, key: str, data: object = None) -> None:
    """Run assets/<script>.js here. It gets `data` as JSON text, in which NaN and the infinities are null."""
    _component(script)(key=key, data=msgspec.json.encode(data).decode())


def install() -> None:
    """Adds the stylesheets, and the scripts that every page needs."""
    stylesheets = sorted(file.name for file in _ASSETS.iterdir() if file.name.endswith(".css"))
    st.html(f"<style>{''.join(map(asset, stylesheets))}</style>")
    mount("links", "links")
    mount("charts", "charts")


@functools.cache
def asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


@functools.cache
def _component(script: str) -> Callable[..., Any]:
    return st.components.v2.component(f"rollscope_{script}", js=asset(f"{script}.js"), isolate_styles=False)
