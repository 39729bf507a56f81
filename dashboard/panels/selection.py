"""Finds the run, step or rollout that the address names. Where it names none: the last one seen, or else the newest."""

from typing import Any

import streamlit as st

from rollscope.dashboard.data import NothingToShow
from rollscope.dashboard.panels import live
from rollscope.dashboard.ui import elements, formatting, url_state
from rollscope.dashboard.ui.elements import Content, el
from rollscope.queries import Replay, Store, load_replay
from rollscope.queries.conversation.replay import ids_starting_with
from rollscope.queries.reports import overview
from rollscope.queries.reports.overview import StepProgress
from rollscope.queries.reports.rollouts import RolloutFilter, find_rollouts
from rollscope.queries.store.step_cache import newest_first

_OF_ONE_RUN = ("step", "split", "group", "compare", "selected", "baseline")


def run(store: Store) -> str:
    live.redraw_on_change(lambda: len(store.runs))
    names, wanted = overview.run_names(store), url_state.text("run")
    if wanted is not None and wanted not in names:
        choices = [el("a", name, href=url_state.overview(name)) for name in sorted(names)]
        raise NothingToShow("There is no run of that name here.", el("code", wanted), el(".row", choices))
    chosen: str = wanted or next(name for name in (_seen().get("run"), names[0]) if name in names)
    _remember(chosen)
    if len(names) > 1:
        url_state.settle(run=chosen)
    return chosen


def run_box(store: Store, chosen: str) -> None:
    if len(store.runs) > 1:
        url_state.compact_select("Run", "run", sorted(store.runs), "", 260, default=chosen, resets=_OF_ONE_RUN)


def step_box(store: Store, run: str) -> int | None:
    url_state.compact_select("Step", "step", step_numbers(store, run), "Every step", 140)
    return url_state.integer("step")


def step_numbers(store: Store, run: str) -> list[str]:
    return [str(number) for number in newest_first(store.step_versions(run)) if number is not None]


def step(store: Store, run: str) -> StepProgress:
    if url_state.text("step") is None:
        if not (latest := overview.step_progress(store, run)):
            live.follow(store, run)
            raise not_started()
        url_state.settle(**url_state.step_parameters(*_seen().get("step") or (latest[-1].step, latest[-1].validate)))
    number, validate = url_state.integer("step"), url_state.text("split") == url_state.VALIDATION
    splits = overview.progress_of(store, run, [number])
    # A link that knows only the number also finds a step that is nothing but validation.
    for found in sorted(splits, key=lambda split: split.validate != validate):
        _remember(run, step=(found.step, found.validate))
        return found
    live.follow(store, run)
    back = el("a", "Go to the overview", href=url_state.overview(run))
    raise NothingToShow("This run has no such step.", "It will appear here if it starts.", back)


def rollout(store: Store) -> Replay:
    wanted = url_state.text("trajectory") or _seen().get("trajectory") or _newest_rollout(store)
    found = load_replay(store, wanted)
    if found is None and len(candidates := ids_starting_with(store, wanted)) == 1:
        found = load_replay(store, candidates[0])
    if found is None:
        for name in store.runs:
            live.follow(store, name)
        pick = el("a", "Pick one under Rollouts", href=url_state.address("rollouts"))
        raise NothingToShow("These runs hold no rollout with this id.", el("code", wanted), pick)
    url_state.settle(trajectory=found.trajectory_id)
    _remember(found.run, step=(found.step, found.validate), trajectory=found.trajectory_id)
    return found


def _seen() -> dict[str, Any]:
    seen: dict[str, Any] = st.session_state.setdefault("last_seen", {})
    return seen


def _remember(run: str, **places: object) -> None:
    if _seen().get("run") != run:
        _seen().clear()
    _seen().update(run=run, **places)


def not_started() -> NothingToShow:
    return NothingToShow("No rollout has started yet.", "This page updates by itself.")


def heading(run: str, *trail: tuple[str, str | None], aside: Content = None) -> None:
    """The way from the run to this page, as a title and an address for each stop. The last is the page itself."""
    *above, (title, _) = [(run, url_state.overview(run)), *trail]
    stops = [el("a", name, href=address) for name, address in above]
    elements.draw("heading", el("nav.heading", stops, el("h1", title), aside, aria_label="You are here"))


def trail_to(rollout: Replay) -> list[tuple[str, str | None]]:
    where = rollout.run, rollout.step, rollout.validate
    trail: list[tuple[str, str | None]] = [
        (formatting.step_name(rollout.step, rollout.validate), url_state.step(*where))
    ]
    if rollout.group_id is not None:
        trail.append((f"Group {formatting.short_id(rollout.group_id)}", url_state.group(*where, rollout.group_id)))
    return [*trail, (f"Rollout {formatting.short_id(rollout.trajectory_id)}", url_state.replay(rollout.trajectory_id))]


def _newest_rollout(store: Store) -> str:
    name = run(store)
    latest = next((step.step for step in reversed(overview.step_progress(store, name))), None)
    for newest in find_rollouts(store, name, RolloutFilter(step=latest), page_size=1).rollouts:
        return newest.trajectory_id
    live.follow(store, name)
    raise not_started()
