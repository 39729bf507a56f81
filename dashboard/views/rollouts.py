"""Every rollout of a run, to filter, search and open."""

import re
from dataclasses import replace

import streamlit as st

from rollscope.dashboard import choose, live, parts, place, tree, words
from rollscope.dashboard.data import LONG_PATIENCE, PATIENCE, NothingToShow, current_store
from rollscope.dashboard.tree import Content, Element, el
from rollscope.queries import Store, load_replay
from rollscope.queries.conversation import split_messages
from rollscope.queries.finding_counts import finding_kinds
from rollscope.queries.metadata import MetadataError, find_keys
from rollscope.queries.rollouts import (
    CALL_STATUSES,
    ORDERS,
    STATUSES,
    Rollout,
    RolloutFilter,
    RolloutPage,
    filter_choices,
    find_rollouts,
)
from rollscope.queries.search import Hit

PAGE_SIZE = 50
SPLITS = {"training": False, place.VALIDATION: True}
COLUMNS = ("Rollout", ">Step", "Group", "Status", "End", ">Reward", ">Advantage", ">Turns", ">Tokens", ">Took", "")
_MORE_FILTERS = ("split", "min_reward", "max_reward", "call_status", "compressed", "key")


def show() -> None:
    store = current_store()
    run = choose.run(store)
    live.follow(store, run)
    with st.container(horizontal=True, vertical_alignment="center"):
        choose.heading(run, ("Rollouts", None))
        choose.run_box(store, run)
    where, order = _filters(store, run)
    page = parts.page_number()
    try:
        found = find_rollouts(store, run, where, order=order, page=page, page_size=PAGE_SIZE, patience=LONG_PATIENCE)
    except MetadataError as error:
        raise NothingToShow("That filter cannot be used.", str(error)) from None
    live.redraw_while(not found.is_final)
    if not found.count and found.is_final:
        clear = parts.link("Clear the filters", place.address("rollouts", run=run))
        raise choose.not_started() if where == RolloutFilter() else NothingToShow("No rollout matches.", clear)

    rows = [
        row for rollout in found.rollouts for row in _rows(run, rollout, found.hits.get(rollout.trajectory_id), where)
    ]
    has_more = found.steps_read < found.total_steps
    pager = parts.pager("rollouts", page, found.count, PAGE_SIZE, has_more=has_more)
    tree.draw(
        "rollouts",
        el(".row.spread", el("span.muted", _count(found)), pager),
        el(".with-preview", parts.table(COLUMNS, rows), _preview(store)),
    )


def _count(found: RolloutPage) -> str:
    count = words.count(found.count, "rollout")
    if found.steps_read == found.total_steps:
        return f"{count}. Click a row for a preview, or an id for the replay."
    state = "Later pages search on." if found.is_final else "Reading on..."
    return f"{count} in the newest {found.steps_read:,} of {found.total_steps:,} steps. {state}"


def _filters(store: Store, run: str) -> tuple[RolloutFilter, str]:
    choices = filter_choices(store, run, patience=PATIENCE)
    live.redraw_while(not choices.is_final)
    columns = st.columns([5, 2, 2, 3, 3, 3, 3, 2.4], vertical_alignment="bottom", gap="xsmall")
    with columns[0]:
        text = place.text_box("Search", "text", placeholder="Prompts, replies, calls, results, errors")
    with columns[1]:
        place.select("Step", "step", choose.step_numbers(store, run))
    with columns[2]:
        status = place.select("Status", "status", STATUSES)
    with columns[3]:
        end_reason = place.select(
            "End reason", "end_reason", sorted({c.value for c in choices.rows if c.filter == "end_reason"})
        )
    with columns[4]:
        tool = place.select("Tool", "tool", sorted({c.value for c in choices.rows if c.filter == "tool"}))
    with columns[5]:
        finding = place.select("Finding", "finding", finding_kinds(store, run), accept_new_options=True)
    with columns[6]:
        order = place.select("Order", "order", ORDERS, default=ORDERS[0])
    with columns[7]:
        in_use = any(map(place.text, _MORE_FILTERS))
        is_open = st.toggle("More", value=in_use, disabled=in_use, help="Reward, split, call status, metadata")
    where = RolloutFilter(place.integer("step"), None, status, end_reason, tool=tool, finding=finding, text=text)
    return _more_filters(store, run, where) if is_open or in_use else where, order or ORDERS[0]


