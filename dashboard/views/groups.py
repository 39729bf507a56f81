"""The groups of a step, and one group's rollouts side by side."""

import math
import re

import streamlit as st

from rollscope.dashboard import choose, live, parts, place, step_parts, tree, words
from rollscope.dashboard.data import PATIENCE, NothingToShow, current_store
from rollscope.dashboard.tree import Content, Element, el
from rollscope.queries import Replay, Store
from rollscope.queries.groups import (
    Divergence,
    Group,
    Passage,
    divergence,
    groups_of_step,
    load_group,
    passages,
    same_prompt,
)
from rollscope.queries.overview import StepProgress

GROUPS_PER_PAGE = 50
COLUMNS_PER_PAGE = 16
CELL_CHARACTERS = 32
_ROW_NAMES = {"prompt": "Prompt", "reply": "Model", "result": "Tools"}


def show() -> None:
    store = current_store()
    run = choose.run(store)
    step = choose.step(store, run)
    if group_id := place.text("group"):
        live.follow(store, run, [step.step])
        _group(store, run, step, group_id)
    else:
        live.follow(store, run)
        _all_groups(store, run, step)


def _all_groups(store: Store, run: str, step: StepProgress) -> None:
    above = words.step_name(step.step, step.validate), place.step(run, step.step, step.validate)
    with st.container(horizontal=True, vertical_alignment="center"):
        choose.heading(run, above, ("Groups", None), aside=step_parts.neighbours(store, run, step, "groups"))
        choose.run_box(store, run)
    groups = groups_of_step(store, run, step.step, step.validate)
    if not groups:
        raise NothingToShow("The rollouts of this step belong to no group.", "They were recorded without a group id.")
    page, flat = parts.page_number(len(groups), GROUPS_PER_PAGE), sum(group.spread == 0 for group in groups)
    count = words.count(len(groups), "group") + f". In {flat:,} the rewards are all equal." * bool(flat)
    tree.draw(
        "groups",
        el(".row.spread", el("span.muted", count), parts.pager("groups", page, len(groups), GROUPS_PER_PAGE)),
        step_parts.group_table(run, groups, slice(page * GROUPS_PER_PAGE, (page + 1) * GROUPS_PER_PAGE)),
    )


def _group(store: Store, run: str, step: StepProgress, group_id: str) -> None:
    members = load_group(store, run, step.step, step.validate, group_id)
    if not members:
        others = place.here("groups", group=None)
        raise NothingToShow("This step has no such group.", el("code", group_id), parts.link("See its groups", others))
    choose.heading(run, *choose.trail_to(members[0])[:-1])
    baseline = next((m for m in members if m.trajectory_id == place.text("baseline")), None) or max(members, key=_merit)
    history = st.container()
    tree.draw("group", _comparison(members, baseline))
    with history:
        tree.draw("history", _history(store, baseline))


def _merit(member: Replay) -> float:
    return -math.inf if member.reward is None or math.isnan(member.reward) else member.reward


def _history(store: Store, member: Replay) -> Element:
    found = same_prompt(store, member, patience=PATIENCE)
    live.redraw_while(not found.is_final)
    groups = found.rows
    lowest, highest = step_parts.reward_range(groups)

    def visit(group: Group) -> Element:
        address = place.group(member.run, group.step, group.validate, group.group_id)
        return el(
            ".visit",
            el(".row.spread", parts.link(words.step_name(group.step), address), el("strong", words.number(group.mean))),
            parts.reward_dots(group.members, lowest, highest),
            data_href=address,
            data_current=(group.step, group.group_id) == (member.step, member.group_id),
            key=f"{group.step} {group.group_id}",
        )

    sample = "" if member.sample_index is None else f"Sample {member.sample_index}. "
    note = parts.progress_note(len(found.by_step), found.total_steps) or f"{sample}Mean reward, and each rollout's"
    return parts.section("This prompt across steps", el(".visits", map(visit, groups)), note=note)


def _comparison(members: list[Replay], baseline: Replay) -> Content:
    others = [member for member in members if member is not baseline]
    page = parts.page_number(len(others), COLUMNS_PER_PAGE)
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
    pager = parts.pager("groups", page, len(others), COLUMNS_PER_PAGE)
    return parts.section(
        "Side by side",
        has_one_prompt
        and parts.details("The prompt, which is the same for all", el(".card", parts.text(texts[0][0].text))),
        table,
        note=el("span.row", note, pager),
    )


def _head(member: Replay, own: list[Passage], parting: Divergence | None, baseline: Replay) -> Element:
    if member is baseline:
        verdict = parts.badge("baseline", "info")
    elif member.pruned or baseline.pruned:
        verdict = parts.badge("pruned")
    elif parting is None:
        verdict = parts.badge("identical")
    elif parting.passage == len(own):
        verdict = parts.badge("stops earlier", "warning")
    else:
        verdict = parts.badge(f"differs in turn {own[parting.passage].turn}", "warning")
    rebase = member is not baseline and el(
        "a.small", "Make baseline", href=place.here("groups", baseline=member.trajectory_id)
    )
    ending = parts.badge(member.status) if member.status != "ok" else words.label(member.end_reason or "")
    return el(
        "th",
        el(
            ".row.spread",
            parts.link(f"Rollout {words.short_id(member.trajectory_id)}", place.replay(member.trajectory_id)),
            verdict,
        ),
        parts.figures(
            {"Reward": words.number(member.reward), "Advantage": words.number(member.advantage, signed=True)}
        ),
        el(
            ".row.spread.small.muted",
            el("span", f"{words.count(len(member.turns), 'turn')}, ", ending),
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
        text = parts.text(content, length_of=passage.text, width=CELL_CHARACTERS)
        cells[passage.place] = el("td", text, data_href=place.replay(member.trajectory_id, passage.turn))
    return cells


def _marked(text: str, character: int) -> Content:
    word = re.match(r"(?s).?\w{0,20}", text[character:])
    end = character + (word.end() if word else 0)
    return [
        el("span.same", parts.abridged(text[:character], "alike")),
        el("mark.parting", text[character:end]),
        text[end:],
    ]
