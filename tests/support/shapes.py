"""Healthy agent loops of eight shapes, and a model that plays all of them.

Whatever a loop, a tool or the model waits for ends in `pause()`, so that a test can make any one of those waits hang.
"""

import asyncio
import json
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.workers.rollout.replica import TokenOutput

from support.any_verl import traced_worker
from support.scripted import call, load_tokenizer, make_batch, make_config
from support.verl_parts import native_tool

# The model answers whichever of these phrases stands last in its prompt.
REPLIES = {
    "Find the harbour.": call("lookup", place="harbour"),
    "The harbour lies north.": "It is to the north.",
    "Leave the cellar.": "open hatch",
    "The hatch is open.": "climb ladder",
    "You reach the yard.": "rest",
    "Survey the islands.": "I will send a scout to each.",
    "Scout island": "Sailing there now.",
    "You have landed.": "It has a spring.",
    "The scouts report:": "Each island has water.",
    "Chart the coast.": "My deputy will do it.",
    "Walk the shore.": "A scout goes first.",
    "The deputy reports:": "The coast is charted.",
    "Write a motto.": "Sail on.",
    "Grade this motto:": "Too plain.",
    "The judge says:": "Sail on, whatever the weather.",
    "Cross the marsh.": "There are three paths.",
    "Take path 0.": "The path sinks.",
    "Take path 1.": "The path holds.",
    "Take path 2.": "The path is a circle.",
    "Go to its end.": "I am across.",
    "Count the boats.": "<think>The pier comes first.</think>Looking at the pier.",
    "The pier has two.": "<think>Now the bay.</think>Looking at the bay.",
    "The bay has one.": "<think>Two and one.</think>Three boats.",
}


async def pause():
    await asyncio.sleep(0)


class CuedServer:
    def __init__(self, model, replies=REPLIES):
        self.tokenizer, self.replies = load_tokenizer(model), replies

    async def generate(self, request_id, *, prompt_ids, sampling_params, **_):
        await pause()
        reply = self.replies[max(self.replies, key=self.tokenizer.decode(prompt_ids).rfind)]
        ids = [*self.tokenizer.encode(reply), self.tokenizer.eos_token_id]
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), stop_reason="completed")


class Chat:
    """One conversation, kept as ids."""

    def __init__(self, loop, text, temperature=1.0):
        self.loop, self.request_id, self.temperature = loop, uuid4().hex, temperature
        self.prompt, self.response, self.mask = self.render([{"role": "user", "content": text}]), [], []

    def render(self, messages):
        tokenizer = self.loop.tokenizer
        return tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def fork(self):
        twin = Chat(self.loop, "")
        twin.prompt, twin.response, twin.mask = self.prompt, list(self.response), list(self.mask)
        return twin

    async def reply(self):
        output = await self.loop.server_manager.generate(
            self.request_id, prompt_ids=self.prompt + self.response, sampling_params={"temperature": self.temperature}
        )
        self.reply_ids = output.token_ids
        self.response, self.mask = self.response + output.token_ids, self.mask + [1] * len(output.token_ids)
        return self.loop.tokenizer.decode(output.token_ids[:-1])

    def add(self, *texts, role="user"):
        ids = self.loop.tokenizer.encode("\n") + self.render([{"role": role, "content": text} for text in texts])
        self.response, self.mask = self.response + ids, self.mask + [0] * len(ids)

    def output(self):
        return AgentLoopOutput(prompt_ids=self.prompt, response_ids=self.response, response_mask=self.mask, metrics={})


