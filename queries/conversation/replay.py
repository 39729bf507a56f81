"""One trajectory, whole: what the model saw, said and got back on each turn.

Metadata is JSON text, and `started_at` is in seconds since 1970. What was not recorded is None.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from rollscope.queries.cells import plain
from rollscope.queries.conversation.masks import Masks, ShownResult, find_masks, masked_text
from rollscope.queries.conversation.token_bytes import Speller, load_speller
from rollscope.queries.store import Store


@dataclass(frozen=True)
class Span:
    status: str
    error: str | None
    metadata: str | None
    started_at: float | None
    seconds: float | None


@dataclass(frozen=True)
class Call(Span):
    trajectory_id: str
    turn: int | None
    position: int
    tool: str | None
    arguments: str | None
    result: str | None
    delivered: str | None
    reward: float | None
    traceback: str | None
    extras: str | None
    events: str | None
    server: str | None
    attempts: int | None
    queue_seconds: float | None


@dataclass(frozen=True)
class Compression(Span):
    turn: int
    kind: str
    tokens_before: int | None
    tokens_after: int | None

    @property
    def summary(self) -> str | None:
        summary = json.loads(self.metadata or "{}").get("summary")
        return summary if isinstance(summary, str) else None


@dataclass(frozen=True)
class Turn(Span):
    trajectory_id: str
    turn: int
    prompt_tokens: int | None
    shared_tokens: int
    output_tokens: int | None
    new_prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float] | None
    prompt_text: str | None  # in place of ids, in a run that was imported from text
    output_text: str | None
    traceback: str | None


@dataclass(frozen=True)
class Reward(Span):
    reward: float | None
    traceback: str | None


@dataclass(frozen=True)
class Sequence:
    sequence: int
    prompt_tokens: int
    response_tokens: int
    trained_tokens: int
    mask_edges: list[int]  # where in the response each run of trained tokens starts and stops
    reward: float | None  # the trainer's
    advantage: float | None
    metadata: str | None


@dataclass
class Replay:
    run: str
    trajectory_id: str
    step: int | None
    validate: bool
    group_id: str | None
    sample_index: int | None
    rollout_n: int | None
    agent: str
    status: str
    end_reason: str | None
    reward: float | None
    advantage: float | None
    pruned: bool
    error: str | None
    traceback: str | None
    metadata: str | None
    started_at: float | None
    seconds: float | None
    tokenizer: str | None
    turns: list[Turn] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    compressions: list[Compression] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    rewards: list[Reward] = field(default_factory=list)
    speller: Speller | None = None

    @property
    def imported(self) -> str | None:
        """Where it came from, if the recorder did not see it."""
        match json.loads(self.metadata or "{}").get("imported"):
            case {"file": str(file), "inferred": list(inferred), "missing": list(missing)} as source:
                line = f":{source['line']}" if source.get("line") else ""
                lists = {"Inferred": inferred, "Not in the source": missing}
                notes = [f"{title}: {', '.join(map(str, items))}." for title, items in lists.items() if items]
                return " ".join([f"Imported from {file}{line}.", *notes])
        return None

    def calls_of(self, turn: int | None) -> list[Call]:
        return [call for call in self.calls if call.turn == turn]

    def compressions_of(self, turn: int) -> list[Compression]:
        """Those that `turn` is the first to see."""
        return [compression for compression in self.compressions if compression.turn == turn]

    def is_rewritten(self, turn: Turn) -> bool:
        """Whether its new ids repeat part of the history, and so are not just what was said since the last turn."""
        return bool(turn.new_prompt_ids) and any(item.status == "ok" for item in self.compressions_of(turn.turn))

    def context_before(self, turn: int) -> list[int] | None:
        """The previous turn's prompt and output, or None if an earlier turn is not on record."""
        earlier = [other for other in self.turns if other.turn < turn]
        if len(earlier) != turn:
            return None
        context: list[int] = []
        for other in earlier:
            context[other.shared_tokens :] = other.new_prompt_ids + other.output_ids
        return context

    def prompt_ids(self, turn: Turn) -> list[int] | None:
        """Exactly what the server was sent."""
        context = self.context_before(turn.turn)
        return None if context is None else context[: turn.shared_tokens] + turn.new_prompt_ids

    @cached_property
    def masks(self) -> Masks:
        """The credentials that its ids spell, as far as the masks in its calls give them away."""
        added = {turn.turn: turn.new_prompt_ids for turn in self.turns}
        results = []
        for call in self.calls:
            turn = 0 if call.turn is None else call.turn + 1
            if self.speller and added.get(turn) and (text := masked_text(call.result, call.delivered)):
                results.append(ShownResult(turn, text, self.speller.vocabulary.decode(added[turn])))
        return find_masks(results)

    def text(self, ids: list[int]) -> str:
        """The ids as text, or as numbers if the run has no tokenizer."""
        return self.masks.hide(self.speller.vocabulary.decode(ids)) if self.speller else " ".join(map(str, ids))

    def pieces(self, ids: list[int]) -> list[str]:
        """The text of each id."""
        return self.masks.hide_in_pieces(self.speller.pieces(ids)) if self.speller else [f"{token} " for token in ids]

    def added_by(self, turn: Turn) -> str:
        """The part of its prompt that the previous prompt and output did not have."""
        return self.text(turn.new_prompt_ids) if turn.prompt_text is None else turn.prompt_text

    def said_in(self, turn: Turn) -> str:
        return self.text(turn.output_ids) if turn.output_text is None else turn.output_text


def load_replay(store: Store, trajectory_id: str) -> Replay | None:
    store = store.holding(trajectory_id)
    replay = next(iter(store.fetch("conversation/trajectory", Replay, id=trajectory_id)), None)
    if replay is None:
        return None
    add_conversations(store, [replay])
    key = {"run": replay.run, "id": trajectory_id}
    replay.compressions = store.fetch("conversation/compressions", Compression, **key)
    replay.sequences = store.fetch("conversation/sequences", Sequence, **key)
    replay.rewards = store.fetch("conversation/rewards", Reward, **key)
    return replay


def add_conversations(store: Store, replays: list[Replay]) -> None:
    """Load the turns and calls of some rollouts of one step."""
    by_id = {replay.trajectory_id: replay for replay in replays}
    scope = {"run": replays[0].run, "steps": [replays[0].step], "among": list(by_id)}
    for turn in store.fetch("conversation/turns", Turn, **scope):
        by_id[turn.trajectory_id].turns.append(turn)
    for call in store.fetch("conversation/calls", Call, **scope):
        by_id[call.trajectory_id].calls.append(call)
    for replay in replays:
        replay.speller = load_speller(store, replay.run, replay.tokenizer)


def ids_starting_with(store: Store, prefix: str) -> list[str]:
    """The first few."""
    return [
        row["trajectory_id"] for row in store.attempt("all").fetch("conversation/ids_starting", dict, prefix=prefix)
    ]


def as_json(replay: Replay) -> str:
    """All that is on record, with metadata nested and each turn's text beside its ids."""

    def nest(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        is_json = ("metadata", "extras", "events")
        return {name: json.loads(value) if value and name in is_json else value for name, value in fields}

    turns = [replace(t, prompt_text=replay.added_by(t), output_text=replay.said_in(t)) for t in replay.turns]
    has_text = replay.speller is not None
    document = asdict(replace(replay, speller=None, turns=turns if has_text else replay.turns), dict_factory=nest)
    del document["speller"]
    return json.dumps(plain(document), ensure_ascii=False)
