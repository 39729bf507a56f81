"""Every rollout of a run, to filter, search and open."""

import functools
from dataclasses import replace

import streamlit as st

from rollscope.dashboard.data import LONG_PATIENCE, PATIENCE, NothingToShow
from rollscope.dashboard.panels import lanes, live, selection, text_search
from rollscope.dashboard.ui import components, elements, formatting, markup, url_state
from rollscope.dashboard.ui.elements import Element, el
from rollscope.queries import Store, load_replay
from rollscope.queries.checks.summary import finding_kinds
from rollscope.queries.conversation.messages import split_messages
from rollscope.queries.conversation.search import Hit
from rollscope.queries.reports.metadata import MetadataError, find_keys
from rollscope.queries.reports.rollouts import (
    CALL_STATUSES,
    ORDERS,
    STATUSES,
    Rollout,
    RolloutFilter,
    RolloutPage,
    filter_choices,
    find_rollouts,
)
from rollscope.queries.reports.timeline import Activity

PAGE_SIZE = 50
SPLITS = {"training": False, url_state.VALIDATION: True}
COLUMNS = ("Rollout", ">Step", "Group", "Status", "End", ">Reward", ">Advantage", ">Turns", ">Tokens", ">Took", "")
_MORE_FILTERS = ("split", "min_reward", "max_reward", "call_status", "compressed", "key")


def show() -> None:
    store, run = selection.store_and_run()
    live.follow(store, run)
    selection.header(store, run, ("Rollouts", None))
    where, order = _filters(store, run)
    page = components.page_number()
    find = functools.partial(find_rollouts, store, run, where, order=order, page_size=PAGE_SIZE, patience=LONG_PATIENCE)
    try:
        found = find(page=page)
        if found.is_final and page > (last := components.page_number(found.count, PAGE_SIZE)):
            page, found = last, find(page=last)
    except MetadataError as error:
        raise NothingToShow("That filter cannot be used.", str(error)) from None
    live.redraw_while(not found.is_final)
    if not found.count and found.is_final:
        clear = components.link("Clear the filters", url_state.address("rollouts", run=run))
        raise selection.not_started() if where == RolloutFilter() else NothingToShow("No rollout matches.", clear)

    rows = [
        row for rollout in found.rollouts for row in _rows(run, rollout, found.hits.get(rollout.trajectory_id), where)
    ]
    has_more = found.steps_read < found.total_steps
    pager = components.pager("rollouts", page, found.count, PAGE_SIZE, has_more=has_more)
    elements.draw(
        "rollouts",
        el(".row.spread", el("span.muted", _count(found)), _delay_filter(where), pager),
        el(".with-preview", components.table(COLUMNS, rows), _preview(store)),
    )


def _delay_filter(where: RolloutFilter) -> Element | None:
    if where.delayed_by is None:
        return None
    label = f"Held up by {lanes.name_of(Activity(*where.delayed_by.split(':', 1)))} \N{MULTIPLICATION SIGN}"
    return el(
        "a.button", label, href=url_state.here("rollouts", delayed_by=None, page=None), title="Remove this filter"
    )


def _count(found: RolloutPage) -> str:
    count = formatting.count(found.count, "rollout")
    if found.steps_read == found.total_steps:
        return f"{count}. Click a row for a preview, or an id for the replay."
    state = "Later pages search on." if found.is_final else "Reading on..."
    return f"{count} in the newest {found.steps_read:,} of {found.total_steps:,} steps. {state}"


def _filters(store: Store, run: str) -> tuple[RolloutFilter, str]:
    choices = filter_choices(store, run, patience=PATIENCE)
    live.redraw_while(not choices.is_final)
    columns = st.columns([5, 2, 2, 3, 3, 3, 3, 2.4], vertical_alignment="bottom", gap="xsmall")
    with columns[0]:
        text = url_state.text_box("Search", "text", placeholder="Prompts, replies, calls, results, errors")
    with columns[1]:
        url_state.select("Step", "step", selection.step_numbers(store, run))
    with columns[2]:
        status = url_state.select("Status", "status", STATUSES)
    with columns[3]:
        end_reason = url_state.select(
            "End reason", "end_reason", sorted({c.value for c in choices.rows if c.filter == "end_reason"})
        )
    with columns[4]:
        tool = url_state.select("Tool", "tool", sorted({c.value for c in choices.rows if c.filter == "tool"}))
    with columns[5]:
        finding = url_state.select("Finding", "finding", finding_kinds(store, run), accept_new_options=True)
    with columns[6]:
        order = url_state.select("Order", "order", ORDERS, default=ORDERS[0])
    with columns[7]:
        in_use = any(map(url_state.text, _MORE_FILTERS))
        is_open = st.toggle("More", value=in_use, disabled=in_use, help="Reward, split, call status, metadata")
    where = RolloutFilter(
        selection.step_filter(store, run), None, status, end_reason, tool=tool, finding=finding, text=text
    )
    where = replace(where, delayed_by=url_state.text("delayed_by"))
    return _more_filters(store, run, where) if is_open or in_use else where, order or ORDERS[0]


