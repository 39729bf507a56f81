"""Tool calls."""

from rollscope.queries.checks.declaration import Check

CHECKS = [
    Check(
        "failed_call",
        "warning",
        meaning="A tool raised, timed out, or [reported a failure](own-loop.md#tools-that-report-failure). "
        "The signature is its error without numbers and ids.",
        advice="The model trains on this error as the tool's answer. Unless its own arguments caused it, fix the "
        "tool or its server.",
    ),
    Check(
        "malformed_call",
        "warning",
        meaning="The model wrote a call that cannot be read",
        advice="Check that multi_turn.format matches the chat template. verl ends a rollout whose only call it "
        "cannot read.",
        query="failed_call",
    ),
    Check(
        "unknown_tool",
        "warning",
        meaning="The model called a tool that does not exist",
        advice="Check that the prompt and the tool config use the same names.",
        query="failed_call",
    ),
    Check(
        "dropped_call",
        "warning",
        meaning="A call was parsed and never run",
        advice="Raise the limit that is named, or tell the model of it in the prompt.",
        query="failed_call",
    ),
    Check(
        "cut_result",
        "warning",
        meaning="The model was not shown the whole result",
        advice="Raise multi_turn.max_tool_response_length, which is 256 characters by default, or have the tool "
        "return less.",
    ),
    Check(
        "repeated_result",
        "warning",
        meaning="A custom loop put a result into the next prompt more than once",
        advice="Have the loop append each result once.",
    ),
    Check(
        "looping_call",
        "warning",
        meaning="The same call got the same result four times in a rollout, or the same error three times",
        advice="Unless the tool is one to poll, make its answer say what to do differently, or have the reward "
        "charge for repeats.",
    ),
    Check(
        "undelivered_result",
        "info",
        meaning="A tool ran, and the model never saw its result",
        advice="If the rollout ended there, raise data.max_response_length. If a compression took it, set "
        "keep_last_n_observations to 1 or more.",
    ),
    Check(
        "forgotten_result",
        "info",
        meaning="A call was repeated, with the same result, after a compression had removed the first",
        advice="Keep more results in the context, or have the summary keep this one.",
    ),
]
