"""64 prompts x 5 rollouts through the real worker. ROLLSCOPE_LOAD_STEPS sets how many steps."""

import asyncio
import gc
import os
import random

import psutil
import pytest

from rollscope.integrations.verl import TracedAgentLoopWorker
from support.mcp_tools import TRANSPORTS, TestServer, mcp_entry, other_tasks_end
from support.runs import rows, tuples
from support.scripted import ScriptedServer, call, make_batch, make_config

pytestmark = pytest.mark.slow
STEPS = int(os.environ.get("ROLLSCOPE_LOAD_STEPS", 3))
ROLLOUTS = 64 * 5
each_transport = pytest.mark.parametrize(
    "transport", [each if each == "http" else pytest.param(each, marks=pytest.mark.long) for each in TRANSPORTS]
)


class StaggeredServer(ScriptedServer):
    """Spreads the calls out, so that the number in flight keeps touching zero."""

    async def generate(self, request_id, **kwargs):
        if request_id not in self.prompts:
            await asyncio.sleep(random.Random(request_id).random())
        return await super().generate(request_id, **kwargs)


def make_worker(model, directory, server, script, **settings):
    tools = [mcp_entry(directory, server.entry, selected=["echo", "die"], rate_limit=120, **settings)]
    config = make_config(model, directory, {"data.max_prompt_length": 64, "data.max_response_length": 256}, tools=tools)
    return TracedAgentLoopWorker(config, StaggeredServer(model, script))


@each_transport
async def test_many_steps_leak_nothing(transport, shared_server, model, tmp_path, run):
    server = shared_server(transport)
    worker, process = make_worker(model, tmp_path, server, {"go": [call("echo", text="hi"), "Done."]}), psutil.Process()
    children, usage = set(process.children()), []
    for step in range(STEPS):
        async with asyncio.timeout(120):
            await worker.generate_sequences(make_batch(["go"] * ROLLOUTS, step=step))
        worker.llm_client.forget()
        gc.collect()
        usage.append((process.memory_info().rss / 2**20, len(gc.get_objects()), len(asyncio.all_tasks())))
    print(server.transport, "(MiB, objects, tasks) after step 2:", usage[1], "and at the end:", usage[-1])

    assert tuples(run, "SELECT status, delivered, count(*) FROM tool_calls GROUP BY ALL") == [
        ("ok", "hi", STEPS * ROLLOUTS)
    ]
    memory, objects, tasks = (last - early for early, last in zip(usage[1], usage[-1], strict=True))
    assert memory < 40
    assert objects < 10_000  # Open connections vary by a few thousand. One leak for each call would be far more.
    assert tasks <= 2
    await worker.tools[0].client.close()
    await other_tasks_end()
    assert set(process.children()) <= children


@each_transport
async def test_faults_among_healthy_calls_and_then_a_restart(transport, model, tmp_path, run):
    expected = {"fine": ("ok", None), "silent": ("timeout", "no answer within 20 s")}
    script = {
        "fine": [call("echo", text="fine"), "Done."],
        "silent": [call("echo", text="silent", sleep=3600), "Done."],
    }
    if transport != "stdio":
        faults = {"500": "HTTP 500", "403": "HTTP 403", "429x1": None, "cut": "was cut", "drop": "was cut"}
        expected |= {fault: ("error" if cause else "ok", cause) for fault, cause in faults.items()}
        script |= {fault: [call("echo", text=fault, fault=fault), "Done."] for fault in faults}
    prompts = [*expected] * 10
    prompts += ["fine"] * (ROLLOUTS - len(prompts))
    random.Random(0).shuffle(prompts)

    with TestServer(transport) as server:
        worker = make_worker(model, tmp_path, server, script | {"die": [call("die"), "Done."]}, timeout=20)
        await worker.generate_sequences(make_batch(prompts, step=1))

        async def restart_once_dead():
            if server.process:
                await asyncio.to_thread(server.process.wait)
                await asyncio.to_thread(server.start)

        await asyncio.gather(
            worker.generate_sequences(make_batch([*["fine"] * (ROLLOUTS - 1), "die"], step=2)), restart_once_dead()
        )
        await worker.generate_sequences(make_batch(["fine"] * ROLLOUTS, step=3))

    calls = rows(run, "SELECT step, status, error, arguments ->> 'text' AS kind FROM tool_calls")
    assert len(calls) == 3 * ROLLOUTS
    for row in calls:
        if row["step"] == 2:
            causes = ("exited with code 3", "was cut", "unreachable", "event stream", "connection closed")
            assert row["status"] == "ok" or any(cause in row["error"] for cause in causes), row
        else:
            status, cause = expected[row["kind"]]
            assert row["status"] == status, row
            assert cause in row["error"] if cause else row["error"] is None, row
