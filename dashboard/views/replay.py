"""One rollout, turn by turn: what the model saw, said and got back."""

import streamlit as st

from rollscope.dashboard import text
from rollscope.dashboard.data import REFRESH_SECONDS, choose_run, current_store, explain_unreadable
from rollscope.queries import Replay, load_replay
from rollscope.queries.replay import Call, Compression, Turn
from rollscope.queries.rollouts import RolloutFilter, list_rollouts


def show() -> None:
    store = current_store()
    if not st.query_params.get("trajectory"):
        newest = list_rollouts(store, choose_run(store), RolloutFilter(), page_size=1)
        if not newest:
            st.info("No rollout has started yet.")
            return
        st.query_params["trajectory"] = newest[0].trajectory_id
        st.rerun()
    trajectory_id = st.query_params["trajectory"]
    replay = load_replay(store, trajectory_id)
    if replay is None:
        st.warning("These runs hold no rollout with this id. Pick one under Rollouts.")
        st.text(trajectory_id)
    elif replay.status == "running":
        _follow(trajectory_id)
    else:
        _replay(replay)


@st.fragment(run_every=REFRESH_SECONDS)
@explain_unreadable()
def _follow(trajectory_id: str) -> None:
    replay = load_replay(current_store(), trajectory_id)
    if replay is None or replay.status != "running":
        st.rerun()
    _replay(replay)


def _replay(replay: Replay) -> None:
    _summary(replay)
    turn = _choose_turn(replay) if replay.turns else None
    if turn is None or turn is replay.turns[0]:
        for call in replay.calls_of(None):
            st.caption("Called before the model's first turn")
            _call(call)
    if turn is not None:
        _turn(replay, turn)
    _outcome(replay)


def _summary(replay: Replay) -> None:
    reward = "" if replay.reward is None else f" · reward {replay.reward:g}"
    st.markdown(f"#### {text.step_name(replay.step, replay.validate)}{reward} {text.status_badge(replay.status)}")
    facts = {
        "run": replay.run,
        "loop": replay.agent,
        "sample": replay.sample_index,
        "rollout": replay.rollout_n,
        "end": replay.end_reason,
        "took": None if replay.seconds is None else text.duration(replay.seconds),
    }
    st.text("  ·  ".join(f"{name} {value}" for name, value in facts.items() if value is not None))
    text.failure(replay.error, replay.traceback)


def _choose_turn(replay: Replay) -> Turn:
    """The URL holds the choice, so a link or a reload leads to the same turn."""
    turns = {str(turn.turn): turn for turn in replay.turns}
    names = list(turns)
    chosen = st.query_params.get("turn", "")
    index = names.index(chosen) if chosen in turns else 0

    def go_to(name: str | None) -> None:
        st.query_params["turn"] = name or names[index]

    def label(name: str) -> str:
        number = turns[name].turn
        has_failure = any(call.status not in ("ok", "running") for call in replay.calls_of(number))
        marks = (
            " :violet[:material/compress:]" * bool(replay.compressions_of(number))
            + " :red[:material/error:]" * has_failure
        )
        return name + marks

    st.session_state["turn_picker"] = names[index]
    with st.container(horizontal=True, vertical_alignment="center"):
        st.button("Previous", shortcut="Left", disabled=index == 0, on_click=lambda: go_to(names[max(index - 1, 0)]))
        is_last = index == len(names) - 1
        st.button("Next", shortcut="Right", disabled=is_last, on_click=lambda: go_to(names[index + (not is_last)]))
        st.pills(
            "Turn",
            names,
            format_func=label,
            key="turn_picker",
            on_change=lambda: go_to(st.session_state["turn_picker"]),
            label_visibility="collapsed",
        )
    return turns[names[index]]