def _more_filters(store: Store, run: str, where: RolloutFilter) -> RolloutFilter:
    keys = find_keys(store, run, patience=PATIENCE)
    live.redraw_while(not keys.is_final)
    names = {key.name for key in keys.rows if where.tool is None or key.tool in (None, where.tool)}
    columns = st.columns([5, 3, 2.5, 2.5, 2.5, 2.5, 3, 2.4], vertical_alignment="bottom", gap="xsmall")
    with columns[0]:
        key = url_state.select("Metadata key", "key", sorted(names), accept_new_options=True)
    with columns[1]:
        condition = url_state.text_box("Its value", "value", placeholder="> 3, = text, ~ part", disabled=key is None)
    with columns[2]:
        lowest = url_state.number_box("Reward from", "min_reward")
    with columns[3]:
        highest = url_state.number_box("Reward up to", "max_reward")
    with columns[4]:
        split = url_state.select("Split", "split", list(SPLITS))
    with columns[5]:
        call_status = url_state.select("Call status", "call_status", CALL_STATUSES)
    with columns[6]:
        compressed = url_state.toggle("Compressed", "compressed")
    return replace(
        where,
        validate=SPLITS.get(split or ""),
        min_reward=lowest,
        max_reward=highest,
        call_status=call_status,
        compressed=compressed,
        key=key,
        condition=condition or "",
    )


def _rows(run: str, rollout: Rollout, hit: Hit | None, where: RolloutFilter) -> list[Element]:
    name, scope = rollout.trajectory_id, (run, rollout.step, rollout.validate)
    is_selected, replay = (
        name == url_state.text("selected"),
        url_state.replay(name, hit.turn if hit else None, where.text),
    )
    marks = [
        rollout.validate and components.badge("validation", "info"),
        rollout.failed_calls > 0 and components.badge(formatting.count(rollout.failed_calls, "failed call"), "error"),
        rollout.compressions > 0
        and components.badge(formatting.count(rollout.compressions, "compression"), "compression"),
        rollout.pruned and components.badge("pruned"),
    ]
    row = components.row(
        el("a.mono", formatting.short_id(name), href=replay),
        formatting.MISSING if rollout.step is None else components.link(str(rollout.step), url_state.step(*scope)),
        rollout.group_id
        and el("a.mono", formatting.short_id(rollout.group_id), href=url_state.group(*scope, rollout.group_id)),
        components.badge(rollout.status),
        el("span.nowrap", formatting.label(rollout.end_reason or "")),
        formatting.number(rollout.reward),
        formatting.number(rollout.advantage, signed=True),
        f"{rollout.turns:,}",
        formatting.number(rollout.output_tokens),
        formatting.duration(rollout.seconds),
        el(".row", marks),
        data_href=url_state.here("rollouts", selected=None if is_selected else name),
        aria_selected="true" if is_selected else None,
        key=name,
    )
    if hit is None:
        return [row]
    turn = hit.turn is not None and el("span.muted", f"Turn {hit.turn}: ")
    excerpt = el(
        "td",
        el(".clipped.mono", turn, markup.draw(markup.pieces(hit.excerpt, text_search.query()))),
        colspan=len(COLUMNS),
    )
    return [row, el("tr.excerpt", excerpt, data_href=replay, key=f"{name} hit")]


def _preview(store: Store) -> Element | None:
    selected = url_state.text("selected")
    if selected is None or (replay := load_replay(store, selected)) is None:
        return None
    opening = split_messages(replay.added_by(replay.turns[0]))[-1:] if replay.turns else []
    calls = [
        el(".row", el("span.mono", call.tool), components.badge(call.status))
        for call in replay.calls
        if call.status != "ok"
    ]
    last_reply = replay.said_in(replay.turns[-1]) if replay.turns else ""
    return el(
        "aside.card.preview",
        el(
            ".row.spread",
            el("h2", f"Rollout {formatting.short_id(selected)}"),
            el("a.small", "Close", href=url_state.here("rollouts", selected=None)),
        ),
        el(
            ".row",
            el("a.button", "Replay", href=url_state.replay(selected)),
            el("a.button", "Tokens", href=url_state.tokens(selected)),
        ),
        components.failure(replay.error),
        replay.pruned and el("p.muted", "Its tokens and text were pruned."),
        [[el("h3", "Prompt"), components.text(message.text, width=40)] for message in opening],
        calls and [el("h3", "Calls that did not succeed"), calls],
        last_reply and [el("h3", "Last reply"), components.text(last_reply, width=40)],
        key=selected,
    )
