"""Lets `fully_async_policy` run on the CPU: a server with no GPU workers, and a weight sync that sends nothing."""

import wrapt
from verl.utils.ray_utils import auto_await
from verl.workers.rollout.replica import RolloutReplica


@auto_await
async def update_weights(manager, global_steps=None):
    await manager.abort_replicas()
    await manager.resume_generation_replicas()


RolloutReplica.init_standalone = lambda replica: replica.launch_servers()
wrapt.register_post_import_hook(
    lambda module: setattr(module.CheckpointEngineManager, "update_weights", update_weights),
    "verl.checkpoint_engine.base",
)
