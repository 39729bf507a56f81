"""Measures one system, in a process of its own, and writes the figures as JSON.

python -m recording.measure SYSTEM ROLLOUTS TURNS RESULT_TOKENS EXTRA ROUNDS MODEL DIRECTORY

Stock verl and the system run the same step at the same time, on one event loop, and each callback's CPU time goes to
its side. The two take turns every few milliseconds, so whatever slows the machine slows both.
"""

import asyncio
import contextlib
import gc
import json
import logging
import sys
import threading
import time
from collections import Counter
from contextvars import ContextVar, copy_context
from pathlib import Path
from types import SimpleNamespace

from recording.systems import SYSTEMS, Floor, Stock, cpu_seconds
from recording.workload import Script, Shape

PASSES_UNTIL_ALL_WAIT = 4  # of the event loop, from the start of a step until each of its rollouts waits to begin
_side = ContextVar("side", default=None)


@contextlib.contextmanager
def seconds_by_side():
    """A garbage collection walks the objects of both sides, so its time is shared out by how many each allocates."""
    run, seconds, allocated = asyncio.Handle._run, Counter(), Counter()
    collector = SimpleNamespace(started=0.0, seconds=0.0, objects=0)

    def timed(handle):
        if (side := handle._context.get(_side)) is None:
            run(handle)
            return
        with side.switched_on():
            objects, started = collector.objects + gc.get_count()[0], time.thread_time() - collector.seconds
            run(handle)
            seconds[side] += time.thread_time() - collector.seconds - started
            allocated[side] += max(collector.objects + gc.get_count()[0] - objects, 0)

    def on_collection(phase, _):
        if phase == "start":
            collector.objects += gc.get_count()[0]
        if threading.current_thread() is threading.main_thread():
            if phase == "start":
                collector.started = time.thread_time()
            else:
                collector.seconds += time.thread_time() - collector.started

    asyncio.Handle._run = timed
    gc.callbacks.append(on_collection)
    yield seconds
    gc.callbacks.remove(on_collection)
    asyncio.Handle._run = run
    for side, count in allocated.items():
        seconds[side] += collector.seconds * count / allocated.total()


def background_seconds():
    """Of this process's threads, apart from the event loop's and those in which verl tokenises."""
    ours = [t for t in threading.enumerate() if t is threading.main_thread() or t.name.startswith("asyncio_")]
    return time.process_time() - sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)


async def run_round(stock, system, shape, model, step, spans_by_then):
    steps, starts = [], [asyncio.Event() for _ in range(shape.rollouts)]
    for side in (stock, system) if step % 2 else (system, stock):
        context, script = copy_context(), Script(shape, model, step, starts)
        context.run(_side.set, side)
        context.run(Script.current.set, script)
        steps.append((side.worker.generate_sequences(script.batch(step)), context))
    gc.collect()
    gc.freeze()  # The scripts' ints are no part of what is measured.
    background = background_seconds()
    with seconds_by_side() as seconds:
        running = [asyncio.create_task(work, context=context) for work, context in steps]
        for _ in range(PASSES_UNTIL_ALL_WAIT):
            await asyncio.sleep(0)
        for start in starts:
            start.set()
        await asyncio.gather(*running)
    settling = threading.Thread(target=system.settle, args=[spans_by_then])  # so that what it does is counted
    if system.polls_to_settle:
        settling.run()
    else:
        settling.start()
        settling.join()
    return seconds[stock], seconds[system] - seconds[stock], background_seconds() - background


async def measure(name, shape, rounds, model, directory):
    """Start-up and the first round are left out for all."""
    system, stock = SYSTEMS[name](shape, model, directory / name), Stock(shape, model, directory / "baseline")
    spans = shape.rollouts * (system.spans_per_rollout + shape.turns * system.spans_per_turn)
    empty_bytes, helper_before = system.stored_bytes(), 0
    try:
        await run_round(stock, system, shape, model, 0, spans)
        helper_before = cpu_seconds(system.helper) if system.helper else 0
        measured = []
        for step in range(1, rounds + 1):
            floor_before = system.server.seconds if isinstance(system, Floor) else None
            baseline, caller, background = await run_round(stock, system, shape, model, step, (step + 1) * spans)
            measured.append(
                (baseline, caller if floor_before is None else system.server.seconds - floor_before, background)
            )
        peak = _peak_memory("self")
        helper_peak = _peak_memory(system.helper.pid) if system.helper else 0
    finally:
        helper_seconds = (system.close() or helper_before) - helper_before
    turns, sent = shape.rollouts * shape.turns, (rounds + 1) * spans
    return {
        "stock": [baseline / turns for baseline, _, _ in measured],
        "caller": [caller / turns for _, caller, _ in measured],
        "all": [(caller + background + helper_seconds / rounds) / turns for _, caller, background in measured],
        "helper": helper_seconds / rounds / turns,
        "bytes": (system.stored_bytes() - empty_bytes) / ((rounds + 1) * shape.rollouts),
        "memory": peak,
        "helper_memory": helper_peak,
        "sent": sent,
        "lost": sent - system.stored_spans(),
    }


def _peak_memory(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    name, rollouts, turns, result_tokens, extra, rounds, model, directory = sys.argv[1:]
    logging.disable(logging.WARNING)
    shape = Shape(int(rollouts), int(turns), int(result_tokens), extra)
    figures = asyncio.run(measure(name, shape, int(rounds), Path(model), Path(directory)))
    Path(directory, "figures.json").write_text(json.dumps(figures))
