"""verl's `main_ppo` up to Ray's start, then in place of a trainer only the part that starts vLLM's servers."""

import json
import urllib.request
from pathlib import Path

import ray
from omegaconf import OmegaConf
from verl.trainer import main_ppo


class Worker:
    """Holds a GPU, as the model's worker does."""


async def launch(config):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.rollout import replica as replicas

    sections = config.actor_rollout_ref
    replica = replicas.get_rollout_replica_class("vllm")(
        0, sections.rollout, omega_conf_to_dataclass(sections.model), 1
    )
    replica.rollout_mode = replicas.RolloutMode.STANDALONE
    replica.workers = [ray.remote(num_gpus=1)(Worker).remote()]
    await replica.launch_servers()
    return replica


def chat(address):
    tools = [{"type": "function", "function": {"name": "echo", "parameters": {"type": "object"}}}]
    body = {"messages": [{"role": "user", "content": "Go."}], "tools": tools, "max_tokens": 16}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}/v1/chat/completions", json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]["message"]
    except urllib.error.HTTPError as error:
        raise AssertionError(error.read()) from None


class Runner:
    async def run(self, config):
        from support.any_verl import traced_worker
        from support.scripted import make_batch

        OmegaConf.resolve(config)
        replica = await launch(config)
        Path("message.json").write_text(json.dumps(chat(replica.server_address)))

        class Client:
            async def generate(self, request_id, *, prompt_ids, sampling_params, **_):
                return await replica.server_handle.generate.remote(prompt_ids, {}, request_id)

        worker = traced_worker(config, Client())
        await worker.generate_sequences(make_batch(["Go."]))
        worker.recorder.close()


if __name__ == "__main__":
    run_ppo = main_ppo.run_ppo
    main_ppo.run_ppo = lambda config, **_: run_ppo(config, task_runner_class=ray.remote(Runner))
    main_ppo.main()
