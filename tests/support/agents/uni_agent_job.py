"""Runs uni-agent's framework and gateway on Ray, without rollscope and with it, and then leaves episodes hanging.

python -m support.agents.uni_agent_job MODEL DIRECTORY MINI_SWE_AGENTS_PYTHON
"""

import json
import sys
import time
from pathlib import Path

import ray
import transfer_queue as tq
from uni_agent.framework.entry import AgentFrameworkRolloutAdapter
from verl.utils import tensordict_utils

from rollscope.integrations.agents import TracedUniAgent
from support.agents import uni_agent_parts as parts
from support.scripted import call, make_config

SCRIPT = {
    "Build both.": ["Two targets." + call("build", target="a") + call("build", target="b"), call("submit")],
    "Go wrong.": [call("build", fails=True) + call("deploy"), *[call("build", target="again")] * 2],
    "Say hello.": [
        call("bash", command="echo hello"),
        "I forgot to call a tool.",
        call("bash", command="echo again"),
        call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    ],
    "Delegate.": [call("delegate"), "Both agree."],
    "Helper A.": ["A says yes."],
    "Helper B.": ["B says yes."],
    "Crash.": [call("delegate", crashes=True)],
    "Hang in a tool.": [call("build", hangs=True)],
    "Hang unseen.": [call("delegate", seconds=3600)],
}
TRAINED_FIELDS = ["prompts", "responses", "response_mask", "loss_mask", "rollout_log_probs", "rm_scores"]


def batch(step, *episodes, validate=False):
    """Each episode is a runner's name, a prompt, and perhaps a sandbox."""
    rows = []
    for index, (runner, text, *sandbox) in enumerate(episodes):
        agent = {"name": "react", "tools": [{"name": "build"}, {"name": "submit"}], "max_steps": 3}
        prompt = [{"role": "user", "content": text}]
        task = {"name": "solve", "sandbox": {"provider": [*sandbox, "local"][0]}, "agent": agent, "prompt": prompt}
        rows.append((f"{runner}-{step}-{index}", index, runner, prompt, {"task": task}))
    columns = zip(("uid", "index", "agent_name", "raw_prompt", "tools_kwargs"), zip(*rows, strict=True), strict=True)
    columns = {name: list(values) for name, values in columns}
    return tensordict_utils.get_tensordict(columns, {"global_steps": step, "validate": validate})


def take_output():
    """All that the trainer would read, which is then cleared."""
    output = {}
    for partition, tags in tq.kv_list().items():
        for key in (key for key, tag in tags.items() if tag["status"] == "success"):
            data = tq.kv_batch_get(keys=[key], partition_id=partition, select_fields=TRAINED_FIELDS)
            output[key] = {name: data[name][0].tolist() for name in TRAINED_FIELDS} | {"tag": tags[key]}
        tq.kv_clear(keys=list(tags), partition_id=partition)
    return output


def main(model, directory, mini_python):
    def runner(name, mode="inline_async", **kwargs):
        return {"runner_fqn": f"{parts.__name__}.{name}", "dispatch_mode": mode, "runner_kwargs": kwargs}

    runners = {
        "react": runner("run_task", "ray_task", report_reward=True),
        "inline": runner("run_task", report_reward=True),
        "mini": runner("run_mini_swe_agent", python=mini_python),
        "lead": runner("run_delegating_agent"),
    }
    runners["react"]["max_concurrent_sessions"] = 2
    runners["longest"] = runners["lead"] | {"trajectory_selection": "longest"}
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100_000_000)
    for name, adapter_class in (("plain", AgentFrameworkRolloutAdapter), ("recorded", TracedUniAgent)):
        framework = {"gateway_count": 1, "agent_runners": runners, "mask_unfinished_episode": True}
        settings = {
            "R.custom": {"agent_framework": framework | {"log_dir": str(directory / name)}},
            "R.n": 2,
            "R.calculate_log_probs": True,
            "data.max_prompt_length": 8192,
            "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        }
        config = make_config(model, directory, settings)
        if name == "plain":
            tq.init(config.transfer_queue)
        adapter = adapter_class.create(config=config, llm_client=parts.ScriptedModel(model, SCRIPT))
        healthy = [("react", "Build both."), ("inline", "Build both."), ("lead", "Delegate."), ("longest", "Delegate.")]
        adapter.generate_sequences_and_wait(batch(1, *healthy))
        adapter.generate_sequences_and_wait(batch(1, ("mini", "Say hello."), validate=True))
        adapter.generate_sequences_and_wait(batch(2, ("inline", "Go wrong."), ("lead", "Crash.")))
        (directory / f"{name}.json").write_text(json.dumps(take_output()))

    hanging = [("react", "Never asked.", "never_starts"), ("react", "Hang in a tool."), ("lead", "Hang unseen.")]
    adapter.generate_sequences(batch(3, *hanging, validate=True))
    time.sleep(3600)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
