"""The traced manager and verl's reward actor on a running Ray cluster. It hangs until the file "go on" appears."""

import asyncio
import sys
import time
from pathlib import Path

import ray
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from rollscope.integrations.verl import TracedAgentLoopManager
from support.scripted import ScriptedServer, call, make_batch, make_config
from support.verl_parts import native_tool


class Wait(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        if parameters:
            await asyncio.to_thread(wait_for, self.config["file"])
        return ToolResponse(text="waited"), 0.0, {}


def compute_score(ground_truth, **_):
    if ground_truth:
        wait_for(ground_truth)
    return 1.0


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.5)


def main(model, directory):
    go_on, module = str(directory / "go on"), "support.two_node_job"
    settings = {
        "trainer.use_v1": False,
        "R.agent.num_workers": 2,
        "rollscope.stuck_after": 8,
        "rollscope.spool_dir": str(directory / "spool"),
        "reward.custom_reward_function.path": f"pkg://{module}",
    }
    config = make_config(
        model, directory, settings, tools=[native_tool("wait", file=go_on) | {"class_name": f"{module}.Wait"}]
    )
    ray.init()
    while len(ray.nodes()) < 2:
        time.sleep(0.5)
    # verl gives the workers to the nodes in this order, and the batch to the workers in halves.
    second_node_is_first = ray.nodes()[0]["NodeID"] != ray.get_runtime_context().get_node_id()
    hanging_tool, hanging_scorer = (0, 1) if second_node_is_first else (4, 5)

    server = ScriptedServer(model, {"hang": [call("wait", long=True), "Done."], "pass": [call("wait"), "Done."]})
    scorer = ray.remote(RewardLoopWorker).options(num_cpus=0).remote(config, None)
    manager = TracedAgentLoopManager.create(config=config, llm_client=server, reward_loop_worker_handles=[scorer])
    for step in (1, 2, 3):
        prompts = ["hang" if (step, row) == (2, hanging_tool) else "pass" for row in range(8)]
        truths = [{"ground_truth": go_on * ((step, row) == (2, hanging_scorer))} for row in range(8)]
        columns = {"uid": list("aabbccdd"), "data_source": ["test"] * 8, "reward_model": truths}
        manager.generate_sequences(make_batch(prompts, step=step, **columns))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
