"""One turn's context token by token, for a rollout that is still running or whose turn no training sequence holds."""

from rollscope.queries.conversation.replay import Replay
from rollscope.queries.conversation.trained_tokens import Origin, TrainedSequence


def context_of(replay: Replay, turn: int | None) -> TrainedSequence | None:
    """Its prompt and output, with no mask. None if their ids are not on record."""
    if (last := replay.turn_at(turn)) is None:
        return None
    prompt = replay.prompt_ids(last)
    if prompt is None or not (ids := prompt + last.output_ids):
        return None
    line = [last]
    while line[-1].shared_tokens and (parent := replay.parent_of(line[-1])):
        line.append(parent)
    origins: list[Origin] = []
    logprobs: list[float | None] = []
    for each in reversed(line):
        added, generated = len(each.new_prompt_ids), len(each.output_ids)
        context = Origin("carried_over" if replay.compressions_of(each.turn) else "prompt")
        origins[each.shared_tokens :] = [context] * added + [Origin("generated", each.turn)] * generated
        sampled: list[float | None] = [*(each.logprobs or []), *[None] * generated]
        logprobs[each.shared_tokens :] = [None] * added + sampled[:generated]
    nothing = [None] * len(ids)
    return TrainedSequence(0, len(ids) - generated, ids, [*nothing], origins, logprobs, [*nothing], [*nothing], None)
