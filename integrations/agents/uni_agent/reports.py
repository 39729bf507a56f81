"""What the framework's worker and the runner tell the gateway about an episode, and how it gets there."""

import asyncio
import os
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from rollscope.tracer.format.records import Status
from rollscope.tracer.losses import Losses
from rollscope.tracer.stuck.stacks import task_stack
from rollscope.tracer.text import describe_error, format_traceback

# The key in a session's metadata under which the gateway gets the episode's identity.
IDENTITY = "rollscope"
# A tool's result has to reach the gateway before the request that shows it. This bounds the wait for that.
RECEIPT_SECONDS = 1.0
STACK_SECONDS = 2.0
# With many episodes in one process their stacks are read less often, to keep to about this share of a core.
STACK_SHARE = 0.005

Side = Literal["framework", "runner"]


class Failure(NamedTuple):
    status: Status
    error: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Ray wraps a task's error in one whose message is the remote traceback."""
        cause = getattr(error, "cause", None)
        status: Status = "error" if isinstance(error, Exception) else "cancelled"
        return cls(status, describe_error(cause if isinstance(cause, Exception) else error), format_traceback(error))


class Chain(NamedTuple):
    prompt_ids: list[int]
    response_ids: list[int]
    mask: list[int]
    logprobs: list[float] | None
    metadata: dict[str, Any]


@dataclass
class ToolboxOpened:
    pass


@dataclass
class CallStarted:
    key: str
    tool: str
    arguments: object


@dataclass
class CallEnded:
    key: str
    result: str | None
    failure: Failure | None


@dataclass
class Waiting:
    side: Side
    stack: list[str]
    process: str = field(default_factory=lambda: f"process {os.getpid()} on {socket.gethostname()}")


@dataclass
class Scoring:
    pass


@dataclass
class Ended:
    failure: Failure | None = None
    chains: list[Chain] = field(default_factory=list)
    reward: float | None = None
    reward_info: dict[str, Any] = field(default_factory=dict)  # as the runner posted it
    reward_extra_info: Any = None


Report = ToolboxOpened | CallStarted | CallEnded | Waiting | Scoring | Ended

# This process has no recorder, so its losses travel with its reports.
losses = Losses()
_reported_losses: Counter[str] = Counter()
_current: "ContextVar[Link | None]" = ContextVar("rollscope_episode", default=None)


def current_link() -> "Link | None":
    return _current.get()


@dataclass(eq=False)
class Link:
    """The way to an episode's gateway. It leads nowhere until the session has been created."""

    identity: dict[str, Any] = field(default_factory=dict)
    session_id: str = ""
    gateway: Any = None
    is_responsive: bool = True  # The gateway has confirmed every report in time.

    def send(self, report: Report) -> Any:
        return self.gateway and _send(self.gateway, [(self.session_id, report)])

    async def deliver(self, report: Report) -> None:
        """Send, and wait for the receipt. A gateway that was slow once is not waited for again."""
        if (receipt := self.send(report)) is not None and self.is_responsive:
            try:
                await asyncio.wait_for(receipt, RECEIPT_SECONDS)
            except Exception:  # The agent's next request fails by itself if the gateway has died.
                self.is_responsive = False

    @contextmanager
    def entered(self, side: Side) -> Iterator[None]:
        """Make this the episode of the running task, and keep its gateway told where that task waits."""
        token = _current.set(self)
        _sampler.add(self, side)
        try:
            yield
        finally:
            _sampler.remove(self)
            _current.reset(token)


def _send(gateway: Any, reports: list[tuple[str, Report]]) -> Any:
    with losses.guard("a report to uni-agent's gateway"):
        new_losses = Counter(losses.counts) - _reported_losses
        receipt = gateway.rollscope_report.remote(reports, dict(new_losses))
        _reported_losses.update(new_losses)
        return receipt


@dataclass
class _Watched:
    side: Side
    task: "asyncio.Task[Any]"
    stack: list[str] = field(default_factory=list)  # the latest that was sent


class _StackSampler:
    """A thread, so that it still reports when an episode blocks its event loop."""

    def __init__(self) -> None:
        self._watched: dict[Link, _Watched] = {}
        self._thread: threading.Thread | None = None

    def add(self, link: Link, side: Side) -> None:
        with losses.guard("where an episode waits"):
            if task := asyncio.current_task():
                self._watched[link] = _Watched(side, task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="rollscope-stacks", daemon=True)
                self._thread.start()

    def remove(self, link: Link) -> None:
        if (watched := self._watched.pop(link, None)) and watched.stack:
            link.send(Waiting(watched.side, []))

    def _run(self) -> None:
        while True:
            started = time.thread_time()
            with losses.guard("where an episode waits"):
                self._sample()
            time.sleep(max(STACK_SECONDS, (time.thread_time() - started) / STACK_SHARE))

    def _sample(self) -> None:
        changed: dict[Any, list[tuple[str, Report]]] = defaultdict(list)
        for link, watched in self._watched.copy().items():
            stack = task_stack(watched.task)
            if link.gateway is not None and stack != watched.stack and link in self._watched:
                watched.stack = stack
                changed[link.gateway].append((link.session_id, Waiting(watched.side, stack)))
        for gateway, reports in changed.items():
            _send(gateway, reports)


_sampler = _StackSampler()
