"""The same rollouts for every system, through verl's real worker and loop. The model and the tool answer at once."""

import asyncio
import functools
import itertools
import sysconfig
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op
from verl.utils.tokenizer.continuous_token import MergeResult
from verl.workers.rollout.replica import TokenOutput

from support.scripted import call, load_tokenizer, make_batch, make_config
from support.verl_parts import loop_entry, native_tool

GROUP, PROMPT_TOKENS, REPLY_TOKENS, VOCABULARY = 8, 1000, 200, 16_000
LAYERS, EXPERTS_A_TOKEN = 48, 8


@dataclass(frozen=True)
class Shape:
    rollouts: int
    turns: int
    result_tokens: int
    extra: str = "none"  # or "screenshot" or "routing", on each turn


@functools.cache
def source_code():
    sources = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-r]*/*.py"))
    return "".join(path.read_text("ascii", "ignore") for path in sources)


def build_model(directory):
    """The demo's chat template and config, with a tokenizer that is trained on source code."""
    from transformers import PreTrainedTokenizerFast

    from rollscope.demo.model import build_tokenizer

    demo = build_tokenizer(directory)
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([source_code()], trainer)
    bpe.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=demo.eos_token, pad_token=demo.pad_token, chat_template=demo.chat_template
    ).save_pretrained(directory)
    np.save(directory / "corpus.npy", load_tokenizer(directory).encode(source_code()))


def screenshot(number):
    """1080p, with a page of text and a photograph's worth of noise."""
    image = Image.new("RGB", (1920, 1080), "white")
    start = number * 5000 % (len(source_code()) - 5000)
    ImageDraw.Draw(image).multiline_text((20, 20), source_code()[start : start + 1500], fill="black")
    image.paste(Image.frombytes("RGB", (480, 270), np.random.default_rng(number).bytes(480 * 270 * 3)), (1300, 400))
    return image


@functools.cache
def _screenshots():
    return itertools.cycle([screenshot(number) for number in range(32)])


@functools.cache
def _routing(tokens):
    return np.random.default_rng(0).integers(0, 128, (tokens, LAYERS, EXPERTS_A_TOKEN), dtype=np.uint8)


class Script:
    """What the model and the tool will say in one step: stretches of source code, with their real ids."""

    current: ContextVar["Script"] = ContextVar("script")

    def __init__(self, shape, model, seed, starts=()):
        self.starts = starts  # for `Worker`, an event for each rollout
        rng, count, tokenizer = np.random.default_rng(seed), shape.rollouts * shape.turns, load_tokenizer(model)
        corpus = np.load(model / "corpus.npy")

        def draw(number, length):
            return [corpus[start : start + length].tolist() for start in rng.integers(0, len(corpus) - length, number)]

        ending = tokenizer.encode(call("read", path="a.py") + "<|im_end|>")
        before = tokenizer.encode("\n<|im_start|>user\n<tool_response>\n")
        after = tokenizer.encode("\n</tool_response><|im_end|>\n<|im_start|>assistant\n")
        logprobs = (-rng.gamma(0.3, 2, (count, REPLY_TOKENS))).astype("float32").tolist()
        replies = [ids + ending for ids in draw(count, REPLY_TOKENS - len(ending))]
        results = draw(count, shape.result_tokens - len(before) - len(after))
        texts = tokenizer.backend_tokenizer.decode_batch(results)

        self.shape, self.prompts = shape, draw(-(-shape.rollouts // GROUP), PROMPT_TOKENS)
        self.replies, self.results = zip(replies, logprobs, strict=True), iter(texts)
        self.ids_of = {text: before + ids + after for text, ids in zip(texts, results, strict=True)}
        self.screenshots = _screenshots() if shape.extra == "screenshot" else None
        self.routing = _routing(PROMPT_TOKENS + response_length(shape)) if shape.extra == "routing" else None

    def batch(self, step):
        numbers = range(self.shape.rollouts)
        groups = [f"{step}-{number // GROUP}" for number in numbers]
        return make_batch(list(map(str, numbers)), step=step, uid=groups, index=[number // GROUP for number in numbers])


class Server:
    """Its `generate` and the tool's `execute` are decorated as verl's own are, which does nothing without a backend."""

    @rollout_trace_op
    async def generate(self, request_id, *, prompt_ids, sampling_params, **_):
        await asyncio.sleep(0)
        script = Script.current.get()
        ids, logprobs = next(script.replies)
        routing = None if script.routing is None else script.routing[: len(prompt_ids) + len(ids)]
        return TokenOutput(token_ids=ids, log_probs=logprobs, stop_reason="completed", routed_experts=routing)


class Read(BaseTool):
    @rollout_trace_op
    async def execute(self, instance_id, parameters, **_):
        await asyncio.sleep(0)
        script = Script.current.get()
        text, more = next(script.results), {"image": [next(script.screenshots)]} if script.screenshots else {}
        return ToolResponse(text=text, **more), 0.0, {"status": "success", "bytes": len(text)}


class Loop(ToolAgentLoop):
    """The stock loop, with ids that are ready, and a stand-in for the processor of a vision model."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if Script.current.get().screenshots:
            self.processor = SimpleNamespace(image_processor=True)

    def _assert_mm_supported(self, has_multi_modal):
        pass

    async def process_multi_modal_info(self, messages):
        return {}

    async def ct_build_initial_tokens(self, messages, **_):
        return Script.current.get().prompts[int(messages[0]["content"]) // GROUP]

    async def ct_merge_context_msg(self, previous, updated, ids, mask, logprobs=None, tools=None):
        content, script = updated[-1]["content"], Script.current.get()
        added = script.ids_of.get(content if isinstance(content, str) else content[-1]["text"])
        added = added or next(iter(script.ids_of.values()))  # for a result that verl has cut
        return MergeResult(ids + added, len(added)), mask + [0] * len(added), logprobs + [0.0] * len(added)


class Worker(AgentLoopWorker):
    """verl's worker without its padding, which no system traces, and whose time varies by more than ours is."""

    async def _run_agent_loop(self, *args, **kwargs):
        # Building a loop takes 5 ms. Two workers that start their rollouts by turns meet the same machine.
        await Script.current.get().starts[int(kwargs["raw_prompt"][0]["content"])].wait()
        return await super()._run_agent_loop(*args, **kwargs)

    async def _agent_loop_postprocess(self, output, *_, **__):
        return output

    def _postprocess(self, *_, **__):
        return DataProto()


def response_length(shape):
    return shape.turns * (REPLY_TOKENS + shape.result_tokens)  # It ends at the last result.


def config_for(shape, model, directory, tool=Read, loop=Loop):
    settings = {
        "data.max_response_length": response_length(shape),
        "R.agent.default_agent_loop": loop.__name__,
        "R.multi_turn.max_assistant_turns": None,
        "R.multi_turn.max_tool_response_length": 100_000,
    }
    tools = [native_tool("read") | {"class_name": f"{tool.__module__}.{tool.__name__}"}]
    loops = [loop_entry(loop.__name__, f"{loop.__module__}.{loop.__name__}")]
    directory.mkdir(exist_ok=True)
    return make_config(model, directory, settings, tools=tools, loops=loops)
