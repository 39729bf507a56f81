"""Finds the run, step or rollout that the address names. Where it names none: the last one seen, or else the newest."""

from typing import Any

import streamlit as st

from rollscope.dashboard import live, place, tree, words
from rollscope.dashboard.data import NothingToShow
from rollscope.dashboard.tree import Content, el
from rollscope.queries import Replay, Store, load_replay, overview
from rollscope.queries.by_step import newest_first
from rollscope.queries.overview import StepProgress
from rollscope.queries.replay import ids_starting_with
from rollscope.queries.rollouts import RolloutFilter, find_rollouts

_OF_ONE_RUN = ("step", "split", "group", "compare", "selected", "baseline")


def run(store: Store) -> str:
    live.redraw_on_change(lambda: len(store.runs))
    names, wanted = overview.run_names(store), place.text("run")
    if wanted is not None and wanted not in names:
        choices = [el("a", name, href=place.overview(name)) for name in sorted(names)]
        raise NothingToShow("There is no run of that name here.", el("code", wanted), el(".row", choices))
    chosen: str = wanted or next(name for name in (_seen().get("run"), names[0]) if name in names)
    _remember(chosen)
    if len(names) > 1:
        place.settle(run=chosen)
    return chosen


def run_box(store: Store, chosen: str) -> None:
    if len(store.runs) > 1:
        place.compact_select("Run", "run", sorted(store.runs), "", 260, default=chosen, resets=_OF_ONE_RUN)


def step_box(store: Store, run: str) -> int | None:
    place.compact_select("Step", "step", step_numbers(store, run), "Every step", 140)
    return place.integer("step")


def step_numbers(store: Store, run: str) -> list[str]:
    return [str(number) for number in newest_first(store.step_versions(run)) if number is not None]


def step(store: Store, run: str) -> StepProgress:
    if place.text("step") is None:
        if not (latest := overview.step_progress(store, run)):
            live.follow(store, run)
            raise not_started()
        place.settle(**place.step_parameters(*_seen().get("step") or (latest[-1].step, latest[-1].validate)))
    number, validate = place.integer("step"), place.text("split") == place.VALIDATION
    splits = overview.progress_of(store, run, [number])
    # A link that knows only the number also finds a step that is nothing but validation.
    for found in sorted(splits, key=lambda split: split.validate != validate):
        _remember(run, step=(found.step, found.validate))
        return found
    live.follow(store, run)
    back = el("a", "Go to the overview", href=place.overview(run))
    raise NothingToShow("This run has no such step.", "It will appear here if it starts.", back)


def rollout(store: Store) -> Replay:
    wanted = place.text("trajectory") or _seen().get("trajectory") or _newest_rollout(store)
    found = load_replay(store, wanted)
    if found is None and len(candidates := ids_starting_with(store, wanted)) == 1:
        found = load_replay(store, candidates[0])
    if found is None:
        for name in store.runs:
            live.follow(store, name)
        pick = el("a", "Pick one under Rollouts", href=place.address("rollouts"))
        raise NothingToShow("These runs hold no rollout with this id.", el("code", wanted), pick)
    place.settle(trajectory=found.trajectory_id)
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
    *above, (title, _) = [(run, place.overview(run)), *trail]
    stops = [el("a", name, href=address) for name, address in above]
    tree.draw("heading", el("nav.heading", stops, el("h1", title), aside, aria_label="You are here"))


def trail_to(rollout: Replay) -> list[tuple[str, str | None]]:
    where = rollout.run, rollout.step, rollout.validate
    trail: list[tuple[str, str | None]] = [(words.step_name(rollout.step, rollout.validate), place.step(*where))]
    if rollout.group_id is not None:
        trail.append((f"Group {words.short_id(rollout.group_id)}", place.group(*where, rollout.group_id)))
    return [*trail, (f"Rollout {words.short_id(rollout.trajectory_id)}", place.replay(rollout.trajectory_id))]


def _newest_rollout(store: Store) -> str:
    name = run(store)
    latest = next((step.step for step in reversed(overview.step_progress(store, name))), None)
    for newest in find_rollouts(store, name, RolloutFilter(step=latest), page_size=1).rollouts:
        return newest.trajectory_id
    live.follow(store, name)
    raise not_started()
