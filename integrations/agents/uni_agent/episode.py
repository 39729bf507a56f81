"""One episode as its gateway records it, from the agent's requests and the other processes' reports."""

from typing import Any

from rollscope.integrations.agents.chat import ChatRollout
from rollscope.integrations.agents.uni_agent import reports
from rollscope.tracer import Reward, ToolCall, Trajectory
from rollscope.tracer.format.records import EndReason
from rollscope.tracer.operations import Operation
from rollscope.tracer.text import storable


class Episode:
    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory, self.chat = trajectory, ChatRollout(trajectory)
        trajectory.task = None  # It runs in another process.
        self.contexts: dict[int, str] = {}  # by uni-agent's chain id
        self.last_finish_reason: str | None = None
        self._chains_begun = 0
        self._observed: dict[str, ToolCall] = {}
        self._waits: dict[reports.Side, reports.Waiting] = {}
        self._reward: Reward | None = None

    def context_of(self, chain_id: int | None) -> str:
        """A new chain gets its id only with its first reply, so the name is ours."""
        if chain_id in self.contexts:
            return self.contexts[chain_id]
        self._chains_begun += 1
        return f"chain {self._chains_begun}"

    def take(self, report: reports.Report) -> None:
        match report:
            case reports.ToolboxOpened():
                self.chat.observes_calls = True
            case reports.CallStarted(key, tool, arguments):
                self._observed[key] = self.chat.observe(tool, arguments)
            case reports.CallEnded(key, result, failure) if call := self._observed.pop(key, None):
                call.returned(result)
                _end(call, failure)
            case reports.Waiting(side):
                self._waits[side] = report
            case reports.Scoring():
                self.chat.close()
                self._reward = self.trajectory.reward()
                self._reward.task = None
            case reports.Ended():
                self._finish(report)
        self.show_stack()

    def show_stack(self) -> None:
        """Give the watchdog the place where the episode waits."""
        runner = self._waits.get("runner")
        if (wait := runner if runner and runner.stack else self._waits.get("framework", runner)) is None:
            return
        for operation in (self.trajectory, self._reward, *self._observed.values(), *self.chat.open_calls()):
            if operation is not None:
                operation.remote_stack, operation.progress = wait.stack, f"The episode runs in {wait.process}."

    def _finish(self, report: reports.Ended) -> None:
        trajectory = self.trajectory
        _fail(trajectory, report.failure)
        for call in self._observed.values():
            _end(call, reports.Failure("cancelled", "The episode ended while this call ran."))
        self.chat.close()
        for chain in report.chains:
            trajectory.sequence(chain.prompt_ids, chain.response_ids, chain.mask, chain.logprobs, **chain.metadata)
        if self._reward is not None or report.reward is not None:
            reward = self._reward or trajectory.reward()
            reward.scored(report.reward, reward_extra_info=report.reward_extra_info)
            _end(reward, report.failure)
        trajectory.note(reward_info=report.reward_info, reward_extra_info=report.reward_extra_info)
        trajectory.end_reason = self._end_reason(report.reward_info.get("finished"))
        trajectory.end()

    def _end_reason(self, finished: bool | None) -> EndReason:
        """`finished` is the agent's own word, if its runner passed that on."""
        if self.last_finish_reason == "length":
            return "response_length"
        if self.last_finish_reason == "tool_calls":
            return "env_done" if finished else "unknown"
        return "answered" if self.last_finish_reason == "stop" and finished is not False else "unknown"


def _fail(operation: Operation[Any], failure: reports.Failure | None) -> None:
    if failure is not None:
        operation.fail(failure.error, failure.status)
        operation.row.traceback = failure.traceback and storable(failure.traceback)


def _end(operation: Operation[Any], failure: reports.Failure | None) -> None:
    _fail(operation, failure)
    operation.end()
