"""Each way of getting stuck, through the real worker, is named with its call, cause and line."""

import asyncio
import json
import linecache
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import support
from rollscope.integrations.verl import TracedAgentLoopWorker
from rollscope.queries import Store, problems
from rollscope.queries.reports.stuck import running_calls
from rollscope.tracer import Recorder
from support.mcp_tools import mcp_entry
from support.runs import eventually, one, rollscope, soon, tuples
from support.scripted import ScriptedServer, call, make_batch, make_config, responses
from support.verl_parts import native_tool


@pytest.fixture(scope="module")
def launcher(model):
    command, env = [sys.executable, "-m", "support.stuck_job", model], {"PYTHONPATH": f"{support.__path__[0]}/.."}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
    ) as process:
        yield process


@pytest.fixture
def get_stuck(launcher, tmp_path, run, http_server):
    pids = []

    def start(case):
        print(
            json.dumps([case, str(tmp_path), mcp_entry(tmp_path, http_server.entry, selected=["echo"])]),
            file=launcher.stdin,
            flush=True,
        )
        pids.append(int(launcher.stdout.readline()))
        eventually((run / "run.json").exists)
        return pids[-1]

    yield start
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def await_problem(run, is_complete):
    store = Store(run)

    def look():
        store.refresh()
        found = problems(store)
        return len(found) == 1 and found[0].calls[0].stack and is_complete(found[0]) and found[0]

    problem = eventually(look)
    oldest = problem.calls[0]
    print(f"Named {oldest.age_seconds - oldest.threshold_seconds:.1f} s after its threshold:\n{problem.describe()}")
    return problem


def source_line(problem):
    frame = next(frame for frame in problem.calls[0].stack if frame.endswith(problem.details[0].removeprefix("at: ")))
    path, number = re.match(r"(.*):(\d+) in ", frame).groups()
    return linecache.getline(path, int(number))


@pytest.mark.parametrize(
    ("case", "kind", "name", "cause", "line", "starves"),
    [
        ("mcp", "tool", "echo", "waiting", "receive()", 0),
        ("generate", "generate", "chat", "waiting", "await reply.wait()", 0),
        ("scorer", "reward", "reward", "waiting", "the scorer blocks", 0),
        ("thread", "tool", "fetch", "waiting", "waits in a thread", 0),
        ("blocked", "tool", "native", "loop_blocked", "blocks the loop", 31),
        ("regex", "tool", "native", "process_silent", "holds the GIL", 7),
    ],
)
def test_the_one_call_is_named(get_stuck, run, tmp_path, case, kind, name, cause, line, starves):
    pid = get_stuck(case)
    problem = await_problem(run, lambda found: found.calls[0].cause == cause and len(found.calls) == 1)

    (stuck,) = problem.calls
    assert (stuck.kind, stuck.name.split()[0], stuck.pid, stuck.starves) == (kind, name, pid, starves)
    assert line in source_line(problem)
    assert one(run, f"FROM trajectories WHERE trajectory_id = '{stuck.trajectory_id}'")["group_id"] == "odd"
    assert "odd (1 of 1 rollouts)" in problem.waiting_groups
    assert (stuck.server or "").startswith("test at http://127.0.0.1") == (case == "mcp")
    eventually(
        lambda: re.search(rf"rollscope: STUCK: 1 call to {kind}.*\({cause}\)", (tmp_path / "training.log").read_text())
    )


def test_three_hundred_calls_on_one_cause_are_one_headline(get_stuck, run):
    get_stuck("many")
    # A busy worker that is still starting its 300 rollouts can be silent, which is one problem of 300 waits too.
    await_problem(run, lambda found: sum((c.kind, c.cause) == ("tool", "waiting") for c in found.calls) == 300)

    result = rollscope("stuck", run)
    assert (result.returncode, re.findall(r"(?m)^\S.* open", result.stdout)) == (1, ["300 calls to tool native open"])


def test_a_stopped_worker_then_a_killed_one_then_a_resumed_job(get_stuck, run):
    pid = get_stuck("few")
    await_problem(run, lambda found: found.calls[0].cause == "waiting")
    os.kill(pid, signal.SIGSTOP)
    stopped = await_problem(run, lambda found: found.calls[0].cause == "process_silent")
    os.kill(pid, signal.SIGKILL)
    killed = await_problem(run, lambda found: found.calls[0].process_died)

    for problem in (stopped, killed):
        assert [(call.name, call.cause) for call in problem.calls] == [("native", "process_silent")]
        assert "await asyncio.sleep" in source_line(problem)
    assert tuples(run, "SELECT status, end_reason FROM trajectories WHERE group_id = 'odd'") == [("lost", "lost")]
    Recorder(run)
    assert rollscope("stuck", run, "--after", 0).returncode == 0


async def test_a_call_behind_the_rate_limit_is_queued_and_outlives_the_tool_deadline(model, tmp_path, run, http_server):
    tools = [mcp_entry(tmp_path, http_server.entry, selected=["echo"], rate_limit=0.2)]
    config = make_config(model, tmp_path, {"rollscope.stuck_after": 1, "rollscope.tool_timeout": 3}, tools=tools)
    worker = TracedAgentLoopWorker(config, ScriptedServer(model, {"go": [call("echo"), "Done."]}))
    rollouts, store = asyncio.create_task(worker.generate_sequences(make_batch(["go"] * 2))), Store(run)

    (queued,) = await soon(lambda: store.refresh() or [call for call in running_calls(store) if call.age_seconds > 3])
    assert queued.state == "queued"
    await rollouts
    assert tuples(run, "SELECT status FROM tool_calls") == [("ok",)] * 2


async def test_a_deadline_ends_any_tool_and_the_step_goes_on(model, tmp_path, run):
    settings = {
        "rollscope.tool_timeout": {"default": 0.3, "patient": 60},
        "R.multi_turn.function_tool_path": f"{support.__path__[0]}/function_tools.py",
    }
    tools = [native_tool("echo"), native_tool("patient"), native_tool("sandbox", "NeverCreated")]
    config = make_config(model, tmp_path, settings, tools=tools)
    calls = [
        call("echo", sleep=3600),
        call("echo", stubborn=1),
        call("fetch", seconds=1),
        call("sandbox"),
        call("patient", sleep=0.5),
    ]
    script = {f"case {number}": [text, "Done."] for number, text in enumerate(calls)}
    output = await TracedAgentLoopWorker(config, ScriptedServer(model, script)).generate_sequences(make_batch(script))

    statuses = tuples(
        run, "SELECT c.status FROM tool_calls c JOIN trajectories USING (trajectory_id) ORDER BY sample_index"
    )
    assert statuses == [("timeout",)] * 4 + [("ok",)]
    assert ["no answer within 0.3 s" in text for text in responses(output, model)] == [True] * 4 + [False]
    assert tuples(run, "SELECT DISTINCT end_reason FROM trajectories") == [("answered",)]
