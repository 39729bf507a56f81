"""`TracedMCPTool` against real servers, when all goes well."""

import asyncio
import json

import psutil
import pytest

from rollscope.integrations.mcp import results
from support.mcp_tools import load_tools, other_tasks_end, use
from support.runs import everything_stored, one, rows, tuples


async def test_the_whole_result_is_kept_with_progress_logs_and_phases(server, tmp_path, recorder, run):
    text = await use(load_tools(tmp_path, server.entry, rate_limit=100)["everything"], recorder)
    assert text.splitlines() == [
        "some text",
        "[image/png content, not shown]",
        "[audio/wav content, not shown]",
        "[resource notes: file:///notes]",
        "embedded",
    ]

    call = one(run, "SELECT c.*, attributes FROM tool_calls c JOIN spans USING (span_id)")
    metadata = call["metadata"]
    assert [block["type"] for block in metadata["content"]] == ["text", "image", "audio", "resource_link", "resource"]
    assert (call["status"], call["result"], metadata["structuredContent"]) == ("ok", text, {"answer": 42})
    assert metadata["_meta"]["request_meta"]["traceparent"].startswith(f"00-{call['trajectory_id']}-{call['span_id']}-")
    events = {event["name"]: event["attributes"] for event in call["events"]}
    assert events["progress"] == {"progress": 1, "total": 2, "message": "half way"}
    assert "a log line" in events["log"]["data"]
    assert (call["server"], call["attempts"], call["attributes"]["mcp.method.name"]) == ("test", 1, "tools/call")
    assert None not in (call["queue_seconds"], call["connect_seconds"], call["call_seconds"])


async def test_is_error_is_an_error(server, tmp_path, recorder, run):
    assert (
        await use(load_tools(tmp_path, server.entry)["refuse"], recorder, text="rate limited") == "Error: rate limited"
    )
    call = one(run, "SELECT c.*, attributes FROM tool_calls c JOIN spans USING (span_id)")
    assert (call["status"], call["error"], call["metadata"]["isError"]) == ("error", "rate limited", True)
    assert call["attributes"]["error.type"] == "tool_error"


async def test_a_result_far_above_the_sdks_limit_arrives_and_one_above_ours_is_refused(
    server, tmp_path, recorder, monkeypatch
):
    echo = load_tools(tmp_path, server.entry, session="trajectory")["echo"]
    assert len(await use(echo, recorder, text="x", repeat=3_000_000)) == 3_000_000
    monkeypatch.setattr(results, "MAX_RESULT_CHARACTERS", 1 << 20)
    assert "3 MiB is over the limit of 1 MiB" in await use(echo, recorder, text="x", repeat=3_000_000)


async def test_more_calls_than_httpxs_default_cap_are_in_flight_at_once(http_server, tmp_path, recorder):
    tools, text = load_tools(tmp_path, http_server.entry), str(tmp_path)
    waiting = [asyncio.create_task(use(tools["echo"], recorder, text=text, sleep=3600)) for _ in range(130)]
    async with asyncio.timeout(60):
        while await use(tools["times_run"], recorder, text=text) != "130":
            await asyncio.sleep(0.1)
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)


@pytest.mark.parametrize("ending", [None, ValueError, asyncio.CancelledError])
async def test_a_trajectory_has_its_own_session_which_closes_however_it_ends(server, tmp_path, recorder, ending):
    count = load_tools(tmp_path, server.entry, session="trajectory")["count"]
    children, seen = set(psutil.Process().children()), []

    async def play():
        with recorder.trajectory("agent"):
            seen.append([await use(count) for _ in range(3)])
            if ending:
                raise ending

    await asyncio.gather(play(), play(), return_exceptions=True)
    assert seen == [["1", "2", "3"]] * 2
    await other_tasks_end()
    assert set(psutil.Process().children()) <= children


async def test_waiting_for_our_own_limiter_never_times_a_call_out(http_server, tmp_path, recorder, run):
    echo = load_tools(tmp_path, http_server.entry, rate_limit=1, timeout=2)["echo"]
    await asyncio.gather(*(use(echo, recorder, text=str(number)) for number in range(5)))
    assert tuples(run, "SELECT result FROM tool_calls ORDER BY ended_at") == [(str(number),) for number in range(5)]
    assert one(run, "SELECT max(queue_seconds) AS longest FROM tool_calls")["longest"] > 3


async def test_calls_that_waited_for_a_slow_handshake_keep_to_the_rate(shared_server, tmp_path, recorder, run):
    echo = load_tools(tmp_path, shared_server("stdio").entry, rate_limit=2)["echo"]
    await asyncio.gather(*(use(echo, recorder) for _ in range(4)))
    assert one(run, "SELECT max(queue_seconds) AS longest FROM tool_calls")["longest"] > 1.4


async def test_a_call_that_starts_as_the_last_one_ends_does_not_hang(server, tmp_path, recorder):
    """verl's client disconnected whenever no call was in flight, and hung if one arrived just then."""
    echo = load_tools(tmp_path, server.entry)["echo"]

    async def follow(leader, ticks):
        await leader
        for _ in range(ticks):
            await asyncio.sleep(0)
        return await use(echo, recorder, text="second")

    async with asyncio.timeout(60):
        for ticks in range(10):
            assert await follow(asyncio.create_task(use(echo, recorder)), ticks) == "second"


def test_tools_listed_on_one_event_loop_work_on_the_next_ones(server, tmp_path, recorder):
    """verl 0.7 kept the stdio session of the loop on which it had listed the tools, and hung."""
    echo, children = load_tools(tmp_path, server.entry)["echo"], set(psutil.Process().children())

    async def step():
        async with asyncio.timeout(60):
            return await asyncio.gather(*(use(echo, recorder, text="hi") for _ in range(20)))

    assert [asyncio.run(step()) for _ in range(2)] == [["hi"] * 20] * 2
    assert set(psutil.Process().children()) <= children


async def test_outside_any_loop_an_instance_is_a_trajectory(http_server, tmp_path):
    count = load_tools(tmp_path, http_server.entry, session="trajectory")["count"]
    instance, _ = await count.create()
    assert [(await count.execute(instance, {}))[0].text for _ in range(2)] == ["1", "2"]
    await count.release(instance)
    assert (await count.execute("never created", {}))[0].text == "1"
    assert tuples(tmp_path / "default-runs", "SELECT status FROM trajectories") == [("ok",)] * 2


async def test_credentials_reach_the_server_and_nothing_else(
    server, tmp_path, recorder, run, monkeypatch, caplog, capfd
):
    caplog.set_level("INFO")
    monkeypatch.setenv("FROM_SHELL", "secret-from-shell")
    entry = dict(server.entry)
    if server.transport == "stdio":
        entry["env"] = {"SERVICE_TOKEN": "${FROM_SHELL}"}
        entry["args"] = [*entry["args"], "--api-key", "secret-argument", "--token=secret-joined"]
    else:
        entry["url"] += "?apiKey=secret-in-url"
        entry |= {"headers": {"X-Team": "${FROM_SHELL}"}, "auth_token": "secret-bearer"}
    tools = load_tools(tmp_path, entry)

    shown = [await use(tools["whoami"], recorder), await use(tools["whoami"], recorder, fail=True)]
    shown.append(
        await use(tools["die"], recorder)
        if server.transport == "stdio"
        else await use(tools["whoami"], recorder, fault="401")
    )
    assert shown[0].count("[masked]") >= 2
    assert all("[masked]" in json.dumps(row, default=str) for row in rows(run, "FROM tool_calls"))
    assert "secret-" not in "".join([*shown, everything_stored(run), caplog.text, *capfd.readouterr()])