def _more_filters(store: Store, run: str, where: RolloutFilter) -> RolloutFilter:
    keys = find_keys(store, run, patience=PATIENCE)
    live.redraw_while(not keys.is_final)
    columns = st.columns([5, 3, 2.5, 2.5, 2.5, 2.5, 3, 2.4], vertical_alignment="bottom", gap="xsmall")
    with columns[0]:
        key = place.select("Metadata key", "key", sorted({key.name for key in keys.rows}), accept_new_options=True)
    with columns[1]:
        condition = place.text_box("Its value", "value", placeholder="> 3, = text, ~ part", disabled=key is None)
    with columns[2]:
        lowest = place.number_box("Reward from", "min_reward")
    with columns[3]:
        highest = place.number_box("Reward up to", "max_reward")
    with columns[4]:
        split = place.select("Split", "split", list(SPLITS))
    with columns[5]:
        call_status = place.select("Call status", "call_status", CALL_STATUSES)
    with columns[6]:
        compressed = place.toggle("Compressed", "compressed")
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
    is_selected, replay = name == place.text("selected"), place.replay(name, hit.turn if hit else None)
    marks = [
        rollout.validate and parts.badge("validation", "info"),
        rollout.failed_calls > 0 and parts.badge(words.count(rollout.failed_calls, "failed call"), "error"),
        rollout.compressions > 0 and parts.badge(words.count(rollout.compressions, "compression"), "compression"),
        rollout.pruned and parts.badge("pruned"),
    ]
    row = parts.row(
        el("a.mono", words.short_id(name), href=replay),
        words.MISSING if rollout.step is None else parts.link(str(rollout.step), place.step(*scope)),
        rollout.group_id and el("a.mono", words.short_id(rollout.group_id), href=place.group(*scope, rollout.group_id)),
        parts.badge(rollout.status),
        el("span.nowrap", words.label(rollout.end_reason or "")),
        words.number(rollout.reward),
        words.number(rollout.advantage, signed=True),
        f"{rollout.turns:,}",
        words.number(rollout.output_tokens),
        words.duration(rollout.seconds),
        el(".row", marks),
        data_href=place.here("rollouts", selected=None if is_selected else name),
        aria_selected="true" if is_selected else None,
        key=name,
    )
    if hit is None:
        return [row]
    turn = hit.turn is not None and el("span.muted", f"Turn {hit.turn}: ")
    excerpt = el("td", el(".clipped.mono", turn, _highlight(hit.excerpt, where.text)), colspan=len(COLUMNS))
    return [row, el("tr.excerpt", excerpt, data_href=replay, key=f"{name} hit")]


def _highlight(text: str, sought: str | None) -> Content:
    pieces = re.split(f"({re.escape(sought)})", text, flags=re.IGNORECASE) if sought else [text]
    return [el("mark", piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _preview(store: Store) -> Element | None:
    selected = place.text("selected")
    if selected is None or (replay := load_replay(store, selected)) is None:
        return None
    opening = split_messages(replay.added_by(replay.turns[0]))[-1:] if replay.turns else []
    calls = [
        el(".row", el("span.mono", call.tool), parts.badge(call.status)) for call in replay.calls if call.status != "ok"
    ]
    last_reply = replay.said_in(replay.turns[-1]) if replay.turns else ""
    return el(
        "aside.card.preview",
        el(
            ".row.spread",
            el("h2", f"Rollout {words.short_id(selected)}"),
            el("a.small", "Close", href=place.here("rollouts", selected=None)),
        ),
        el(
            ".row",
            el("a.button", "Replay", href=place.replay(selected)),
            el("a.button", "Tokens", href=place.tokens(selected)),
        ),
        parts.failure(replay.error),
        replay.pruned and el("p.muted", "Its tokens and text were pruned."),
        [[el("h3", "Prompt"), parts.text(message.text, width=40)] for message in opening],
        calls and [el("h3", "Calls that did not succeed"), calls],
        last_reply and [el("h3", "Last reply"), parts.text(last_reply, width=40)],
        key=selected,
    )
