"""How the job ended, where it did not end well."""

from rollscope.queries.checks.declaration import Check

CHECKS = [
    Check(
        "trainer_crash",
        "error",
        meaning="The trainer raised, or a worker did while it joined its rollouts into a batch",
        advice="The whole traceback is in `phases`: SELECT step, name, traceback FROM phases WHERE status = 'error'",
    ),
    Check(
        "trainer_killed",
        "warning",
        meaning="The trainer's process ended in the middle of a phase, with no exception",
        advice="Unless you stopped the job, look in that node's log for a preemption or a kill for lack of memory.",
    ),
]
