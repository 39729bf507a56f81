"""A task, tools and a sandbox such as uni-agent's users write, and a scripted model for them."""

import asyncio
import json
import time

import aiohttp
from transformers import AutoTokenizer
from uni_agent.framework.task_runner import run_task as run_task
from uni_agent.sandbox.local import LocalSandbox
from uni_agent.sandbox.registry import register_sandbox
from uni_agent.tasks.base import Task, TaskResult
from uni_agent.tasks.registry import register_task
from uni_agent.tools.base import Tool, ToolError, ToolResult, register_tool
from verl.workers.rollout.replica import TokenOutput

from rollscope.demo import lake
from support.agents import call_parser  # noqa: F401 (A gateway imports this module with its model.)

MINI_SWE_AGENT = """
import sys, yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

model = LitellmModel(model_name="openai/policy", model_kwargs={"api_base": sys.argv[1], "api_key": "none"})
prompts = yaml.safe_load((package_dir / "config/mini.yaml").read_text())["agent"]
templates = {key: prompts[key] for key in ("system_template", "instance_template")}
agent = DefaultAgent(model, LocalEnvironment(), **templates)
assert agent.run(sys.argv[2])["exit_status"] == "Submitted"
"""


class ScriptedModel:
    """`script` maps a phrase in the prompt to its replies, of which each session gets one after another."""

    def __init__(self, model, script):
        self._tokenizer, self._script, self._given = AutoTokenizer.from_pretrained(model), script, {}

    async def generate(self, request_id, *, prompt_ids, **_):
        text = self._tokenizer.decode(prompt_ids)
        phrase = next(phrase for phrase in self._script if phrase in text)
        number = self._given[request_id, phrase] = self._given.get((request_id, phrase), -1) + 1
        ids = [*self._tokenizer.encode(self._script[phrase][number]), self._tokenizer.eos_token_id]
        logprobs = [-(token % 16) / 8 for token in ids]
        return TokenOutput(token_ids=ids, log_probs=logprobs, stop_reason="completed", extra_fields={})


@register_sandbox("never_starts")
class NeverStarts(LocalSandbox):
    async def start(self):
        await asyncio.sleep(3600)  # the image is being pulled


class _PlainTool(Tool):
    def schema(self):
        return {"type": "function", "function": {"name": self.name, "parameters": {"type": "object"}}}


@register_tool("build")
class Build(_PlainTool):
    async def run(self, args, *, timeout=None):
        if args.get("hangs"):
            time.sleep(3600)  # blocks the runner
        if args.get("fails"):
            raise ToolError("no compiler")
        return ToolResult(f"Built {args['target']} without warnings.")


@register_tool("move")
class Move(_PlainTool):
    def __init__(self, sandbox, start):
        super().__init__(sandbox)
        self._cell = lake.Cell.named(start)

    async def run(self, args, *, timeout=None):
        if args.get("direction") not in lake.STEPS or not self._cell.is_ice:
            raise ToolError("Go up, down, left or right.")
        self._cell = self._cell.after(args["direction"])
        return ToolResult(self._cell.describe())


@register_task("solve")
class Solve(Task):
    async def run(self):
        async with self.build_sandbox() as sandbox:
            result = await self.build_agent().run(sandbox=sandbox, messages=self.config.prompt)
        length = sum(len(message["content"]) for message in result.transcript)
        return TaskResult(reward=length % 7 / 8, finished=result.finished)


async def run_mini_swe_agent(*, session, raw_prompt, python, **_):
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_COST_TRACKING": "ignore_errors"}
    async with LocalSandbox() as sandbox, aiohttp.ClientSession() as http:
        result = await sandbox.exec(
            [python, "-c", MINI_SWE_AGENT, session.base_url, raw_prompt[0]["content"]], env=offline
        )
        assert result.exit_code == 0, result.stderr
        await http.post(session.reward_info_url, json={"reward_info": {"reward": 1.0, "finished": True}})


async def run_delegating_agent(*, session, raw_prompt, **_):
    """A black box that speaks Anthropic's API. It answers each call by asking two helpers at once."""
    tools = [{"name": "delegate", "input_schema": {"type": "object"}}]

    async def ask(messages, **more):
        body = {"model": "policy", "max_tokens": 500, "messages": messages, **more}
        async with http.post(f"{session.base_url}/messages", json=body, raise_for_status=True) as response:
            return (await response.json())["content"]

    async with aiohttp.ClientSession() as http:
        messages = list(raw_prompt)
        while (call := (reply := await ask(messages, tools=tools))[-1])["type"] == "tool_use":
            if call["input"].get("crashes"):
                raise ConnectionError("the sandbox is gone")
            await asyncio.sleep(call["input"].get("seconds", 0))  # the black box's own tool
            notes = await asyncio.gather(*(ask([{"role": "user", "content": f"Helper {n}."}]) for n in "AB"))
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": json.dumps(notes)}
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": [result]}]
        await http.post(session.reward_info_url, json={"reward_info": {"reward": 0.5}})
