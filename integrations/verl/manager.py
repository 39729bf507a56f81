"""The one override: a manager whose workers record."""

import asyncio
import copy
from typing import Any

import ray
from omegaconf import OmegaConf
from verl.experimental.agent_loop import AgentLoopManager
from verl.utils.ray_utils import auto_await

from rollscope.integrations.verl.options import TRAINER_KEY, pin_directory
from rollscope.integrations.verl.rollout import JobRecorder
from rollscope.integrations.verl.shipping import start_shipping
from rollscope.integrations.verl.worker import TracedAgentLoopWorker, numbered_rollouts


class TracedAgentLoopManager(AgentLoopManager):
    """Records every loop and every tool, on the V1 trainer and on the legacy one.

    +actor_rollout_ref.rollout.agent.agent_loop_manager_class=rollscope.integrations.verl.TracedAgentLoopManager
    """

    worker_class: type = TracedAgentLoopWorker

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        config = copy.deepcopy(config)
        pin_directory(config)
        # It records no rollouts. Its status tells workers whether they see the run, and readers when the job ends.
        self.recorder = JobRecorder(config).recorder
        OmegaConf.update(config, TRAINER_KEY, self.recorder.writer, force_add=True)
        super().__init__(config, *args, **kwargs)
        self.agent_loop_workers_class = ray.remote(self.worker_class)

    @classmethod
    @auto_await
    async def create(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
        """Each trainer needs its own kind of manager, and only the config says which trainer is calling."""
        if config.trainer.get("use_v1", False):
            from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ

            from rollscope.integrations.verl.queue_worker import TracedQueueWorker

            for_trainer: Any = type(cls.__name__, (cls, AgentLoopManagerTQ), {"worker_class": TracedQueueWorker})
        else:
            for_trainer = type(cls.__name__, (cls, _LegacyManager), {})
        manager = await super(TracedAgentLoopManager, for_trainer).create(config, *args, **kwargs)
        # Waiting for the workers also makes one that cannot start stop the job now, not at its first rollout.
        spools = await asyncio.gather(*(worker.rollscope_spool.remote() for worker in manager.agent_loop_workers))
        if any(spools):
            await start_shipping(set(filter(None, spools)), manager.recorder.directory, manager.recorder.writer)
        return manager


class _LegacyManager(AgentLoopManager):
    @auto_await
    async def generate_sequences(self, prompts: Any) -> Any:
        with numbered_rollouts(prompts):
            return await super().generate_sequences(prompts)
