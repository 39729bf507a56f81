"""A failure stays with the call that had it."""

import asyncio
import signal
import sys

import psutil
import pytest

from rollscope.integrations.errors import ConfigError
from support.mcp_tools import TRANSPORTS, TestServer, load_tools, other_tasks_end, use
from support.runs import has_ended, one, rows, soon, tuples


async def test_each_fault_ends_only_its_own_call_with_its_cause(remote_server, tmp_path, recorder, run):
    echo = load_tools(tmp_path, remote_server.entry, timeout=4, max_retries=0)["echo"]
    causes = {
        **{status: f"HTTP {status}" for status in ("400", "401", "403", "429", "500", "502", "503")},
        "cut": "the connection was cut",
        "drop": "the connection was cut",
        "hang": "no answer within 4 s",
    }
    if remote_server.transport == "sse":
        del causes["cut"]  # There the reply to a POST is only a receipt.
    healthy = [use(echo, recorder, text="fine", sleep=0.5) for _ in range(10)]
    texts = await asyncio.gather(*healthy, *(use(echo, recorder, fault=fault) for fault in causes))

    assert [*texts[:10], await use(echo, recorder, text="fine")] == ["fine"] * 11
    failed = {row["fault"]: row for row in rows(run, "SELECT *, arguments ->> 'fault' AS fault FROM tool_calls")}
    for (fault, cause), text in zip(causes.items(), texts[10:], strict=True):
        assert text.startswith(f"Error: echo failed: {cause}"), fault
        assert cause in failed[fault]["error"]
        assert failed[fault]["status"] == ("timeout" if fault == "hang" else "error")
        assert ("refused" in failed[fault]["error"], "refused" in text) == (fault.isdecimal(), False)


async def test_retry_after_is_honoured_and_each_attempt_is_recorded(remote_server, tmp_path, recorder, run):
    assert await use(load_tools(tmp_path, remote_server.entry)["echo"], recorder, text="hi", fault="429x2") == "hi"
    call = one(run, "SELECT *, epoch(ended_at - started_at) AS seconds FROM tool_calls")
    assert (call["status"], call["attempts"]) == ("ok", 3)
    assert [event["attributes"]["retry_after"] for event in call["events"]] == [1, 1]
    assert call["seconds"] >= 2


async def test_a_retry_after_beyond_the_deadline_fails_with_the_real_cause(http_server, tmp_path, recorder, run):
    text = await use(load_tools(tmp_path, http_server.entry, timeout=0.99)["echo"], recorder, fault="429")
    assert (text, one(run, "FROM tool_calls")["attempts"]) == ("Error: echo failed: HTTP 429 Too Many Requests.", 1)


@pytest.mark.parametrize("fault", ["500x1", "dropx1"])
@pytest.mark.parametrize(
    ("tool", "retry_safe", "is_retried"),
    [("echo", None, False), ("look", None, True), ("echo", ["echo"], True), ("look", False, False)],
)
async def test_what_may_have_run_is_retried_only_if_declared_safe(
    http_server, tmp_path, recorder, fault, tool, retry_safe, is_retried
):
    tools = load_tools(tmp_path, http_server.entry, retry_safe=retry_safe)
    text = await use(tools[tool], recorder, text=str(tmp_path), fault=fault)
    assert text == str(tmp_path) if is_retried else text.endswith("The call may have taken effect.")


@pytest.mark.parametrize("method", ["initialize", "notifications/initialized", "tools/list"])
@pytest.mark.parametrize("fault", ["503", "drop"])
async def test_a_fault_in_the_handshake_is_reported_and_the_next_call_works(
    remote_server, tmp_path, recorder, method, fault
):
    echo = load_tools(tmp_path, remote_server.entry, session="trajectory", max_retries=0)["echo"]
    with recorder.trajectory("agent"):
        remote_server.set_faults({method: fault})
        assert f"could not connect ({'HTTP 503' if fault == '503' else 'the connection was cut'}" in await use(echo)
        remote_server.set_faults({})
        assert await use(echo, text="hi") == "hi"
    await other_tasks_end()


