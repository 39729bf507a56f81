"""Announces each problem once when it starts, and once when all of its waits have ended."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rollscope.tracer.stuck.diagnosis import PROBLEM_STATES, OpenCall, Problem
from rollscope.tracer.text import one_line


@dataclass
class _Episode:
    problem: Problem
    seen_at: float
    waits: dict[str, OpenCall] = field(default_factory=dict)  # by span
    lost_a_wait: bool = False


class Episodes:
    def __init__(self, clear_after: float, was_lost: Callable[[OpenCall], bool] = lambda _: False) -> None:
        """A problem clears after `clear_after` seconds away, since others often join it a moment later.

        `was_lost` says of a span that is no longer open whether it went with its process.
        """
        self._clear_after, self._was_lost = clear_after, was_lost
        self._episodes: dict[tuple[object, ...], _Episode] = {}

    def update(self, problems: list[Problem], calls: list[OpenCall], now: float) -> list[str]:
        """`calls` is all that waits now, stuck or not."""
        current = {call.span_id: call for call in calls}
        # First, since it reads the run. If that fails, nothing has changed and no message is lost.
        waits = [call for episode in self._episodes.values() for call in episode.waits.values()]
        lost = {call.span_id for call in waits if call.span_id not in current and self._was_lost(call)}
        messages = []
        for problem in problems:
            episode = self._episodes.get(problem.key) or self._moved_from(problem)
            if episode is None:
                episode = self._episodes[problem.key] = _Episode(problem, now)
                messages.append(f"STUCK: {problem.describe()}")
            episode.problem = problem
            episode.waits |= {call.span_id: call for call in problem.calls}

        for key, episode in list(self._episodes.items()):
            for span, call in list(episode.waits.items()):
                if not _goes_on(call, current.get(span)):
                    episode.lost_a_wait |= span in lost
                    del episode.waits[span]
            if episode.waits:
                episode.seen_at = now
            elif now - episode.seen_at > self._clear_after:
                del self._episodes[key]
                subject = f"{episode.problem.headline} {one_line(episode.problem.calls[0].run)}".rstrip()
                is_lost = episode.lost_a_wait
                messages.append(f"LOST: {subject}: its process ended first" if is_lost else f"CLEARED: {subject}")
        return messages

    def _moved_from(self, problem: Problem) -> _Episode | None:
        """The episode that has one of these waits. A call that polls keeps changing its line, which is no news."""
        cause, spans = problem.calls[0].cause, {call.span_id for call in problem.calls}
        alike = (episode for episode in self._episodes.values() if episode.problem.calls[0].cause == cause)
        return next((episode for episode in alike if spans & episode.waits.keys()), None)


def _goes_on(announced: OpenCall, now: OpenCall | None) -> bool:
    """A call can stop being stuck while it still hangs, as when a neighbour starves it or its threshold grows."""
    if now is None:
        return False
    if now.state in PROBLEM_STATES or now.state == "starved":
        return True
    return announced.cause == "waiting" and now.waiting_since <= announced.waiting_since
