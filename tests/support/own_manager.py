"""Managers and workers of a user's own, which know nothing of rollscope."""

import ray
from verl.experimental.agent_loop import AgentLoopManager, AgentLoopWorker


class Tagging:
    async def _run_agent_loop(self, sampling_params, trajectory, **kwargs):
        return await super()._run_agent_loop(sampling_params | {"own_worker": True}, trajectory, **kwargs)


class OwnWorker(Tagging, AgentLoopWorker):
    pass


class OwnManager(AgentLoopManager):
    async def _init_agent_loop_workers(self):
        self.agent_loop_workers_class = ray.remote(num_cpus=0)(OwnWorker)
        await super()._init_agent_loop_workers()


def __getattr__(name):
    """`OwnQueueManager`, for the V1 trainer, which only verl 0.9 can import."""
    if name != "OwnQueueManager":
        raise AttributeError(name)
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ

    class OwnQueueManager(AgentLoopManagerTQ):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            worker = type("OwnQueueWorker", (Tagging, AgentLoopWorkerTQ.__ray_actor_class__), {})
            self.agent_loop_workers_class = ray.remote(worker)

    return OwnQueueManager
