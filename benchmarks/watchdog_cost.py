"""The watchdog's CPU with 1,000 calls in flight: PYTHONPATH=tests python benchmarks/watchdog_cost.py

Each call waits ten coroutines deep, behind `wait_for`. The minute that is measured starts with the calls, when
stacks are sampled most often.
"""

import asyncio
import json
import tempfile
import time

import psutil

from rollscope.tracer import Recorder

CALLS, SECONDS = 1000, 60


async def wait(depth):
    await (wait(depth - 1) if depth else asyncio.wait_for(asyncio.Event().wait(), 3600))


async def rollout(recorder):
    with recorder.trajectory("agent") as trajectory, trajectory.tool_call("search", {"query": "frozen lakes"}):
        await wait(10)


async def main():
    with tempfile.TemporaryDirectory() as run, Recorder(run, stuck_after=3600) as recorder:
        tasks = [asyncio.create_task(rollout(recorder)) for _ in range(CALLS)]
        await asyncio.sleep(0)
        recorder.flush()
        (status,) = recorder.directory.glob("writers/*")
        writer = psutil.Process(json.loads(status.read_text())["scribe_pid"])
        worker_before, writer_before = time.process_time(), sum(writer.cpu_times()[:2])
        await asyncio.sleep(SECONDS)
        print(f"The watchdog, in the worker: {(time.process_time() - worker_before) / SECONDS:.2%} of a core")
        print(f"Its writer process:          {(sum(writer.cpu_times()[:2]) - writer_before) / SECONDS:.2%} of a core")
        assert len(json.loads(status.read_text())["heartbeat"]["activities"]) == CALLS
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


if __name__ == "__main__":
    asyncio.run(main())
