"""A bad disk never stops training. ROLLSCOPE_STALL_SECONDS sets how long it stalls."""

import json
import os
import resource
import time

import psutil
import pytest
from verl.experimental.agent_loop import AgentLoopWorker

from rollscope.integrations.verl import TracedAgentLoopWorker
from rollscope.queries import Store, stuck_calls
from rollscope.tracer.writer import outbox, placeholders
from support.runs import one, tuples
from support.scripted import ScriptedServer, assert_same_output, call, make_batch, make_config
from support.verl_parts import native_tool

SCRIPT = {"go": [call("big"), "Done."]}
ROLLOUTS = 8
ROWS_OF_A_STEP = 1 + ROLLOUTS * 6  # the batch; and a trajectory, two turns, a call, its delivery and a sequence


@pytest.fixture
async def job(model, tmp_path, run):
    """A function that runs one step and checks its output against stock verl's, and the worker's writer process."""
    config = make_config(model, tmp_path, tools=[native_tool("big", "Big")])
    expected = await AgentLoopWorker(config, ScriptedServer(model, SCRIPT)).generate_sequences(
        make_batch(["go"] * ROLLOUTS)
    )
    worker = TracedAgentLoopWorker(config, ScriptedServer(model, SCRIPT))

    async def step(number):
        assert_same_output(expected, await worker.generate_sequences(make_batch(["go"] * ROLLOUTS, step=number)))

    (status,) = run.glob("writers/*")
    return step, worker.recorder, psutil.Process(json.loads(status.read_text())["scribe_pid"])


async def test_a_disk_that_takes_no_data(job, run, capfd):
    step, recorder, writer = job
    await step(1)
    assert recorder.flush()
    writer.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    await step(2)
    assert recorder.flush()
    writer.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    await step(3)

    query = "SELECT step, status, count(*) FROM trajectories GROUP BY ALL ORDER BY ALL"
    assert tuples(run, query) == [(1, "ok", ROLLOUTS), (3, "ok", ROLLOUTS)]
    assert dict(tuples(run, "SELECT reason, count FROM losses")) == {
        "records could not be written (File too large)": ROWS_OF_A_STEP,
        placeholders.NOT_STORED: ROLLOUTS,
    }


async def test_a_disk_that_stalls(job, run, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKLOG_BYTES", 128 << 20)
    step, recorder, writer = job
    await step(0)
    assert recorder.flush()
    before, steps = psutil.Process().memory_info().rss, 0
    until = time.monotonic() + float(os.environ.get("ROLLSCOPE_STALL_SECONDS", 0))
    writer.suspend()
    try:
        while steps < 20 or time.monotonic() < until:  # Each step records 16 MB.
            steps += 1
            await step(steps)
        growth = psutil.Process().memory_info().rss - before
    finally:
        writer.resume()
    print(f"{steps} steps ran during the stall, and the worker grew by {growth >> 20} MiB.")
    assert growth < outbox.MAX_BACKLOG_BYTES * 1.5
    assert recorder.flush()
    await step(-1)

    assert tuples(run, "SELECT count(*) FROM tool_calls WHERE step = -1 AND status = 'ok'") == [(ROLLOUTS,)]
    kept = one(
        run,
        """SELECT (SELECT count(*) FROM spans WHERE status = 'ok') + (SELECT count(*) FROM sequences)
                + (SELECT count(*) FROM stored.deliveries) + (SELECT count(*) FROM stored.batches) AS rows""",
    )["rows"]
    assert kept == (steps + 2) * ROWS_OF_A_STEP
    ((missing,),) = tuples(run, "SELECT count(*) FROM stored.tool_calls WHERE result_digest = 'missing'")
    assert sum(count for (count,) in tuples(run, "SELECT count FROM losses")) == missing
    assert stuck_calls(Store(run), after=0) == []
