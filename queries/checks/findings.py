"""Findings, one by one and in groups, and the `findings` view. catalogue/ declares their kinds."""

from dataclasses import dataclass

import duckdb

from rollscope.queries.checks.catalogue import BY_QUERY, KINDS
from rollscope.queries.checks.declaration import SEVERITIES, findings_sql
from rollscope.queries.store import Views

__all__ = ["FINDINGS_VIEW", "KINDS", "SEVERITIES", "Finding", "FindingGroup"]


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


def _define_view(connection: duckdb.DuckDBPyConnection, _: object) -> None:
    union = " UNION ALL ".join(f"({findings_sql(checks)})" for checks in BY_QUERY.values())
    connection.execute(f"CREATE VIEW all_findings AS {union}")  # Those of abandoned attempts too.
    connection.execute(
        "CREATE VIEW findings AS FROM all_findings "
        "ANTI JOIN (SELECT run, trajectory_id FROM stored.trajectories WHERE superseded) USING (run, trajectory_id)"
    )


FINDINGS_VIEW = Views(("findings",), _define_view)
