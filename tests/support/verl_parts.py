"""Tools and loops such as users write, for verl configs to name."""

import asyncio
import json
import re
import time
from contextlib import suppress
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse

from rollscope.integrations.verl import TracedToolAgentLoop, versions


def native_tool(name, class_name="Echo", **config):
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    schema = {"type": "function", "function": function}
    return {"class_name": f"{__name__}.{class_name}", "config": {"type": "native", **config}, "tool_schema": schema}


def loop_entry(name, class_name, **options):
    return {"name": name, "_target_": class_name if "." in class_name else f"{__name__}.{class_name}", **options}


class Echo(BaseTool):
    """Returns `text`. Its other arguments make it misbehave."""

    async def execute(self, instance_id, parameters, **kwargs):
        await asyncio.sleep(parameters.get("sleep", 0))
        if "block" in parameters:
            time.sleep(parameters["block"])  # blocks the loop
        if "regex" in parameters:
            re.match(r"(a+)+$", "a" * 64 + "b")  # holds the GIL
        if "stubborn" in parameters:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(3600)
            await asyncio.sleep(3600)
        if "boom" in parameters:
            raise RuntimeError(parameters["boom"]) from KeyError("the first cause")
        if "timeout" in parameters:
            raise TimeoutError
        if "bare" in parameters:
            return ToolResponse(text="bare"), 0.0
        metrics = {"latency": np.float32(0.5), "raw": b"\x00", "nested": {"nan": float("nan")}}
        return ToolResponse(text=parameters.get("text", "")), 0.25, metrics


class Shouting(Echo):
    async def execute(self, instance_id, parameters, **kwargs):
        response, reward, metrics = await super().execute(instance_id, parameters, **kwargs)
        return ToolResponse(text=response.text.upper()), reward, metrics


class FailsToCreate(Echo):
    async def create(self, instance_id=None, **kwargs):
        raise ConnectionError("no sandbox")


class FailsToRelease(Echo):
    async def release(self, instance_id, **kwargs):
        raise ConnectionError("cannot release")


class NeverCreated(Echo):
    async def create(self, instance_id=None, **kwargs):
        await asyncio.Event().wait()


class FailsOnce(Echo):
    failed = False

    async def execute(self, instance_id, parameters, **kwargs):
        if not self.failed:
            self.failed = True
            raise ConnectionError("flaky")
        return await super().execute(instance_id, parameters, **kwargs)


class RetryingLoop(ToolAgentLoop):
    async def _call_tool(self, tool_call, tools_kwargs, agent_data):
        outcome = await super()._call_tool(tool_call, tools_kwargs, agent_data)
        return await super()._call_tool(tool_call, tools_kwargs, agent_data) if "Error" in outcome[0].text else outcome


class OwnTracedLoop(TracedToolAgentLoop):
    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        output.reward_score = 0.75
        return output


class HandmadeLoop(AgentLoopBase):
    """Shares nothing with `ToolAgentLoop`: it builds its own tool, parses by itself, and may forget its history."""

    def __init__(self, *args, cut=None, forgets=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.cut, self.forgets = cut, forgets

    async def run(self, sampling_params, **kwargs):
        class LateTool(Echo):
            async def execute(self, instance_id, parameters, **kwargs):
                return ToolResponse(text=parameters["text"]), 0.0, {"late": True}

        tool = LateTool({}, OpenAIFunctionToolSchema.model_validate(native_tool("late")["tool_schema"]))
        prompt = await versions.initial_tokens(self, kwargs["raw_prompt"], None)
        response, mask, request_id = [], [], uuid4().hex
        while True:
            output = await self.server_manager.generate(request_id, prompt_ids=prompt + response, sampling_params={})
            response, mask = response + output.token_ids, mask + [1] * len(output.token_ids)
            found = re.search(r"RUN (\{.*\})", self.tokenizer.decode(output.token_ids))
            if not found:
                return AgentLoopOutput(prompt_ids=prompt, response_ids=response, response_mask=mask, metrics={})
            result, _, _ = await tool.execute("id", json.loads(found[1]))
            if self.forgets:
                response, mask = [], []
            observation = self.tokenizer.encode(f"Result: {result.text[: self.cut]}\n")
            response, mask = response + observation, mask + [0] * len(observation)


class SeeingLoop(ToolAgentLoop):
    """The stock loop, with a stand-in for the processor of a vision model."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.processor = SimpleNamespace(image_processor=True)

    def _assert_mm_supported(self, has_multi_modal):
        pass

    async def process_multi_modal_info(self, messages):
        return {}

    async def ct_merge_context_msg(self, previous, updated, *args, **kwargs):
        return await super().ct_merge_context_msg(
            previous, [*previous, {"role": "tool", "content": ""}], *args, **kwargs
        )


class Big(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text="x" * 2_000_000), 0.0, {}
