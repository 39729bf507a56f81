"""A real worker that gets stuck in the way named by each line of its input, in a forked process of its own.

Forking saves importing verl for each case. It answers each line with that process's pid.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import support
from rollscope.integrations.verl import TracedAgentLoopWorker
from support.scripted import ScriptedServer, call, make_batch, make_config, reward_handles
from support.verl_parts import native_tool

THRESHOLD = 2


def slow_scorer():
    time.sleep(3600)  # the scorer blocks


async def score(data):
    if data.non_tensor_batch["uid"][0] == "odd":
        await asyncio.to_thread(slow_scorer)
    return 1.0, {}


async def get_stuck(case, model, directory, mcp_entry):
    fast, sleepy = [call("native", sleep=0.5), "Done."], [call("native", sleep=3600)]
    odd_one, others, count = {
        "mcp": ([call("echo", sleep=3600)], fast, 3),
        "generate": ([asyncio.Event(), "Done."], ["Done."], 63),
        "scorer": (["Done."], ["Done."], 3),
        "thread": ([call("fetch", seconds=3600)], fast, 3),
        "blocked": ([call("native", sleep=1, block=3600)], [call("native", sleep=3), "Done."], 31),
        "regex": ([call("native", sleep=1, regex=1)], [call("native", sleep=3), "Done."], 7),
        "many": (sleepy, sleepy, 299),
        "few": (sleepy, ["Done."], 3),
    }[case]
    settings = {
        "rollscope.stuck_after": THRESHOLD,
        "R.multi_turn.function_tool_path": f"{support.__path__[0]}/function_tools.py",
    }
    config = make_config(model, directory, settings, tools=[native_tool("native"), *[mcp_entry] * (case == "mcp")])
    server = ScriptedServer(model, {"odd one": odd_one, "other": others})
    worker = TracedAgentLoopWorker(config, server, None, reward_handles(score) if case == "scorer" else None)
    await worker.generate_sequences(make_batch(["other"] * count + ["odd one"], uid=["usual"] * count + ["odd"]))


if __name__ == "__main__":
    for line in sys.stdin:
        case, directory, mcp_entry = json.loads(line)
        if pid := os.fork():
            print(pid, flush=True)
            continue
        log = os.open(f"{directory}/training.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        asyncio.run(get_stuck(case, sys.argv[1], Path(directory), mcp_entry))
        os._exit(0)
