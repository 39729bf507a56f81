"""Findings, one by one and in groups, and the `findings` view. catalogue/ declares their kinds."""

from dataclasses import dataclass, fields

import duckdb

from rollscope.queries.checks.catalogue import BY_QUERY, KINDS
from rollscope.queries.checks.declaration import SEVERITIES, findings_sql
from rollscope.queries.store import Views
from rollscope.queries.store.scopes import literal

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


_COLUMNS = {field.name: "BIGINT" if field.type == int | None else "TEXT" for field in fields(Finding)}


def _define_view(connection: duckdb.DuckDBPyConnection, _: object) -> None:
    """DuckDB plans a view when it is created, which for all checks takes a second. So they are put in afterwards."""
    no_rows = "SELECT " + ", ".join(f"NULL AS {name}" for name in _COLUMNS)
    typed = ", ".join(f"{name}::{kind} AS {name}" for name, kind in _COLUMNS.items())
    union = " UNION ALL ".join(f"({findings_sql(checks)})" for checks in BY_QUERY.values())
    connection.execute(f"""
        CREATE MACRO stored.checks() AS {literal(no_rows)};
        CREATE VIEW all_findings AS SELECT {typed} FROM query(stored.checks());  -- of abandoned attempts too
        CREATE VIEW findings AS FROM all_findings
            ANTI JOIN (SELECT run, trajectory_id FROM stored.trajectories WHERE superseded) USING (run, trajectory_id);
        CREATE OR REPLACE MACRO stored.checks() AS {literal(union)};
    """)


FINDINGS_VIEW = Views(("findings",), _define_view)
