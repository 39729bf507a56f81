"""The groups of a step, and one group's rollouts side by side."""

import math
import re

import streamlit as st

from rollscope.dashboard.data import PATIENCE, NothingToShow, current_store
from rollscope.dashboard.panels import live, selection, step_header
from rollscope.dashboard.ui import components, elements, formatting, url_state
from rollscope.dashboard.ui.elements import Content, Element, el
from rollscope.queries import Replay, Store
from rollscope.queries.reports.groups import (
    Divergence,
    Group,
    Passage,
    divergence,
    groups_of_step,
    load_group,
    passages,
    same_prompt,
)
from rollscope.queries.reports.overview import StepProgress

GROUPS_PER_PAGE = 50
COLUMNS_PER_PAGE = 16
CELL_CHARACTERS = 32
_ROW_NAMES = {"prompt": "Prompt", "reply": "Model", "result": "Tools"}


def show() -> None:
    store = current_store()
    run = selection.run(store)
    step = selection.step(store, run)
    if group_id := url_state.text("group"):
        live.follow(store, run, [step.step])
        _group(store, run, step, group_id)
    else:
        live.follow(store, run)
        _all_groups(store, run, step)


def _all_groups(store: Store, run: str, step: StepProgress) -> None:
    above = formatting.step_name(step.step, step.validate), url_state.step(run, step.step, step.validate)
    with st.container(horizontal=True, vertical_alignment="center"):
        selection.heading(run, above, ("Groups", None), aside=step_header.neighbours(store, run, step, "groups"))
        selection.run_box(store, run)
    groups = groups_of_step(store, run, step.step, step.validate)
    if not groups:
        raise NothingToShow("The rollouts of this step belong to no group.", "They were recorded without a group id.")
    page, flat = components.page_number(len(groups), GROUPS_PER_PAGE), sum(group.spread == 0 for group in groups)
    count = formatting.count(len(groups), "group") + f". In {flat:,} the rewards are all equal." * bool(flat)
    elements.draw(
        "groups",
        el(".row.spread", el("span.muted", count), components.pager("groups", page, len(groups), GROUPS_PER_PAGE)),
        step_header.group_table(run, groups, slice(page * GROUPS_PER_PAGE, (page + 1) * GROUPS_PER_PAGE)),
    )


def _group(store: Store, run: str, step: StepProgress, group_id: str) -> None:
    members = load_group(store, run, step.step, step.validate, group_id)
    if not members:
        others = url_state.here("groups", group=None)
        raise NothingToShow(
            "This step has no such group.", el("code", group_id), components.link("See its groups", others)
        )
    selection.heading(run, *selection.trail_to(members[0])[:-1])
    baseline = next((m for m in members if m.trajectory_id == url_state.text("baseline")), None) or max(
        members, key=_merit
    )
    history = st.container()
    elements.draw("group", _comparison(members, baseline))
    with history:
        elements.draw("history", _history(store, baseline))


def _merit(member: Replay) -> float:
    return -math.inf if member.reward is None or math.isnan(member.reward) else member.reward


def _history(store: Store, member: Replay) -> Element:
    found = same_prompt(store, member, patience=PATIENCE)
    live.redraw_while(not found.is_final)
    groups = found.rows
    lowest, highest = step_header.reward_range(groups)

    def visit(group: Group) -> Element:
        address = url_state.group(member.run, group.step, group.validate, group.group_id)
        return el(
            ".visit",
            el(
                ".row.spread",
                components.link(formatting.step_name(group.step), address),
                el("strong", formatting.number(group.mean)),
            ),
            components.reward_dots(group.members, lowest, highest),
            data_href=address,
            data_current=(group.step, group.group_id) == (member.step, member.group_id),
            key=f"{group.step} {group.group_id}",
        )

    sample = "" if member.sample_index is None else f"Sample {member.sample_index}. "
    note = components.progress_note(len(found.by_step), found.total_steps) or f"{sample}Mean reward, and each rollout's"
    return components.section("This prompt across steps", el(".visits", map(visit, groups)), note=note)