async def test_a_handshake_that_hangs_times_the_call_out(remote_server, tmp_path, recorder, run):
    echo = load_tools(tmp_path, remote_server.entry, session="trajectory", timeout=1)["echo"]
    remote_server.set_faults({"initialize": "hang"})
    assert await use(echo, recorder) == "Error: echo failed: no connection within 1 s."
    assert tuples(run, "SELECT status FROM tool_calls") == [("timeout",)]
    await other_tasks_end()


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_server_that_dies_fails_its_calls_and_is_used_again_when_it_is_back(transport, tmp_path, recorder, run):
    with TestServer(transport) as server:
        tools = load_tools(tmp_path, server.entry)
        stateful = load_tools(tmp_path, server.entry, session="trajectory")
        with recorder.trajectory("agent"):
            assert [await use(stateful["count"]), await use(tools["echo"], text="hi")] == ["1", "hi"]
            texts = await asyncio.gather(use(tools["echo"], sleep=3600), use(tools["die"], text="out of memory"))
            if transport == "stdio":
                await use(stateful["die"])
            await asyncio.to_thread(server.restart)

            assert await use(tools["echo"], text="back") == "back"
            for _ in range(2):  # A new session would silently be a new episode.
                assert "session is lost" in await use(stateful["count"])
        assert await use(stateful["count"], recorder) == "1"

    assert all(text.startswith("Error:") and text.endswith("may have taken effect.") for text in texts)
    if transport == "stdio":
        error = one(run, "FROM tool_calls WHERE arguments LIKE '%sleep%'")["error"]
        assert "exited with code 3" in error
        assert "fatal: out of memory" in error


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_the_deadline_holds_against_a_frozen_server_and_a_dead_one_is_named(transport, tmp_path, recorder, run):
    with TestServer(transport) as server:
        echo = load_tools(tmp_path, server.entry, timeout=2, max_retries=1)["echo"]
        await use(echo, recorder)
        server.process.send_signal(signal.SIGSTOP)
        assert "no answer within 2 s" in await use(echo, recorder)
        server.process.send_signal(signal.SIGCONT)
        assert await use(echo, recorder, text="thawed") == "thawed"
    await asyncio.sleep(0.2)
    assert "the server is unreachable" in await use(echo, recorder)


async def test_a_stdio_call_that_never_answers_times_out_alone(shared_server, tmp_path, recorder, run):
    echo = load_tools(tmp_path, shared_server("stdio").entry, timeout=8)["echo"]
    texts = await asyncio.gather(use(echo, recorder, sleep=3600), use(echo, recorder, text="hi"))
    assert texts == ["Error: echo failed: no answer within 8 s. The call may have taken effect.", "hi"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "no-such-program"}, "cannot start no-such-program: No such file"),
        ({"command": "sh", "args": ["-c", "echo missing module >&2; exit 7"]}, r"exited with code 7\): missing module"),
        ({"url": "your_url_here"}, "is no http:// or https:// URL"),
    ],
)
def test_a_server_that_cannot_start_stops_the_job(tmp_path, entry, message):
    with pytest.raises(ConfigError, match=rf"servers.json: mcpServers.test .*{message}"):
        load_tools(tmp_path, entry)


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_an_unreachable_server_stops_the_job(tmp_path, transport):
    with pytest.raises(ConfigError, match=r"(?s)mcpServers.test at http://127.0.0.1.*unreachable.*Start the server"):
        load_tools(tmp_path, TestServer(transport).entry)


def test_a_refused_credential_stops_the_job(remote_server, tmp_path):
    remote_server.set_faults({"server/discover": "401", "initialize": "401"})
    with pytest.raises(ConfigError, match=r"(?s)HTTP 401.*\[masked\].*Check the credential"):
        load_tools(tmp_path, {**remote_server.entry, "auth_token": "a-wrong-token"})


async def test_half_a_surrogate_pair_in_the_arguments_fails_only_that_call(server, tmp_path, recorder, run):
    echo = load_tools(tmp_path, server.entry)["echo"]
    await asyncio.gather(use(echo, recorder, text="fine", sleep=0.3), use(echo, recorder, text="\ud83d"))
    assert tuples(run, "SELECT status FROM tool_calls ORDER BY status") == [("malformed",), ("ok",)]


# It keeps a child that holds its pipes, cuts an emoji in half, and does not keep to its output schema.
CARELESS_SERVER = r"""
import json, os, subprocess, sys
child = subprocess.Popen(["sleep", "600"])
tool = {"name": "go", "inputSchema": {"type": "object"}, "outputSchema": {"type": "object"}}
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "c", "version": "1"}},
    "tools/list": {"tools": [tool]},
    "tools/call": {"content": [{"type": "text", "text": f"{child.pid} \ud83d"}]},
}
for request in map(json.loads, sys.stdin):
    if request.get("params", {}).get("arguments"):
        os._exit(3)
    if "id" in request:
        known = request["method"] in results
        reply = {"result": results[request["method"]]} if known else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


async def test_a_careless_stdio_server_is_heard_its_death_is_noticed_and_its_children_go_with_it(tmp_path, recorder):
    go = load_tools(tmp_path, {"command": sys.executable, "args": ["-c", CARELESS_SERVER]})["go"]
    first = psutil.Process(int((await use(go, recorder)).removesuffix(" ?")))
    assert "exited with code 3" in await use(go, recorder, die=True)
    second = psutil.Process(int((await use(go, recorder)).removesuffix(" ?")))
    await go.client.close()
    await soon(lambda: has_ended(first) and has_ended(second))
