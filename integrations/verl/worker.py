"""verl's agent-loop worker, recorded. Only the worker knows a rollout's identity and reward."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from verl.experimental.agent_loop import AgentLoopWorker

from rollscope.integrations.verl import hooks
from rollscope.integrations.verl.options import create_run
from rollscope.integrations.verl.rollout import JobRecorder, current_rollout, trace_client
from rollscope.integrations.verl.scorer_stacks import ScorerStacks
from rollscope.integrations.verl.tool_config import accept_mcp_entries
from rollscope.tracer.secrets import register_settings

_ROLLOUT_N = "__rollscope_rollout_n__"


class RecordingWorker(AgentLoopWorker):
    """What the workers of the legacy and the V1 trainer share."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        create_run(config)  # Refuse bad options before the tools start.
        hooks.install()
        accept_mcp_entries()
        super().__init__(config, *args, **kwargs)
        for tool in self.tools:
            register_settings(getattr(tool, "config", None))
        self._job = JobRecorder(config, self.tokenizer)
        self.recorder = self._job.recorder
        self._scorer_stacks = ScorerStacks(self.reward_loop_worker_handles)
        weakref.finalize(self, self.recorder.close, 0).atexit = False
        trace_client(self.llm_client)

    async def rollscope_spool(self) -> tuple[str, str] | None:
        """This worker's Ray node and the directory there that has to be shipped to the run, if there is one."""
        return (ray.get_runtime_context().get_node_id(), str(self._job.spool)) if self._job.spool else None

    async def _run_agent_loop(self, sampling_params: dict[str, Any], trajectory: dict[str, Any], **kwargs: Any) -> Any:
        # On V1, verl's own rollout_n is 0 for every rollout.
        rollout_n = kwargs.pop(_ROLLOUT_N, kwargs.get("session_id", trajectory["rollout_n"]))
        step, validate, index = trajectory["step"], trajectory["validate"], trajectory["sample_index"]
        with self._job.rollout(
            kwargs.get("agent_name", ""),
            {key: value for key, value in kwargs.items() if key != "trace"},
            step=step,
            validate=validate,
            # The legacy trainer repeats validation rows until they divide evenly among the workers.
            padding=validate and "session_id" not in kwargs and rollout_n >= self.rollout_config.val_kwargs.n,
            group_id=kwargs.get("uid", f"{'val' if validate else 'train'}-{step}-{index}"),
            sample_index=index,
            rollout_n=rollout_n,
        ):
            return await super()._run_agent_loop(sampling_params, trajectory, **kwargs)

    async def _agent_loop_postprocess(self, output: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (rollout := current_rollout()) is not None:
            rollout.record_outputs(output)
        return await super()._agent_loop_postprocess(output, *args, **kwargs)

    async def _compute_score(self, outputs: list[Any], *args: Any, **kwargs: Any) -> None:
        rollout, final = current_rollout(), outputs[-1]
        is_scored_by_trainer = final.reward_score is None and self.reward_loop_worker_handles is None
        if rollout is None or is_scored_by_trainer:
            await super()._compute_score(outputs, *args, **kwargs)
            return
        with rollout.trajectory.reward() as reward, self._scorer_stacks.watching(reward, rollout.dataset):
            await super()._compute_score(outputs, *args, **kwargs)
            extras = final.extra_fields.get("reward_extra_info")
            reward.scored(final.reward_score, reward_extra_info=extras)
            rollout.trajectory.note(reward_extra_info=extras)


class TracedAgentLoopWorker(RecordingWorker):
    """An `AgentLoopWorker` that records every loop and tool it runs. It takes the same arguments, and needs no Ray."""

    async def generate_sequences(self, batch: Any) -> Any:
        meta = batch.meta_info
        self.recorder.expect(len(batch), step=meta.get("global_steps", -1), validate=meta.get("validate", False))
        with numbered_rollouts(batch):
            output = await super().generate_sequences(batch)
        output.non_tensor_batch.pop(_ROLLOUT_N, None)
        return output


@contextmanager
def numbered_rollouts(batch: Any) -> Iterator[None]:
    """Give each row its number within its group for a while. verl's own count restarts in each worker's chunk."""
    columns = batch.non_tensor_batch
    groups = columns.get("uid", columns.get("index"))
    if _ROLLOUT_N in columns or groups is None:
        yield
        return
    seen: Counter[str] = Counter()
    numbers = []
    for group in map(str, groups):
        numbers.append(seen[group])
        seen[group] += 1
    columns[_ROLLOUT_N] = np.array(numbers)
    try:
        yield
    finally:
        columns.pop(_ROLLOUT_N, None)