class Lookup(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        await pause()
        return ToolResponse(text=f"The {parameters['place']} lies north."), 0.0, {}


class Cellar:
    async def reset(self):
        await pause()
        return "Leave the cellar."

    async def step(self, action):
        await pause()
        return {"open hatch": "The hatch is open.", "climb ladder": "You reach the yard."}.get(action)


class EnvironmentLoop(AgentLoopBase):
    async def run(self, sampling_params, **kwargs):
        cellar = Cellar()
        chat = Chat(self, await cellar.reset())
        while observation := await cellar.step(await chat.reply()):
            chat.add(observation)
        return chat.output()


async def scout(loop, number):
    chat = Chat(loop, f"Scout island {number}.")
    await chat.reply()
    await pause()
    chat.add("You have landed.")
    return await chat.reply()


class ParallelLoop(AgentLoopBase):
    async def run(self, sampling_params, **kwargs):
        chat = Chat(self, "Survey the islands.")
        await chat.reply()
        reports = await asyncio.gather(*(scout(self, number) for number in range(3)))
        chat.add(f"The scouts report: {' '.join(reports)}")
        await chat.reply()
        return chat.output()


class NestedLoop(AgentLoopBase):
    async def deputy(self):
        chat = Chat(self, "Walk the shore.")
        await chat.reply()
        chat.add(f"The scouts report: {await scout(self, 0)}")
        return await chat.reply()

    async def run(self, sampling_params, **kwargs):
        chat = Chat(self, "Chart the coast.")
        await chat.reply()
        chat.add(f"The deputy reports: {await asyncio.create_task(self.deputy())}")
        await chat.reply()
        return chat.output()


class JudgedLoop(AgentLoopBase):
    async def run(self, sampling_params, **kwargs):
        chat = Chat(self, "Write a motto.")
        draft = await chat.reply()
        await pause()
        verdict = await Chat(self, f"Grade this motto: {draft}", temperature=0).reply()
        chat.add(f"The judge says: {verdict}")
        await chat.reply()
        return chat.output()


class BranchingLoop(AgentLoopBase):
    async def explore(self, root, path):
        chat = root.fork()
        await pause()
        chat.add(f"Take path {path}.")
        return "holds" in await chat.reply(), chat

    async def run(self, sampling_params, **kwargs):
        root = Chat(self, "Cross the marsh.")
        await root.reply()
        branches = await asyncio.gather(*(self.explore(root, path) for path in range(3)))
        (best,) = (chat for holds, chat in branches if holds)
        best.add("Go to its end.")
        await best.reply()
        return best.output()


class LangGraphLoop(AgentLoopBase):
    """The model is a node of the graph, and the tools run in LangGraph's own `ToolNode`."""

    def tools(self):
        async def lookup(place: str) -> str:
            """Says where a place is."""
            await pause()
            return f"The {place} lies north."

        return [lookup]

    async def run(self, sampling_params, **kwargs):
        from langchain_core.messages import AIMessage
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        chat, parser = Chat(self, "Find the harbour."), ToolParser.get_tool_parser("hermes", self.tokenizer)
        read = 0

        async def model(state):
            nonlocal read
            if results := state["messages"][read:]:
                chat.add(*(result.content for result in results), role="tool")
            read = len(state["messages"]) + 1
            await chat.reply()
            text, parsed = await parser.extract_tool_calls(chat.reply_ids, None)
            calls = [{"name": each.name, "args": json.loads(each.arguments), "id": uuid4().hex} for each in parsed]
            return {"messages": [AIMessage(text, tool_calls=calls)]}

        graph = StateGraph(MessagesState)
        graph.add_node("model", model).add_node("tools", ToolNode(self.tools(), handle_tool_errors=True))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        await graph.compile().ainvoke({"messages": []})
        return chat.output()


class StrippingLoop(AgentLoopBase):
    """Renders the chat anew for each turn, without the earlier reasoning, and trains each turn by itself."""

    async def run(self, sampling_params, **kwargs):
        chat, messages, outputs = Chat(self, ""), [], []
        for text in ("Count the boats.", "The pier has two.", "The bay has one."):
            await pause()
            messages.append({"role": "user", "content": text})
            chat.prompt, chat.response, chat.mask = chat.render(messages), [], []
            messages.append({"role": "assistant", "content": (await chat.reply()).rpartition("</think>")[2]})
            outputs.append(chat.output())
        return outputs


SHAPES = {
    "stock": None,
    "environment": EnvironmentLoop,
    "parallel": ParallelLoop,
    "nested": NestedLoop,
    "judged": JudgedLoop,
    "branching": BranchingLoop,
    "langgraph": LangGraphLoop,
    "stripping": StrippingLoop,
}


def shape_worker(model, directory, loop_class, overrides=None, server=None):
    """verl's worker, recorded, for one of `SHAPES` or any other loop class. None is verl's own tool loop."""
    tools = [native_tool("lookup") | {"class_name": f"{__name__}.Lookup"}]
    loops = loop_class and [{"name": "shape", "_target_": f"{loop_class.__module__}.{loop_class.__name__}"}]
    settings = {"R.agent.default_agent_loop": "shape" if loop_class else "tool_agent"} | (overrides or {})
    worker = traced_worker(
        make_config(model, directory, settings, tools=tools, loops=loops), server or CuedServer(model)
    )
    postprocess = worker._agent_loop_postprocess

    async def pad_the_last_output(output, *args, **kwargs):
        """Only the V1 trainer's worker takes several outputs, and it needs Ray."""
        if not isinstance(output, list):
            return await postprocess(output, *args, **kwargs)
        from rollscope.integrations.verl.hooks.rollout import current_rollout

        current_rollout().record_outputs(output[:-1])
        return await postprocess(output[-1], *args, **kwargs)

    worker._agent_loop_postprocess = pad_the_last_output
    return worker


async def roll_out(model, directory, loop_class, overrides=None, *, rollouts=1, server=None):
    worker = shape_worker(model, directory, loop_class, overrides, server)
    return await worker.generate_sequences(make_batch(["Find the harbour."] * rollouts))
