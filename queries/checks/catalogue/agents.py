"""What goes wrong between an agent framework's gateway and its trainer."""

from rollscope.queries.checks.declaration import Check

CHECKS = [
    Check(
        "split_rollout",
        "warning",
        meaning="A conversation went on, but its prompt was tokenised anew, so it trains as several rows",
        advice="Have the agent send each reply back as it got it, and use a chat template that leaves earlier "
        "replies as they were.",
    ),
]
