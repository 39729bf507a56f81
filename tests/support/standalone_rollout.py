"""Lets `fully_async_policy` run on the CPU: a server with no GPU workers, and a weight sync that sends nothing."""

import wrapt
from verl.utils.ray_utils import auto_await

from rollscope.demo import cpu_rollout


@auto_await
async def update_weights(manager, global_steps=None):
    await manager.abort_replicas()
    await manager.resume_generation_replicas()


cpu_rollout.Replica.init_standalone = cpu_rollout.Replica.launch_servers
wrapt.register_post_import_hook(
    lambda module: setattr(module.CheckpointEngineManager, "update_weights", update_weights),
    "verl.checkpoint_engine.base",
)
