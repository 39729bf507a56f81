"""The demo's CPU engine, able to abort as vLLM is. Its first request stops halfway, and waits for an abort."""

import asyncio

import ray
from verl.workers.rollout import replica

from rollscope.demo import cpu_rollout


class Server(cpu_rollout.Server):
    def __init__(self, model_path):
        super().__init__(model_path)
        self._is_first, self._aborted, self._admits = True, asyncio.Event(), asyncio.Event()
        self._admits.set()

    async def generate(self, prompt_ids, sampling_params, **_):
        is_first, self._is_first = self._is_first, False
        await self._admits.wait()
        output = await super().generate(prompt_ids, sampling_params)
        if not is_first:
            return output
        await self._aborted.wait()
        half = len(output.token_ids) // 2
        cut = {"token_ids": output.token_ids[:half], "log_probs": output.log_probs[:half], "stop_reason": "aborted"}
        return output.model_copy(update=cut)

    async def abort(self):
        self._admits.clear()
        self._aborted.set()

    async def resume(self):
        self._admits.set()


class Replica(cpu_rollout.Replica):
    async def launch_servers(self):
        actor = ray.remote(Server).options(name=cpu_rollout.SERVER_NAME, num_cpus=0)
        self._server_handle, self._server_address = actor.remote(self.model_config.path), cpu_rollout.SERVER_NAME
        self.servers = [self._server_handle]

    async def abort_all_requests(self, **_):
        await self._server_handle.abort.remote()

    async def resume_generation(self):
        await self._server_handle.resume.remote()


replica.RolloutReplicaRegistry.register("cpu", lambda: Replica)