def _turn(replay: Replay, turn: Turn) -> None:
    compressions = replay.compressions_of(turn.turn)
    with st.container():
        for compression in compressions:
            _compression(compression)
    saw, said = st.columns(2, gap="medium")
    with saw:
        st.markdown(f"**The model saw** :gray[turn {turn.turn}, {turn.prompt_tokens:,} tokens]")
        _prompt(replay, turn, is_compressed=bool(compressions))
    with said:
        took = (
            "" if turn.seconds is None else f" :gray[{len(turn.output_ids):,} tokens in {text.duration(turn.seconds)}]"
        )
        st.markdown(f"**It said**{took}" + f" {text.status_badge(turn.status)}" * (turn.status != "ok"))
        if turn.output_ids:
            text.verbatim(replay.text(turn.output_ids))
        text.failure(turn.error, turn.traceback)
        text.raw_metadata("Raw metadata of the generate call", turn.metadata)
        if calls := replay.calls_of(turn.turn):
            st.markdown("**It got back**")
        for call in calls:
            _call(call, may_be_shown_later=replay.status == "running" and turn is replay.turns[-1])


def _prompt(replay: Replay, turn: Turn, *, is_compressed: bool) -> None:
    prompt, before = replay.prompt_ids(turn), replay.context_before(turn.turn)
    if replay.vocabulary is None:
        st.caption("This run has no tokenizer, so tokens are shown as ids.")
    if prompt is None or before is None:
        st.warning("An earlier turn is not on record, so only the new part of this prompt is known.")
        text.verbatim(replay.text(turn.new_prompt_ids))
    elif not turn.turn:
        text.verbatim(replay.text(prompt))
    else:
        parts = {"Rewritten part" if is_compressed else "New this turn": turn.new_prompt_ids}
        if is_compressed:
            parts["What it replaced"] = before[turn.shared_tokens :]
        parts["Whole prompt"] = prompt
        for tab, ids in zip(st.tabs(list(parts)), parts.values(), strict=True):
            with tab:
                text.verbatim(replay.text(ids))


def _compression(compression: Compression) -> None:
    before, after = compression.tokens_before, compression.tokens_after
    sizes = f": {before:,} to {after:,} tokens" if before is not None and after is not None else ""
    with st.container(border=True, horizontal=True, vertical_alignment="center"):
        st.markdown(f":violet[:material/compress: **Context compressed before this turn**]{sizes}", width="content")
        st.text(compression.kind)
        if compression.metadata:
            with st.popover("Raw metadata", type="tertiary"):
                st.json(compression.metadata)
    text.failure(compression.error)


def _call(call: Call, *, may_be_shown_later: bool = False) -> None:
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.text(call.tool or "(no name)")
            took = f" :gray[{text.duration(call.seconds)}]" if call.seconds is not None else ""
            st.markdown(text.status_badge(call.status) + took)
        if call.arguments is not None:
            text.verbatim(call.arguments)
        text.failure(call.error, call.traceback)
        is_whole = call.result == call.delivered
        if call.result is not None:
            st.caption("The tool returned, and the model was shown" if is_whole else "The tool returned")
            text.verbatim(call.result)
        if call.delivered is not None and not is_whole:
            st.caption(":orange[The model was shown]")
            text.verbatim(call.delivered)
        if call.result is not None and call.delivered is None and not may_be_shown_later:
            st.caption(":orange[The model was never shown this.]")
        text.raw_metadata("Raw metadata of the tool call", call.metadata)
        text.raw_metadata("What else the tool returned", call.extras)
        text.raw_metadata("Attempts, progress and logs", call.events)


def _outcome(replay: Replay) -> None:
    st.divider()
    text.raw_metadata("Raw metadata of the rollout: dataset row, extra fields and reward extras", replay.metadata)
    for reward in replay.rewards:
        if reward.status != "ok":
            st.markdown(f"**Reward** {text.status_badge(reward.status)}")
            text.failure(reward.error)
        text.raw_metadata("Raw metadata of the reward", reward.metadata)
    for number, sequence in enumerate(replay.sequences):
        sizes = f"{sequence.response_tokens:,} response tokens, of which {sequence.trained_tokens:,} train"
        text.raw_metadata(f"Training sequence {number}: {sizes}", sequence.metadata)
