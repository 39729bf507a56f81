"""The token audit."""

from rollscope.queries.checks.declaration import Check

CHECKS = [
    Check(
        "trained_not_generated",
        "error",
        meaning="Mask 1 on a token that the model did not generate in that context: a wrong mask, or a rewritten "
        "history",
        advice="Give mask 1 to the ids that generate() returned, and 0 to all that the loop adds.",
    ),
    Check(
        "trained_twice",
        "error",
        meaning="A reply has mask 1 in two sequences",
        advice="Give mask 0 to the tokens that a sequence carries over from an earlier one.",
    ),
    Check(
        "misaligned_sequence",
        "error",
        meaning="Ids, mask and logprobs differ in length",
        advice="Extend and cut response_ids, response_mask and response_logprobs together. Tool tokens need a "
        "logprob of 0.",
    ),
    Check(
        "logprobs_out_of_step",
        "error",
        meaning="A trained token has another logprob than the server gave it",
        advice="Keep response_logprobs in step with response_ids: the server's value for each generated token, and 0"
        " for the rest.",
    ),
    Check(
        "generated_not_trained",
        "warning",
        meaning="A reply does not train whole. A cut at the length limit is exempt, as are its last two tokens if "
        "more follows, since some token builders replace them.",
        advice="Check where the mask begins. A loop that drops or rewrites a reply must first return it in a "
        "sequence of its own.",
    ),
    Check(
        "nothing_trained",
        "warning",
        meaning="No token of the rollout has mask 1",
        advice="Unless the loop masks such rollouts on purpose, give mask 1 to the ids that generate() returned.",
    ),
    Check(
        "logprob_mismatch",
        "warning",
        meaning="The trainer's logprobs differ from the engine's: by a KL (k3) above 0.1 over a turn, or by more than"
        " 5 at one token",
        advice="If one turn or tool stands out, check its tokens and images. If all do, check precision and stale "
        "weights, or turn on algorithm.rollout_correction.",
    ),
    Check(
        "undeclared_compression",
        "warning",
        meaning="The loop [rewrote its context](compression.md#in-any-other-loop) without saying so",
        advice="Extend the ids that the server returned, and do not render the chat again. If the rewrite is meant, "
        "declare it with trajectory.compression().",
    ),
]
