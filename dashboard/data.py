"""The store that all pages and browser tabs share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from rollscope.dashboard import parts, tree
from rollscope.dashboard.server import DIRECTORY_VARIABLE
from rollscope.queries import QueryError, RunError, Store

FRESH_SECONDS = 0.2
MEMORY_LIMIT = "400MB"
# How long a page waits for an answer that needs the whole run, before it shows the part that is known.
PATIENCE = 0.3


class NothingToShow(Exception):
    """Ends a page early, with a headline and what to do about it."""


@st.cache_resource(show_spinner="Opening the runs...")
def _open(directory: str) -> Store:
    return Store(directory, memory_limit=MEMORY_LIMIT)


def current_store() -> Store:
    store: Store = _open(os.environ[DIRECTORY_VARIABLE])
    store.refresh(max_age=FRESH_SECONDS)
    return store


@contextmanager
def explain_problems() -> Iterator[None]:
    """For a stale link, an empty run, and a run that is moved, deleted or damaged while it is open."""
    try:
        yield
    except NothingToShow as nothing:
        tree.draw("nothing", parts.empty(*nothing.args))
    except (RunError, QueryError) as error:
        _open.clear()
        advice = "Reload this page once that is put right."
        tree.draw("unreadable", parts.notice("error", "The runs cannot be read.", advice, parts.text(str(error))))
