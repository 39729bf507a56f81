"""How much of what a run trained on the token audit could check."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollscope.queries.store import Store
from rollscope.queries.store.step_cache import Step, gather


@dataclass(frozen=True)
class Coverage:
    """Of the training rollouts that have ended well."""

    step: Step = None
    trained_tokens: int = 0
    audited_tokens: int = 0
    rollouts_without_tokens: int = 0  # such as those that were imported from text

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
        return " ".join(parts)


def audit_coverage(store: Store, run: str, steps: Iterable[Step] | None = None) -> Coverage:
    def compute(batch: list[Step]) -> list[tuple[Step, Coverage]]:
        return [(row.step, row) for row in store.fetch("store/audit_coverage", Coverage, run=run, steps=batch)]

    rows = gather(store, run, "audit coverage", compute, steps=steps).rows
    return Coverage(
        trained_tokens=sum(row.trained_tokens for row in rows),
        audited_tokens=sum(row.audited_tokens for row in rows),
        rollouts_without_tokens=sum(row.rollouts_without_tokens for row in rows),
    )
