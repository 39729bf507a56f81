"""What is worth a look in a run. Each kind of finding is a file in sql/findings/. See docs/findings.md."""

import re
from dataclasses import dataclass

from rollscope.queries.sql_files import read_sql
from rollscope.queries.store import CHECKS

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


def kinds_of(check: str) -> list[str]:
    """What a check can report: the names that it selects after its severity, as `kind`."""
    selected = re.findall(r"(?s)AS severity,(.*?)AS kind", read_sql(f"checks/{check}"))
    return re.findall(r"'([a-z]+(?:_[a-z]+)+)'", selected[0])


KINDS = sorted({kind for check in CHECKS for kind in kinds_of(check)})
