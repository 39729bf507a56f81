"""The same rollouts for every system, through verl's real worker and loop. The model and the tool answer at once."""

import asyncio
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op
from verl.utils.tokenizer.continuous_token import MergeResult
from verl.workers.rollout.replica import TokenOutput

from support.scripted import call, load_tokenizer, make_batch, make_config
from support.verl_parts import loop_entry, native_tool

GROUP, PROMPT_TOKENS, REPLY_TOKENS, RESULT_BYTES, VOCABULARY = 8, 1000, 200, 2048, 151_936


@dataclass(frozen=True)
class Shape:
    rollouts: int
    turns: int
    result_tokens: int


class Script:
    """What the model and the tool will say. Ids follow Zipf(1.1), and results are source code."""

    current: "Script"

    def __init__(self, shape, seed):
        rng, count = np.random.default_rng(seed), shape.rollouts * shape.turns
        weights = np.arange(1, VOCABULARY + 1) ** -1.1

        def draw(*size):
            return rng.choice(VOCABULARY, size, p=weights / weights.sum()).tolist()

        self.shape, self.prompts = shape, draw(-(-shape.rollouts // GROUP), PROMPT_TOKENS)
        logprobs = (-rng.gamma(0.3, 2, (count, REPLY_TOKENS))).astype("float32").tolist()
        self._replies = list(zip(draw(count, REPLY_TOKENS), logprobs, strict=True))
        self._result_ids = draw(count, shape.result_tokens)
        sources = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-r]*/*.py"))
        text = "".join(path.read_text("ascii", "ignore") for path in sources)
        starts = ((seed * count + index) * RESULT_BYTES % (len(text) - RESULT_BYTES) for index in range(count))
        self._results = [text[start : start + RESULT_BYTES] for start in starts]

    def begin(self, step):
        Script.current = self
        self.replies, self.results, self.result_ids = map(iter, (self._replies, self._results, self._result_ids))
        numbers = range(self.shape.rollouts)
        groups = [f"{step}-{number // GROUP}" for number in numbers]
        return make_batch(list(map(str, numbers)), step=step, uid=groups, index=[number // GROUP for number in numbers])


class Server:
    """Its `generate` and the tool's `execute` are decorated as verl's own are, which does nothing without a backend."""

    def __init__(self, model):
        self.call_ids = load_tokenizer(model).encode(call("read", path="a.py"))
        self.tag_ids = {self.call_ids[0], self.call_ids[-1]}

    @rollout_trace_op
    async def generate(self, request_id, *, prompt_ids, sampling_params, **_):
        await asyncio.sleep(0)
        ids, logprobs = next(Script.current.replies)
        if not self.tag_ids.isdisjoint(ids):  # A stray tag would spell a second, broken call.
            ids = [1 if token in self.tag_ids else token for token in ids]
        return TokenOutput(
            token_ids=ids[len(self.call_ids) :] + self.call_ids, log_probs=logprobs, stop_reason="completed"
        )


class Read(BaseTool):
    @rollout_trace_op
    async def execute(self, instance_id, parameters, **_):
        await asyncio.sleep(0)
        return ToolResponse(text=next(Script.current.results)), 0.0, {"status": "success", "bytes": RESULT_BYTES}


class Loop(ToolAgentLoop):
    """The stock loop, with the script's ids in place of those of the small tokenizer."""

    async def ct_build_initial_tokens(self, messages, **_):
        return Script.current.prompts[int(messages[0]["content"]) // GROUP]

    async def ct_merge_context_msg(self, previous, updated, ids, mask, logprobs=None, tools=None):
        added = next(Script.current.result_ids)
        return MergeResult(ids + added, len(added)), mask + [0] * len(added), logprobs + [0.0] * len(added)


def config_for(shape, model, directory, tool=Read, loop=Loop):
    settings = {
        "data.max_response_length": shape.turns * (REPLY_TOKENS + shape.result_tokens),  # It ends at the last result.
        "R.agent.default_agent_loop": loop.__name__,
        "R.multi_turn.max_assistant_turns": None,
        "R.multi_turn.max_tool_response_length": RESULT_BYTES,
    }
    tools = [native_tool("read") | {"class_name": f"{tool.__module__}.{tool.__name__}"}]
    loops = [loop_entry(loop.__name__, f"{loop.__module__}.{loop.__name__}")]
    directory.mkdir(exist_ok=True)
    return make_config(model, directory, settings, tools=tools, loops=loops)
