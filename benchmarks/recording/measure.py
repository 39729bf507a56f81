"""Measures one system, in a process of its own, and writes the figures as JSON.

python -m recording.measure SYSTEM ROLLOUTS TURNS RESULT_TOKENS ROUNDS MODEL DIRECTORY
"""

import asyncio
import contextlib
import gc
import json
import logging
import resource
import sys
import time
from pathlib import Path

from recording.systems import SYSTEMS, Floor, Stock, cpu_seconds
from recording.workload import Script, Shape


@contextlib.contextmanager
def longest_callback():
    """How long any one rollout holds the event loop, in seconds of wall time."""
    run, main, longest = asyncio.Handle._run, asyncio.current_task(), [0.0]

    def timed(handle):
        is_rollout = getattr(handle._callback, "__self__", None) is not main
        started = time.perf_counter()
        run(handle)
        if is_rollout:
            longest[0] = max(longest[0], time.perf_counter() - started)

    asyncio.Handle._run = timed
    yield longest
    asyncio.Handle._run = run


async def run_step(system, script, step, spans_by_then):
    batch = script.begin(step)
    gc.collect()
    gc.freeze()  # The script's millions of ints are no part of what is measured.
    caller, process = time.thread_time(), time.process_time()
    with system.switched_on(), longest_callback() as stall:
        await system.worker.generate_sequences(batch)
    caller, settling = time.thread_time() - caller, time.thread_time()
    system.settle(spans_by_then)
    waiting = time.thread_time() - settling if system.helper else 0.0  # our own polling
    gc.unfreeze()
    return {"caller": caller, "process": time.process_time() - process - waiting, "stall": stall[0]}


async def measure(name, shape, rounds, model, directory):
    """Each round is a step of stock verl and the same step with the system. Start-up is left out for all."""
    system, stock = SYSTEMS[name](shape, model, directory / name), Stock(shape, model, directory / "baseline")
    per_rollout = system.spans_per_rollout + shape.turns * system.spans_per_turn
    try:
        warm_up = Script(Shape(8, shape.turns, shape.result_tokens), 0)
        for warming in (stock, system):
            await run_step(warming, warm_up, 0, 8 * per_rollout)
        bytes_before, helper_before = system.stored_bytes(), cpu_seconds(system.helper) if system.helper else 0
        pairs = []
        for step in range(1, rounds + 1):
            script, floor_before = Script(shape, step), getattr(getattr(system, "server", None), "seconds", 0)
            without = await run_step(stock, script, step, 0)
            with_it = await run_step(system, script, step, (8 + step * shape.rollouts) * per_rollout)
            added = {key: with_it[key] - without[key] for key in ("caller", "process")}
            if isinstance(system, Floor):
                added = dict.fromkeys(added, system.server.seconds - floor_before)
            pairs.append((with_it if name == "stock" else added) | {"stall": with_it["stall"]})
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        helper_peak = _peak_memory(system.helper.pid) if system.helper else 0
    finally:
        helper_seconds = (system.close() or helper_before) - helper_before
    turns, sent = shape.rollouts * shape.turns, (8 + rounds * shape.rollouts) * per_rollout
    return {
        "caller": [pair["caller"] / turns for pair in pairs],
        "all": [(pair["process"] + helper_seconds / rounds) / turns for pair in pairs],
        "stall": [pair["stall"] for pair in pairs],
        "bytes": (system.stored_bytes() - bytes_before) / (rounds * shape.rollouts),
        "memory": peak,
        "helper_memory": helper_peak,
        "sent": sent,
        "lost": sent - system.stored_spans(),
    }


def _peak_memory(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    name, *numbers, model, directory = sys.argv[1:]
    *shape, rounds = map(int, numbers)
    logging.disable(logging.WARNING)
    figures = asyncio.run(measure(name, Shape(*shape), rounds, Path(model), Path(directory)))
    Path(directory, "figures.json").write_text(json.dumps(figures))