def _comparison(members: list[Replay], baseline: Replay) -> Content:
    others = [member for member in members if member is not baseline]
    page = components.page_number(len(others), COLUMNS_PER_PAGE)
    shown = [baseline, *others[page * COLUMNS_PER_PAGE :][:COLUMNS_PER_PAGE]]
    texts = [passages(member) for member in shown]
    partings = [divergence(own, texts[0]) for own in texts]
    places = sorted({passage.place for own in texts for passage in own})  # "prompt", "reply" and "result" sort so.
    has_one_prompt = bool(texts[0]) and all(parting is None or parting.passage > 0 for parting in partings)

    columns = list(zip(shown, texts, partings, strict=True))
    heads, cells = [_head(*column, baseline) for column in columns], [_cells(*column, baseline) for column in columns]
    rows = [
        el(
            "tr",
            el("th", f"Turn {turn}", el(".muted", _ROW_NAMES[kind])),
            (own.get((turn, kind), el("td")) for own in cells),
            data_kind=kind,
        )
        for turn, kind in places[has_one_prompt:]
    ]
    table = el(".compare", el("table", el("thead", el("tr", el("th"), heads)), el("tbody", rows)))
    note = "Grey text is the same as the baseline's. The mark is where a rollout first differs."
    pager = components.pager("groups", page, len(others), COLUMNS_PER_PAGE)
    return components.section(
        "Side by side",
        has_one_prompt
        and components.details("The prompt, which is the same for all", el(".card", components.text(texts[0][0].text))),
        table,
        note=el("span.row", note, pager),
    )


def _head(member: Replay, own: list[Passage], parting: Divergence | None, baseline: Replay) -> Element:
    if member is baseline:
        verdict = components.badge("baseline", "info")
    elif member.pruned or baseline.pruned:
        verdict = components.badge("pruned")
    elif parting is None:
        verdict = components.badge("identical")
    elif parting.passage == len(own):
        verdict = components.badge("stops earlier", "warning")
    else:
        verdict = components.badge(f"differs in turn {own[parting.passage].turn}", "warning")
    rebase = member is not baseline and el(
        "a.small", "Make baseline", href=url_state.here("groups", baseline=member.trajectory_id)
    )
    ending = components.badge(member.status) if member.status != "ok" else formatting.label(member.end_reason or "")
    return el(
        "th",
        el(
            ".row.spread",
            components.link(
                f"Rollout {formatting.short_id(member.trajectory_id)}", url_state.replay(member.trajectory_id)
            ),
            verdict,
        ),
        components.figures(
            {"Reward": formatting.number(member.reward), "Advantage": formatting.number(member.advantage, signed=True)}
        ),
        el(
            ".row.spread.small.muted",
            el("span", f"{formatting.count(len(member.turns), 'turn')}, ", ending),
            rebase,
        ),
        key=member.trajectory_id,
    )


def _cells(
    member: Replay, own: list[Passage], parting: Divergence | None, baseline: Replay
) -> dict[tuple[int, str], Element]:
    cells = {}
    for index, passage in enumerate(own):
        content: Content = passage.text
        if parting is not None and index == parting.passage:
            content = _marked(passage.text, parting.character)
        elif member is not baseline and (parting is None or index < parting.passage):
            content = el("span.same", passage.text)
        text = components.text(content, length_of=passage.text, width=CELL_CHARACTERS)
        cells[passage.place] = el("td", text, data_href=url_state.replay(member.trajectory_id, passage.turn))
    return cells


def _marked(text: str, character: int) -> Content:
    word = re.match(r"(?s).?\w{0,20}", text[character:])
    end = character + (word.end() if word else 0)
    return [
        el("span.same", components.abridged(text[:character], "alike")),
        el("mark.parting", text[character:end]),
        text[end:],
    ]
