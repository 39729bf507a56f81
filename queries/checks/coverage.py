"""How much of what a run trained on the token audit could check."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from rollscope.queries.store import Store
from rollscope.queries.store.step_cache import Step, fetch_by_step


@dataclass(frozen=True)
class Coverage:
    """Of the training rollouts that have ended well. Those that have not ended are only counted."""

    trained_tokens: int = 0
    audited_tokens: int = 0
    rollouts_without_tokens: int = 0  # such as those that were imported from text
    is_final: bool = True  # False while some steps are still to be read
    running_rollouts: int = 0

    @property
    def is_complete(self) -> bool:
        return self.audited_tokens == self.trained_tokens and not self.rollouts_without_tokens

    @property
    def sentence(self) -> str:
        """Empty if there is no such rollout yet."""
        parts = []
        if self.audited_tokens < self.trained_tokens:
            share = 1000 * self.audited_tokens // self.trained_tokens / 10  # rounded down, so never 100%
            parts.append(
                f"The token audit checked {self.audited_tokens:,} of {self.trained_tokens:,} trained tokens "
                f"({share:g}%). The rest were not audited."
            )
        elif self.trained_tokens:
            parts.append(f"The token audit checked all {self.trained_tokens:,} trained tokens (100%).")
        if count := self.rollouts_without_tokens:
            subject = "1 rollout has" if count == 1 else f"{count:,} rollouts have"
            parts.append(f"{subject} no training sequence on record, so nothing there was audited.")
        if count := self.running_rollouts:
            subject = "1 rollout has" if count == 1 else f"{count:,} rollouts have"
            parts.append(f"{subject} not ended. `rollscope stuck` says whether any is held up.")
        return " ".join(parts)


@dataclass(frozen=True)
class _StepCoverage(Coverage):
    run: str = ""
    step: Step = None


def audit_coverage(
    store: Store, run: str, steps: Iterable[Step] | None = None, *, patience: float | None = None
) -> Coverage:
    """Each step is read again only when it has changed. `patience` is as for `gather`."""
    found = fetch_by_step(store, run, "store/audit_coverage", _StepCoverage, steps=steps, patience=patience)
    return replace(_total(found.rows), is_final=found.is_final)


def coverage_of_runs(store: Store, steps: Collection[Step] | None = None) -> dict[str, Coverage]:
    """Of every run, in one query."""
    by_run = defaultdict(list)
    for row in store.fetch("store/audit_coverage", _StepCoverage, steps=steps):
        by_run[row.run].append(row)
    return {run: _total(by_run[run]) for run in store.runs}


def _total(rows: list[_StepCoverage]) -> Coverage:
    return Coverage(
        trained_tokens=sum(row.trained_tokens for row in rows),
        audited_tokens=sum(row.audited_tokens for row in rows),
        rollouts_without_tokens=sum(row.rollouts_without_tokens for row in rows),
        running_rollouts=sum(row.running_rollouts for row in rows),
    )
