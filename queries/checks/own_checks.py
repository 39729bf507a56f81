"""Checks that users write: functions of a rollout, whose results `rollscope scan` keeps as labels."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

from rollscope.queries.cells import plain
from rollscope.queries.checks.declaration import SEVERITIES, Severity
from rollscope.queries.conversation.replay import Replay
from rollscope.tracer.secrets import mask
from rollscope.tracer.text import storable

LONGEST_VALUE = 10_000  # characters of JSON


class Noted(NamedTuple):
    """A check's result together with its reason, which becomes the label's `note`."""

    value: object
    note: str


@dataclass
class OwnCheck:
    """Calling it calls its function. A subclass can bring its own source and version, and sample the rollouts."""

    function: Callable[[Replay], Any]
    finding: Severity | None = None
    name: str = ""
    source: str = "check"
    digest: str = ""  # of all that its results depend on. A scan fills it in from the file.
    is_remote: bool = False  # It only waits for a server, so it runs in the scan's own `threads`, never on Ray.
    threads: int = 1

    def __post_init__(self) -> None:
        if self.finding is not None and self.finding not in SEVERITIES:
            raise ValueError(f"finding={self.finding!r} is no severity. Choose from: {', '.join(SEVERITIES)}.")

    def __call__(self, rollout: Replay) -> Any:
        return self.function(rollout)

    def choose(self, unseen: Collection[str], seen: int) -> Collection[str]:
        """The rollouts to look at, given how many it has looked at before."""
        return unseen

    def announce(self, rollouts: Iterable[Replay]) -> str | None:
        """What to tell the user before it starts. It gets the rollouts that it chose."""
        return None

    def account(self) -> str | None:
        """What to tell the user afterwards."""
        return None


@overload
def check(function: Callable[[Replay], Any], /) -> OwnCheck: ...
@overload
def check(*, finding: Severity | None = None) -> Callable[[Callable[[Replay], Any]], OwnCheck]: ...
def check(function: Callable[[Replay], Any] | None = None, /, *, finding: Severity | None = None) -> Any:
    """Marks `def name(rollout)` as a check. A result other than None becomes the label `name`.

    With `finding="warning"`, or "error" or "info", a true result is also a finding.
    """

    def mark(function: Callable[[Replay], Any]) -> OwnCheck:
        if not callable(function):
            raise TypeError('Write @check, or @check(finding="warning"), above a function.')
        name = getattr(function, "__name__", "")
        return OwnCheck(function, finding, name if name.isidentifier() else "")

    return mark if function is None else mark(function)


def as_label_value(value: object) -> str:
    """Strict JSON, without credentials. Raises `ValueError` for a value that JSON cannot hold, or that is too long."""

    def simpler(item: Any) -> Any:
        if hasattr(item, "tolist"):  # numpy's and torch's
            return item.tolist()
        if isinstance(item, set | frozenset):
            return sorted(item, key=str)
        if type(item).__module__ in ("decimal", "datetime", "uuid"):
            return plain(item)
        raise TypeError(f"A label cannot be a {type(item).__name__}. Give a bool, a number, a text, a list or a dict.")

    try:
        text = json.dumps(plain(json.loads(json.dumps(value, default=simpler))), ensure_ascii=False)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if len(text) > LONGEST_VALUE:
        raise ValueError(f"Its value has {len(text):,} characters, and a label takes at most {LONGEST_VALUE:,}.")
    return mask(storable(text))
