"""What `ray job submit` runs: verl's own validation and launch, with a task runner that lands on the second node.

python -m support.submitted_job MODEL +OVERRIDE
"""

import sys
import tempfile
from pathlib import Path

import ray
from omegaconf import OmegaConf
from verl.trainer import main_ppo

from rollscope.integrations.verl import TracedAgentLoopManager
from rollscope.integrations.verl.options import MANAGER, MANAGER_KEY
from support.scripted import ScriptedServer, call, make_batch, make_config
from support.verl_parts import native_tool


@ray.remote(resources={"second": 1})
class TaskRunner:
    def run(self, config):
        server = ScriptedServer(config.actor_rollout_ref.model.path, {"go": [call("echo", text="hi"), "Done."]})
        manager = TracedAgentLoopManager.create(config=config, llm_client=server)
        manager.generate_sequences(make_batch(["go"] * 4, uid=list("aabb")))


if __name__ == "__main__":
    settings = {
        MANAGER_KEY: MANAGER,
        "trainer.use_v1": False,
        "R.agent.num_workers": 2,
        "R.log_prob_micro_batch_size_per_gpu": 1,
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 1,
        "rollscope.max_size": "1GB",
    }
    config = make_config(sys.argv[1], Path(tempfile.mkdtemp()), settings, tools=[native_tool("echo")])
    OmegaConf.update(config, "rollscope.dir", None)
    main_ppo.validate_config(config, use_reference_policy=False, use_critic=False)
    main_ppo.run_ppo(config, TaskRunner)
