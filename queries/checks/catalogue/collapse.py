"""Early warnings.

They look across steps, so `rollscope explain` works them out and the `findings` view does not have them.
"""

from rollscope.queries.checks.declaration import Check


def _warning(kind: str, meaning: str, advice: str) -> Check:
    return Check(kind, "warning", meaning, advice, by_step=False, is_sql=False)


CHECKS = [
    _warning(
        "reward_shortcut",
        "One behaviour earns the top reward almost every time, whatever the prompt",
        "Read a few of these rollouts. If they do not solve the task, fix the reward, and go back to a checkpoint "
        "from before the behaviour spread.",
    ),
    _warning(
        "reward_from_tool_text",
        "The reward goes to text that a tool returned and the model's answer lacks",
        "verl's `solution_str` holds both the model's replies and the tools' results. Score only the one you mean.",
    ),
    _warning(
        "fault_rewarded",
        "Failing, repeating or being truncated goes with a higher advantage",
        "Run the reward function on one of these rollouts by hand.",
    ),
    _warning(
        "scorer_timeout",
        "The slowest scorings stop at one time, and all give the same reward",
        "If a queue or a slow machine uses that time up, right answers are scored as wrong. Start the timeout "
        "after the queue, or leave such rollouts out of the update.",
    ),
    _warning(
        "failures_growing",
        "A tool, the scorer or the rollout itself fails more than it did",
        "Training takes these failures for the model's own. Fix them before it learns to avoid the tool.",
    ),
    _warning(
        "bad_calls_growing",
        "More calls are malformed, dropped, or of unknown tools",
        "The model is losing the call format. Check that the reward charges for that, and the learning rate.",
    ),
    _warning(
        "repetition_growing",
        "More rollouts repeat their words or their calls",
        "The policy is degenerating. Go back to a checkpoint from before the onset, and lower the learning rate "
        "or charge for repeats.",
    ),
    _warning(
        "truncation_growing",
        "Over 10% of rollouts now hit the limit on length or turns",
        "Raise the limit, or charge for length before it is reached.",
    ),
    _warning(
        "length_drifting",
        "Responses became much longer or shorter, and reward did not gain from it",
        "Read a few from before and after. Check how the loss is averaged over tokens, and any length penalty.",
    ),
    _warning(
        "behaviour_dying",
        "The model has nearly stopped something that most rollouts did",
        "If the task needs it, check whether the reward charges for it, or pays as well without it.",
    ),
    _warning(
        "reward_falling",
        "Reward fell by more than it drifts",
        "Compare a rollout from before the onset with one from after it.",
    ),
    _warning(
        "reward_jump",
        "Reward rose at once, and not through anything that the model did",
        "A model does not learn in one step. Check the scorer, the tools and the data.",
    ),
    _warning(
        "slowdown",
        "A tool or the scorer takes several times as long as it did",
        "Check its server's load. The Tools page has its times by step.",
    ),
    _warning(
        "validation_parting",
        "Training reward rose and validation did not, or validation alone fell",
        "The model may be fitting the training prompts or the reward, and not the task.",
    ),
    _warning(
        "reward_spread_vanishing",
        "The rollouts of a group have stopped differing in reward",
        "Groups without spread give no gradient. Raise the temperature, or filter and replace such prompts.",
    ),
    _warning(
        "entropy_collapse",
        "The policy's entropy fell to a small part of what it was, or shot up",
        "Check the learning rate, the upper clip ratio and the entropy coefficient.",
    ),
    _warning(
        "gradient_spikes",
        "The gradient norm spiked repeatedly or is not finite, or most tokens are clipped",
        "Look for improbable tokens in those steps, such as after a tool's result, and lower the learning rate.",
    ),
    _warning(
        "mismatch_growing",
        "The engine's and the trainer's probabilities are drifting apart",
        "Check the weight sync and the engine's precision, or switch on verl's rollout correction.",
    ),
]
