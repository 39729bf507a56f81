"""What is worth a look in a run. Each kind of finding is a file in sql/findings/. See docs/findings.md."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollscope.queries.store import Store

SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    run: str
    kind: str
    severity: str
    step: int | None
    trajectory_id: str | None
    turn: int | None
    detail: str
    sequence: int | None
    token: int | None  # counted from the start of the prompt
    group_id: str | None
    signature: str | None  # what findings of one cause have in common
    advice: str

    @property
    def link(self) -> str | None:
        """Its place in the dashboard."""
        places = {"trajectory": self.trajectory_id, "turn": self.turn, "sequence": self.sequence, "token": self.token}
        query = "&".join(f"{name}={value}" for name, value in places.items() if value is not None)
        return f"/replay?{query}" if self.trajectory_id else None


@dataclass(frozen=True)
class FindingGroup:
    """The findings of one kind and signature."""

    kind: str
    severity: str
    signature: str | None
    count: int
    rollouts: int
    by_step: dict[int, int]
    example: Finding  # from the latest step

    @property
    def steps(self) -> list[int]:
        return sorted(self.by_step)

    @property
    def advice(self) -> str:
        return self.example.advice


def list_findings(
    store: Store,
    run: str,
    *,
    step: int | None = None,
    trajectory_id: str | None = None,
    kind: str | None = None,
    limit: int | None = None,
) -> list[Finding]:
    """The most severe first, and then the newest."""
    return store.fetch("findings_list", Finding, run=run, step=step, id=trajectory_id, kind=kind, limit=limit)


def summarise(store: Store, run: str, steps: Iterable[int | None] | None = None) -> list[FindingGroup]:
    """The most severe first, and then the most frequent. None among `steps` stands for findings without a step."""
    rows = store.fetch("findings_summary", dict, run=run, steps=None if steps is None else list(steps))
    groups = [
        FindingGroup(**row | {"by_step": row["by_step"] or {}, "example": Finding(**row["example"])}) for row in rows
    ]
    return sorted(groups, key=lambda g: (SEVERITIES.index(g.severity), -g.count, g.kind, g.signature or ""))
