"""The store that all pages and browser tabs share, and the choice of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from rollscope.dashboard.server import DIRECTORY_VARIABLE
from rollscope.queries import QueryError, RunError, Store, overview

REFRESH_SECONDS = 1.0


@st.cache_resource(show_spinner="Opening the runs...")
def _open(directory: str) -> Store:
    return Store(directory)


def current_store() -> Store:
    store: Store = _open(os.environ[DIRECTORY_VARIABLE])
    store.refresh(max_age=REFRESH_SECONDS / 5)
    return store


@contextmanager
def explain_unreadable() -> Iterator[None]:
    """For a run that is moved, deleted or damaged while it is open. Also a decorator."""
    try:
        yield
    except (RunError, QueryError) as error:
        _open.clear()
        st.error("The runs cannot be read. Reload this page once that is put right.")
        st.text(str(error))


def choose_run(store: Store) -> str:
    """The choice is kept in the URL, and follows the user from page to page."""
    names = overview.run_names(store)
    wanted = st.query_params.get("run", st.session_state.get("run"))
    run: str = wanted if wanted in names else names[0]
    st.session_state["run"] = st.session_state["run_picker"] = run
    if len(names) == 1:
        st.text(run)
        return run

    def switch() -> None:
        st.query_params["run"] = st.session_state["run_picker"]

    st.query_params["run"] = run
    st.selectbox("Run", sorted(names), key="run_picker", on_change=switch, width=420, label_visibility="collapsed")
    return run
