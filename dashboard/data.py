"""The store that all pages and browser tabs share."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollscope.dashboard.ui import components, elements
from rollscope.queries import QueryError, RunError, Store, load_replay
from rollscope.queries.checks.summary import findings_by_step
from rollscope.queries.console.sandbox import schema
from rollscope.queries.reports import overview
from rollscope.queries.reports.rollouts import RolloutFilter, find_rollouts

DIRECTORY_VARIABLE = "ROLLSCOPE_UI_DIR"
FRESH_SECONDS = 0.2
MEMORY_LIMIT = "400MB"
# How long a page waits for the first part of an answer that needs the whole run: for a detail, and for its subject.
PATIENCE = 0.2
LONG_PATIENCE = 2.0


class NothingToShow(Exception):
    """Ends a page early, with a headline and what to do about it."""


_opening = threading.Lock()


@functools.cache
def _open() -> Store:
    return Store(os.environ[DIRECTORY_VARIABLE], memory_limit=MEMORY_LIMIT, may_be_empty=True)


def current_store() -> Store:
    with _opening:
        store = _open()
    store.refresh(max_age=FRESH_SECONDS)
    return store


def warm_up() -> None:
    """Runs the first page's slow queries while the user is still opening a browser."""
    with suppress(RunError, QueryError):  # That page will say what is wrong.
        store = current_store()
        schema(store)
        if not store.runs:
            return
        run = overview.run_names(store)[0]
        for newest in find_rollouts(store, run, RolloutFilter(), page_size=1, patience=LONG_PATIENCE).rollouts:
            load_replay(store, newest.trajectory_id)  # for the tokenizer
        overview.curves_so_far(store, run, LONG_PATIENCE)
        findings_by_step(store, run, patience=0)


@contextmanager
def explain_problems() -> Iterator[None]:
    """For a stale link, an empty run, and a folder that can no longer be read."""
    try:
        yield
    except NothingToShow as nothing:
        elements.draw("nothing", components.empty(*nothing.args))
    except (RunError, QueryError) as error:
        _open.cache_clear()
        advice = "Reload this page once that is put right."
        elements.draw(
            "unreadable", components.notice("error", "The runs cannot be read.", advice, components.text(str(error)))
        )
