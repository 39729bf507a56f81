"""Running one agent loop by itself, and loops with planted faults."""

import asyncio
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, DictConfigWrap, ToolListWrap
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.schemas import OpenAIFunctionToolSchema

from rollscope.integrations.verl import ContextManager
from support.scripted import ScriptedServer
from support.verl_parts import Echo, native_tool


def echo_tool():
    return Echo({}, OpenAIFunctionToolSchema.model_validate(native_tool("echo")["tool_schema"]))


def build_loop(loop_class, config, server, tools=None, **options):
    tools = ToolListWrap([echo_tool()] if tools is None else tools)
    return loop_class(
        DictConfigWrap(config),
        server,
        server.tokenizer,
        None,
        None,
        DictConfigWrap(config.data),
        "qwen2",
        tools=tools,
        **options,
    )


def play(loop_class, config, replies, **options):
    """The loop's outputs, and the server that gave it `replies` and then a last answer."""
    server = ScriptedServer(config.actor_rollout_ref.model.path, {"go": [*replies, "Done."]})

    async def run():
        loop = build_loop(loop_class, config, server, **options)
        return await loop.run({}, raw_prompt=[{"role": "user", "content": "go"}])

    output = asyncio.run(run())
    return output if isinstance(output, list) else [output], server


class KeepLastExchange(ContextManager):
    """A manager such as a user would write."""

    def __init__(self, limit=0):
        self.limit = limit

    async def check_and_compress(self, state):
        if state.token_count < self.limit or len(state.messages) <= state.prompt_messages + 2:
            return state, False
        note = {"role": "user", "content": "Earlier turns were removed."}
        state.messages[state.prompt_messages : -2] = [note]
        state.metadata["limit"] = self.limit
        return state, True


class SpoiledLoop(ToolAgentLoop):
    """The stock loop, with one mistake in what it returns."""

    def __init__(self, *args, fault, **kwargs):
        super().__init__(*args, **kwargs)
        self.fault = fault

    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        mask, logprobs = output.response_mask, output.response_logprobs
        match self.fault:
            case "mask_late":
                output.response_mask = [0, *mask[:-1]]
            case "mask_early":
                output.response_mask = [*mask[1:], 0]
            case "all_ones":
                output.response_mask = [1] * len(mask)
            case "all_zeros":
                output.response_mask = [0] * len(mask)
            case "short_mask":
                output.response_mask = mask[:-1]
            case "logprobs_unpadded":
                generated = [logprob for logprob, flag in zip(logprobs, mask, strict=True) if flag]
                output.response_logprobs = generated + [0.0] * (len(mask) - len(generated))
        return output


class RerenderingLoop(AgentLoopBase):
    """Keeps its history as text and tokenises it anew for each turn, and may strip the reasoning from it."""

    def __init__(self, *args, strips=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.strips = strips

    async def run(self, sampling_params, **kwargs):
        prompt, request_id = await self.ct_build_initial_tokens(kwargs["raw_prompt"]), uuid4().hex
        history, mask = [], []
        while True:
            output = await self.server_manager.generate(request_id, prompt_ids=prompt + history, sampling_params={})
            text = self.tokenizer.decode(output.token_ids)
            if "Done." in text:
                response, mask = history + output.token_ids, mask + [1] * len(output.token_ids)
                return AgentLoopOutput(prompt_ids=prompt, response_ids=response, response_mask=mask, metrics={})
            reply = self.tokenizer.encode(text.rpartition("</think>")[2] if self.strips else text)
            nudge = self.tokenizer.encode("\nGo on.\n")
            history, mask = history + reply + nudge, mask + [1] * len(reply) + [0] * len(nudge)
