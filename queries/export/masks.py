"""Finds the credentials that the token ids of a step's rollouts spell."""

from collections import defaultdict

from rollscope.queries.conversation.masks import Masks, ShownResult, find_masks, masked_text
from rollscope.queries.conversation.vocabularies import load_vocabulary
from rollscope.queries.export.selection import within
from rollscope.queries.export.steps import turn_texts
from rollscope.queries.store import Store
from rollscope.tracer.secrets import MASK


def masks_of_step(store: Store, run: str, step: int | None, ids: list[str]) -> dict[str, Masks]:
    """For those of the rollouts `ids` that have any."""
    texts = defaultdict(list)
    for call in store.fetch("export/masked_calls", dict, **within(run, step), ids=ids, mask=MASK):
        texts[call["trajectory_id"], call["next_turn"]].append(masked_text(call["result"], call["delivered"]) or "")
    shown: dict[str, list[ShownResult]] = defaultdict(list)
    for turn in turn_texts(store, run, step, list({rollout for rollout, _ in texts})) if texts else ():
        own = texts.get((turn.trajectory_id, turn.turn))
        if own and turn.new_prompt_ids and (vocabulary := load_vocabulary(store, run, turn.tokenizer)):
            prompt = vocabulary.decode(turn.new_prompt_ids)
            shown[turn.trajectory_id] += [ShownResult(turn.turn, text, prompt) for text in own]
    return {rollout: find_masks(results) for rollout, results in shown.items()}
