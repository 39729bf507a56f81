"""Finds text in rollouts: in all that the model saw and said, and in calls, results and errors. Case is ignored."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow.compute as pc

from rollscope.queries.conversation.token_bytes import load_speller
from rollscope.queries.sql_files import read_sql
from rollscope.queries.store import Store
from rollscope.queries.store.step_cache import Step

TURNS_AT_ONCE = 1024
MARGIN = 50  # characters around a hit


@dataclass(frozen=True)
class Hit:
    """Where a rollout first meets a filter."""

    trajectory_id: str
    turn: int | None
    excerpt: str


def search(store: Store, run: str, steps: list[Step], text: str) -> list[Hit]:
    hits = store.fetch("conversation/search_text", Hit, run=run, steps=steps, text=text, margin=MARGIN)
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    for trajectory_id, turn, spelled in _spelled_turns(store, run, steps):
        # The plain test is several times as quick as the pattern, which only finds the place.
        if text.lower() in spelled.lower() and (match := pattern.search(spelled)):
            hits.append(Hit(trajectory_id, turn, spelled[max(match.start() - MARGIN, 0) : match.end() + MARGIN]))
    latest_first = sorted(hits, key=lambda hit: -1 if hit.turn is None else hit.turn, reverse=True)
    return list({hit.trajectory_id: hit for hit in latest_first}.values())


def _spelled_turns(store: Store, run: str, steps: list[Step]) -> Iterator[tuple[str, int, str]]:
    """A run stores tokens and not their text, so each turn is spelled out again."""
    with store.scoped(run=run, steps=steps, line=store.line) as cursor:
        for batch in cursor.sql(read_sql("conversation/search_tokens")).to_arrow_reader(TURNS_AT_ONCE):
            for digest in batch["tokenizer"].unique():
                if speller := load_speller(store, run, digest.as_py()):
                    turns = batch.filter(pc.equal(batch["tokenizer"], digest))
                    names, numbers = turns["trajectory_id"].to_pylist(), turns["turn"].to_pylist()
                    yield from zip(names, numbers, speller.spell_all(turns["ids"]), strict=True)
