"""Finds text in rollouts: in all that the model saw and said, and in calls, results and errors. Case is ignored."""

import functools
import re
from dataclasses import dataclass

from rollscope.queries.by_step import Step
from rollscope.queries.spelling import load_speller
from rollscope.queries.store import Store

MARGIN = 50  # characters around a hit


@dataclass(frozen=True)
class Hit:
    """Where a rollout first meets a filter."""

    trajectory_id: str
    turn: int | None
    excerpt: str


@dataclass(frozen=True)
class _TurnTokens:
    trajectory_id: str
    turn: int
    tokenizer: str
    ids: list[int]


def search(store: Store, run: str, steps: list[Step], text: str) -> list[Hit]:
    hits = store.fetch("rollouts/search_text", Hit, run=run, steps=steps, text=text, margin=MARGIN)
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    speller_of = functools.cache(functools.partial(load_speller, store, run))
    for step in steps:  # One at a time, as a step's tokens can take tens of megabytes.
        for turn in store.stream("rollouts/search_tokens", _TurnTokens, run=run, steps=[step]):
            speller = speller_of(turn.tokenizer)
            spelled = speller.spell(turn.ids) if speller else ""
            # The plain test is several times as quick as the pattern, which only finds the place.
            if text.lower() in spelled.lower() and (match := pattern.search(spelled)):
                excerpt = spelled[max(match.start() - MARGIN, 0) : match.end() + MARGIN]
                hits.append(Hit(turn.trajectory_id, turn.turn, excerpt))
    latest_first = sorted(hits, key=lambda hit: -1 if hit.turn is None else hit.turn, reverse=True)
    return list({hit.trajectory_id: hit for hit in latest_first}.values())
