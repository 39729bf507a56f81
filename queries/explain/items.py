"""What `explain` answers with."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from rollscope.queries.checks.catalogue import KINDS
from rollscope.queries.checks.findings import Finding


@dataclass(frozen=True)
class Curve:
    """Curves with one title belong in one chart."""

    title: str
    run: str
    steps: tuple[int, ...]
    values: tuple[float | None, ...]
    unit: str = ""  # "%" for shares
    label: str = ""
    validate: bool = False


@dataclass(frozen=True)
class Example:
    trajectory_id: str
    step: int | None
    has_it: bool  # False for a rollout to compare with, if possible of the same prompt
    reward: float | None
    turn: int | None
    excerpt: str
    evidence: str | None  # words to highlight

    @property
    def link(self) -> str:
        places = {"trajectory": self.trajectory_id, "turn": self.turn}
        return "/replay?" + urlencode({name: value for name, value in places.items() if value is not None})


@dataclass
class Item:
    """One story. Its sentences quote recorded text, which is untrusted."""

    subject: str  # its kind, unless it raises a warning
    sentences: list[str]
    onset_step: int | None = None
    cause: str = "unknown"  # model, world or unknown
    warnings: dict[str, str] = field(default_factory=dict)  # by kind of finding, the sentence that says so
    curves: list[Curve] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    interest: float = 1.0  # orders the items that raise no warning
    is_symptom: bool = False  # It follows from something else, and so comes after any warning that names a cause.

    @property
    def kind(self) -> str:
        return next(iter(self.warnings), self.subject)

    @property
    def severity(self) -> str:
        return "warning" if self.warnings else "info"

    @property
    def summary(self) -> str:
        return " ".join(self.sentences)

    @property
    def advice(self) -> str | None:
        return KINDS[self.kind].advice if self.warnings else None

    @property
    def trajectory_ids(self) -> list[str]:
        return [example.trajectory_id for example in self.examples if example.has_it]

    @property
    def link(self) -> str | None:
        return self.examples[0].link if self.examples else None

    def as_json(self) -> dict[str, Any]:
        fields = ("kind", "severity", "summary", "onset_step", "trajectory_ids", "cause", "sentences", "advice", "link")
        return {name: getattr(self, name) for name in fields} | {
            "warnings": list(self.warnings),
            "counterexample_ids": [example.trajectory_id for example in self.examples if not example.has_it],
        }


@dataclass
class Explanation:
    run: str
    items: list[Item]  # the most important first
    unseen: list[str]  # what could not be looked at, and why
    steps: int
    rollouts: int

    @property
    def timeline(self) -> list[Item]:
        """The items that have an onset, the earliest first."""
        return sorted(
            (item for item in self.items if item.onset_step is not None), key=lambda item: item.onset_step or 0
        )

    @property
    def findings(self) -> list[Finding]:
        """One for each warning, at its onset."""
        return [self._finding(item, kind, detail) for item in self.items for kind, detail in item.warnings.items()]

    def _finding(self, item: Item, kind: str, detail: str) -> Finding:
        trajectory_id, turn = next(((each.trajectory_id, each.turn) for each in item.examples), (None, None))
        signature = re.sub(r"\d+(\.\d+)?", "#", detail)[:160]
        place = item.onset_step, trajectory_id, turn
        return Finding(self.run, kind, "warning", *place, detail, None, None, None, signature, KINDS[kind].advice)
