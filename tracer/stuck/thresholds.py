"""How long a call may be open before it counts as stuck."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Literal

from rollscope.tracer.format.records import RewardRow, Row, SpanRow, ToolCallRow, TurnRow

CallKind = Literal["tool", "generate", "reward"]

# A long answer from a busy server takes minutes, which a tool or a scorer seldom should.
FLOOR: dict[CallKind, float] = {"tool": 30.0, "reward": 30.0, "generate": 180.0}
WITHOUT_HISTORY: dict[CallKind, float] = {"tool": 50.0, "reward": 50.0, "generate": 600.0}
# Times the 99th percentile. Of log-normal latencies with sigma 1.5, one in 10,000 is slower than that.
HEADROOM = 8
MIN_HISTORY = 20
KEPT_HISTORY = 1000

_KINDS: dict[type, CallKind] = {ToolCallRow: "tool", TurnRow: "generate", RewardRow: "reward"}


def identify(row: Row) -> tuple[CallKind, str] | None:
    """The kind and the name of a call, or None for a row that is no call."""
    kind = _KINDS.get(type(row))
    return kind and (kind, getattr(row, "tool", None) or getattr(row, "name", ""))


def by_name(seconds: float | Mapping[str, float] | None) -> dict[str, float]:
    if isinstance(seconds, Mapping):
        return {str(name): float(value) for name, value in seconds.items()}
    return {} if seconds is None else {"default": float(seconds)}


def threshold(kind: CallKind, name: str, configured: Mapping[str, float], slow_seconds: Mapping[str, float]) -> float:
    for key in (name, kind, "default"):
        if key in configured:
            return configured[key]
    slow = slow_seconds.get(f"{kind} {name}")
    return WITHOUT_HISTORY[kind] if slow is None else max(FLOOR[kind], HEADROOM * slow)


class History:
    """How long the latest successful calls took. Failures are left out, or an outage would teach patience."""

    def __init__(self) -> None:
        self._seconds: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT_HISTORY))
        self._changed: set[str] = set()
        self._slow: dict[str, float] = {}

    def add(self, row: SpanRow, queued_seconds: float) -> None:
        if row.status == "ok" and (identity := identify(row)):
            key = " ".join(identity)
            self._seconds[key].append(((row.ended_at or 0) - (row.started_at or 0)) / 1e6 - queued_seconds)
            self._changed.add(key)

    def slow_seconds(self) -> dict[str, float]:
        """The 99th percentile of each. It is never the very slowest, which may be a hang that ended."""
        changed, self._changed = self._changed, set()
        for key in changed.copy():
            seconds = sorted(self._seconds[key].copy())
            if len(seconds) >= MIN_HISTORY:
                self._slow[key] = seconds[int(0.99 * (len(seconds) - 1))]
        return self._slow.copy()
