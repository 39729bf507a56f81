"""What recording costs for each turn, through verl's real worker: PYTHONPATH=tests python benchmarks/recorder_cost.py

320 concurrent rollouts of 8 turns. Eight share a 1,000-token prompt. A turn generates 200 tokens with logprobs and gets
a 2 KB tool result, which adds 500 tokens to the next prompt. Ids follow Zipf(1.1) over a vocabulary of 151,936.
"""

import asyncio
import contextlib
import gc
import io
import logging
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from verl.experimental.agent_loop import AgentLoopWorker
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.tokenizer.continuous_token import MergeResult
from verl.workers.rollout.replica import TokenOutput

from rollscope.demo.model import build_tokenizer
from rollscope.integrations.verl import TracedAgentLoopWorker
from support.runs import tuples
from support.scripted import call, load_tokenizer, make_batch, make_config
from support.verl_parts import loop_entry, native_tool

ROLLOUTS, TURNS, REPEATS = 320, 8, 7
PROMPT_TOKENS, REPLY_TOKENS, RESULT_TOKENS, RESULT_BYTES, VOCABULARY = 1000, 200, 500, 2048, 151_936


class Workload:
    def __init__(self):
        rng = np.random.default_rng(0)
        weights = np.arange(1, VOCABULARY + 1) ** -1.1

        def draw(*shape):
            return rng.choice(VOCABULARY, shape, p=weights / weights.sum()).tolist()

        self.prompts = draw(ROLLOUTS // 8, PROMPT_TOKENS)
        self.replies, self.result_ids = draw(ROLLOUTS * TURNS, REPLY_TOKENS), draw(ROLLOUTS * TURNS, RESULT_TOKENS)
        self.logprobs = (-rng.gamma(0.3, 2, (ROLLOUTS * TURNS, REPLY_TOKENS))).astype("float32").tolist()
        sources = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-r]*/*.py"))
        text = "".join(path.read_text("ascii", "ignore") for path in sources)
        starts = (index * RESULT_BYTES % (len(text) - RESULT_BYTES) for index in range(ROLLOUTS * TURNS))
        self.results = [text[start : start + RESULT_BYTES] for start in starts]

    def rewind(self):
        self.next_reply = iter(zip(self.replies, self.logprobs, strict=True)).__next__
        self.next_result, self.next_result_ids = iter(self.results).__next__, iter(self.result_ids).__next__


WORK = Workload()


class Server:
    def __init__(self, model):
        self.call_ids = load_tokenizer(model).encode(call("read", path="a.py"))

    async def generate(self, request_id, **_):
        ids, logprobs = WORK.next_reply()
        return TokenOutput(
            token_ids=self.call_ids + ids[len(self.call_ids) :], log_probs=logprobs, stop_reason="completed"
        )


class Read(BaseTool):
    async def execute(self, instance_id, parameters, **_):
        return ToolResponse(text=WORK.next_result()), 0.0, {"status": "success", "bytes": RESULT_BYTES}


class Loop(ToolAgentLoop):
    """The stock loop, with the workload's ids in place of those of the small tokenizer."""

    async def ct_build_initial_tokens(self, messages, **_):
        return WORK.prompts[int(messages[0]["content"]) // 8]

    async def ct_merge_context_msg(self, previous, updated, ids, mask, logprobs=None, tools=None):
        added = WORK.next_result_ids()
        return MergeResult(ids + added, len(added)), mask + [0] * len(added), logprobs + [0.0] * len(added)


async def measure(worker_class, model, directory):
    settings = {
        "data.max_response_length": TURNS * (REPLY_TOKENS + RESULT_TOKENS),  # It ends after the eighth result.
        "R.agent.default_agent_loop": "benchmark",
        "R.multi_turn.max_assistant_turns": None,
        "R.multi_turn.max_tool_response_length": RESULT_BYTES,
    }
    tools = [native_tool("read") | {"class_name": f"{__name__}.Read"}]
    config = make_config(model, directory, settings, tools=tools, loops=[loop_entry("benchmark", f"{__name__}.Loop")])
    with contextlib.redirect_stdout(io.StringIO()):
        worker = worker_class(config, Server(model))
    WORK.rewind()
    gc.collect()
    caller, process = time.thread_time(), time.process_time()
    await worker.generate_sequences(make_batch([str(number) for number in range(ROLLOUTS)]))
    figures = {"caller": time.thread_time() - caller, "process": time.process_time() - process}
    return figures | (finish(worker.recorder) if hasattr(worker, "recorder") else {})


def finish(recorder):
    """Close the recorder, watching its scribe's CPU time for as long as it lives."""
    assert recorder.flush()
    (status,) = recorder.directory.glob("writers/*.json")
    scribe = psutil.Process(int(status.read_text().partition('"scribe_pid":')[2].partition(",")[0]))
    recorder.close(timeout=0)
    with contextlib.suppress(psutil.NoSuchProcess):
        while scribe.status() != psutil.STATUS_ZOMBIE:
            seconds = sum(scribe.cpu_times()[:2])
            time.sleep(0.005)
    counts = (
        "SELECT (SELECT count(*) FROM turns), (SELECT count(result) FROM tool_calls), (SELECT count(*) FROM losses)"
    )
    assert tuples(recorder.directory, counts) == [(ROLLOUTS * TURNS, ROLLOUTS * TURNS, 0)]
    return {"scribe": seconds, "bytes": sum(path.stat().st_size for path in recorder.directory.glob("sealed/*/*"))}


def show(label, values, unit="us"):
    values = [value / (ROLLOUTS * TURNS) * (1e6 if unit == "us" else 1) for value in values]
    print(f"{label:<48}{statistics.median(values):>8,.0f} {unit}  ({min(values):,.0f} to {max(values):,.0f})")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        build_tokenizer(model)
        logging.disable()  # Random ids now and then spell a broken tool call, which verl logs.
        gc.freeze()  # The workload's millions of ints are no part of what is measured.

        def run(worker_class):
            return asyncio.run(measure(worker_class, model, Path(tempfile.mkdtemp(dir=scratch))))

        # In pairs, because a process gets slower as its heap ages. The first pair only warms up.
        _, *pairs = ((run(AgentLoopWorker), run(TracedAgentLoopWorker)) for _ in range(REPEATS + 1))
        stock, traced = zip(*pairs, strict=True)

    print(f"For each turn: the median of {REPEATS} pairs of runs, and their range")
    show("Stock verl, CPU on the caller", [figures["caller"] for figures in stock])
    for key, label in {"caller": "on the caller", "process": "in the whole worker"}.items():
        show(f"rollscope adds {label}", [ours[key] - theirs[key] for theirs, ours in pairs])
    show("The scribe, with its start and sealing", [figures["scribe"] for figures in traced])
    show("Sealed Parquet", [figures["bytes"] for figures in traced], "B ")


if __name__ == "__main__":
    main()
