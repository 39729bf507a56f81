"""Each kind of manager on Ray, one after the other: python -m support.own_managers_job MODEL DIRECTORY"""

import asyncio
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import ray
from verl.workers.rollout.replica import RolloutReplicaRegistry

from rollscope.integrations.verl import TracedAgentLoopManager, versions
from rollscope.integrations.verl.startup import OPT_IN
from support.any_verl import LOCAL_RAY
from support.own_manager import OwnManager
from support.scripted import ScriptedServer, call, make_batch, make_config
from support.verl_parts import native_tool

SCRIPT = {"go": [call("echo", text="hi"), "Done."]}


class Server(ScriptedServer):
    """verl 0.7's client names each request anew, so the turn is told from the prompt."""

    async def generate(self, request_id, *, prompt_ids, **kwargs):
        self._replies[request_id] = [SCRIPT["go"]["tool_response" in self.tokenizer.decode(prompt_ids)]]
        return await super().generate(request_id, prompt_ids=prompt_ids, **kwargs)


def main(model, directory):
    ray.init(**LOCAL_RAY)
    if versions.MANAGER_STARTS_SERVERS:
        handle = ray.remote(num_cpus=0)(Server).remote(model, SCRIPT)
        replica = SimpleNamespace(init_hybrid=lambda _: asyncio.sleep(0), _server_handle=handle, _server_address="a")
        RolloutReplicaRegistry.register("vllm", lambda: lambda **_: replica)
        arguments = {"worker_group": SimpleNamespace(world_size=2)}
    else:
        arguments = {"llm_client": ScriptedServer(model, SCRIPT)}

    def create(manager_class, name, more=None):
        settings = {"trainer.experiment_name": name, "trainer.use_v1": False, "R.agent.num_workers": 1} | (more or {})
        return manager_class.create(
            config=make_config(model, directory, settings, tools=[native_tool("echo")]), **arguments
        )

    batch = make_batch(["go"] * 2, uid=["a"] * 2, step=3)
    create(TracedAgentLoopManager, "override", {"R.agent.num_workers": 2}).generate_sequences(batch)
    importlib.import_module(OPT_IN)
    create(OwnManager, "own").generate_sequences(batch)
    if versions.VERSION >= (0, 8):
        fully_async = versions.load(
            "verl.experimental.fully_async_policy.fully_async_rollouter.FullyAsyncAgentLoopManager"
        )
        settings = {"async_training": {"require_batches": 1, "trigger_parameter_sync_step": 2}}
        manager = create(fully_async, "fully async", settings | {"actor_rollout_ref.actor.ppo_mini_batch_size": 4})
        sample = make_batch(["go"] * 2, uid=["uid_sample_0_17"] * 2)  # With 8 prompts to a step, it is in the third.
        sample.meta_info.clear()
        asyncio.run(manager.generate_sequences_single(sample))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
