"""The rollout engine `cpu`: transformers in a Ray actor, in the place of vLLM."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
import torch
from verl.workers.rollout import base, replica

SERVER_NAME = "rollscope_demo_server"
MAX_REPLY_TOKENS = 32


class Server:
    def __init__(self, model_path: str) -> None:
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32).eval()
        self._weights_of_step = 0
        self._one_at_a_time = ThreadPoolExecutor(max_workers=1)

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        return await asyncio.wrap_future(self._one_at_a_time.submit(self._sample, prompt_ids, sampling_params))

    async def load_weights(self, weights: dict[str, Any], step: int) -> None:
        await asyncio.wrap_future(self._one_at_a_time.submit(self._model.load_state_dict, weights, strict=False))
        self._weights_of_step = step

    def _sample(self, prompt_ids: list[int], sampling_params: dict[str, Any]) -> Any:
        temperature, end = sampling_params["temperature"], self._model.config.eos_token_id
        ids: list[int] = []
        logprobs, cache = [], None
        with torch.inference_mode():
            while len(ids) < MAX_REPLY_TOKENS and ids[-1:] != [end]:
                output = self._model(torch.tensor([ids[-1:] or prompt_ids]), past_key_values=cache, use_cache=True)
                cache, scores = output.past_key_values, torch.log_softmax(output.logits[0, -1] / (temperature or 1), -1)
                ids.append(int(torch.multinomial(scores.exp(), 1) if temperature else scores.argmax()))
                logprobs.append(float(scores[ids[-1]]))
        return replica.TokenOutput(
            token_ids=ids,
            log_probs=logprobs if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields={"global_steps": self._weights_of_step},
        )


async def _nothing_to_do(*_: Any, **__: Any) -> None:
    """There is no GPU memory to hand back and forth."""


class Replica(replica.RolloutReplica):
    sleep = wake_up = abort_all_requests = resume_generation = _nothing_to_do

    async def launch_servers(self) -> None:
        self._server_handle = ray.remote(Server).options(name=SERVER_NAME, num_cpus=0).remote(self.model_config.path)
        self._server_address = SERVER_NAME
        self.servers = [self._server_handle]


class WeightSender(base.BaseRollout):
    """The trainer's end of the weight sync."""

    resume = release = _nothing_to_do

    async def update_weights(self, weights: Iterable[tuple[str, Any]], global_steps: int = 0, **_: Any) -> None:
        copies = {name: tensor.detach().to(torch.float32, copy=True) for name, tensor in weights}
        await ray.get_actor(SERVER_NAME).load_weights.remote(copies, global_steps)


replica.RolloutReplicaRegistry.register("cpu", lambda: Replica)
base._ROLLOUT_REGISTRY["cpu", "async"] = f"{__name__}.WeightSender"  # This registry has no public way in.
