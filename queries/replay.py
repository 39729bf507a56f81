"""One trajectory, whole: what the model saw, said and got back on each turn. Metadata is JSON text."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

from rollscope.queries.store import Store
from rollscope.tracer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Call:
    turn: int | None
    tool: str | None
    status: str
    arguments: str | None
    result: str | None
    delivered: str | None
    reward: float | None
    error: str | None
    traceback: str | None
    metadata: str | None
    extras: str | None
    events: str | None
    seconds: float | None


@dataclass(frozen=True)
class Compression:
    turn: int
    kind: str
    tokens_before: int | None
    tokens_after: int | None
    error: str | None
    metadata: str | None


@dataclass(frozen=True)
class Turn:
    turn: int
    status: str
    prompt_tokens: int
    shared_tokens: int
    new_prompt_ids: list[int]
    output_ids: list[int]
    error: str | None
    traceback: str | None
    metadata: str | None
    seconds: float | None


@dataclass(frozen=True)
class Sequence:
    prompt_tokens: int
    response_tokens: int
    trained_tokens: int
    metadata: str | None


@dataclass(frozen=True)
class Reward:
    status: str
    reward: float | None
    error: str | None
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
    error: str | None
    traceback: str | None
    metadata: str | None
    seconds: float | None
    tokenizer: str | None
    turns: list[Turn] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    compressions: list[Compression] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    rewards: list[Reward] = field(default_factory=list)
    vocabulary: Vocabulary | None = None

    def calls_of(self, turn: int | None) -> list[Call]:
        return [call for call in self.calls if call.turn == turn]

    def compressions_of(self, turn: int) -> list[Compression]:
        """Those that `turn` is the first to see."""
        return [compression for compression in self.compressions if compression.turn == turn]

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

    def text(self, ids: list[int]) -> str:
        """The ids as text, or as numbers if the run has no tokenizer."""
        return self.vocabulary.decode(ids) if self.vocabulary else " ".join(map(str, ids))


def load_replay(store: Store, trajectory_id: str) -> Replay | None:
    replay = next(iter(store.fetch("replay_trajectory", Replay, id=trajectory_id)), None)
    if replay is None:
        return None
    key = {"run": replay.run, "id": trajectory_id}
    replay.turns = store.fetch("replay_turns", Turn, **key)
    replay.calls = store.fetch("replay_calls", Call, **key)
    replay.compressions = store.fetch("replay_compressions", Compression, **key)
    replay.sequences = store.fetch("replay_sequences", Sequence, **key)
    replay.rewards = store.fetch("replay_rewards", Reward, **key)
    if replay.tokenizer and replay.tokenizer.isalnum():
        replay.vocabulary = _load_vocabulary(store.runs[replay.run].directory.asset("tokenizers", replay.tokenizer))
    return replay


@functools.lru_cache(maxsize=4)
def _load_vocabulary(path: Path) -> Vocabulary | None:
    try:
        return Vocabulary(path.read_text(encoding="utf-8"))
    except Exception:  # `tokenizers` raises the bare class for a file that it cannot parse.
        return None
