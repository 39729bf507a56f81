"""The worker of verl's V1 trainer, recorded. It has a module of its own because it needs TransferQueue."""

from typing import Any

from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ

from rollscope.integrations.verl.worker import RecordingWorker

# A Ray actor class cannot be subclassed, but the class that it was made from can.
_QueueWorker: Any = AgentLoopWorkerTQ.__ray_actor_class__


class TracedQueueWorker(RecordingWorker, _QueueWorker):
    async def generate_sequences(self, batch: Any) -> None:
        with self.recorder.losses.guard("a batch"):
            validate = bool(batch["validate"]) if "validate" in batch else False
            n = self.rollout_config.val_kwargs.n if validate else self.rollout_config.n
            rollouts = sum(map(int, batch["__rollout_n__"])) if "__rollout_n__" in batch else n * len(batch)
            self.recorder.expect(rollouts, step=batch["global_steps"], validate=validate)
        await super().generate_sequences(batch)
