"""Tool calls that a loop records itself: the decorator, `attach`, queues, and failures that a result reports."""

import asyncio
import json
import time

import pytest

from rollscope.tracer import FailureRule, attach, current_trajectory, tool
from support.runs import rows, tuples


class Sonar:
    @tool
    async def ping(self, depth, *, unit="m"):
        await asyncio.sleep(0)
        return {"depth": depth, "echo": sound(depth)}


@tool(name="sounding")
def sound(depth):
    """Lowers the lead."""
    if depth < 0:
        raise ValueError("aground")
    return f"{depth} fathoms", {"line": "hemp"}


async def test_the_decorator_records_inside_a_rollout_and_only_calls_through_outside(recorder, run):
    outside = await Sonar().ping(3)
    with recorder.trajectory("agent"):
        assert await Sonar().ping(3, unit="ft") == outside
        assert await asyncio.to_thread(sound, 2) == ("2 fathoms", {"line": "hemp"})
        with pytest.raises(ValueError, match="aground"):
            sound(depth=-1)
    ping, fine, failed = rows(run, "FROM tool_calls ORDER BY position")
    assert (ping["tool"], json.loads(ping["arguments"])) == ("ping", {"depth": 3, "unit": "ft"})
    assert json.loads(ping["result"])["depth"] == ping["metadata"]["depth"] == 3
    assert (fine["tool"], fine["result"], fine["metadata"]) == ("sounding", "2 fathoms", {"line": "hemp"})
    assert (failed["status"], failed["error"], failed["source"]) == ("error", "ValueError: aground", "observed")
    assert sound.__doc__ == "Lowers the lead."


def test_the_decorator_refuses_what_it_cannot_time():
    with pytest.raises(TypeError, match="generator"):
        tool(lambda: (yield))
    with pytest.raises(TypeError, match="name="):
        tool("search")


def test_attach_finds_only_a_running_rollout(recorder):
    with recorder.trajectory("first") as first, recorder.trajectory("second") as second:
        with attach(first.id) as found:
            assert found is current_trajectory() is first
        with attach("no such id"):
            assert current_trajectory() is None
        assert current_trajectory() is second
    with attach(first.id) as found:
        assert found is None


def test_time_in_a_queue_is_queue_time(recorder, run):
    with recorder.trajectory("agent") as trajectory, trajectory.tool_call("search") as call, call.queued():
        time.sleep(0.02)
    assert tuples(run, "SELECT queue_seconds >= 0.02 FROM tool_calls") == [(True,)]


@pytest.mark.parametrize(
    ("text", "metadata", "failure"),
    [
        ("ERROR: no route", None, "ERROR: no route"),
        ("Traceback (most recent call last):\n  File x\nKeyError: 1\n", None, "KeyError: 1"),
        ("requests.ConnectionError: refused", None, "requests.ConnectionError: refused"),
        ('{"error": "quota"}', None, '{"error": "quota"}'),
        ("", {"run_status": "Timeout"}, "run_status: Timeout"),
        ("no output", {"api_request_error": "reset"}, "api_request_error: reset"),
        ("", {"is_error": True}, "is_error: true"),
        ("Error correction is a field of coding theory.", None, None),
        ("The log has one line: Error: disk full", None, None),
        ('{"error": null, "hits": 3}', {"error": None, "last_error": "", "is_error": False}, None),
        ("You moved.", {"success": False, "abs_error": 0.5, "status": "running", "parse_error": 0}, None),
    ],
)
def test_the_default_rule_for_a_reported_failure(text, metadata, failure):
    assert FailureRule().failure(text, metadata) == failure


def test_a_rule_of_the_users_own(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        trajectory.failure_rule = FailureRule("ALAS", {"exit_code": "[1-9].*"})
        for text, code in (("ALAS, no", 0), ("Error: none", 0), ("done", 2)):
            with trajectory.tool_call("run") as call:
                call.returned(text, metadata={"exit_code": code})
    assert tuples(run, "SELECT status, result, error FROM tool_calls ORDER BY position") == [
        ("error", "ALAS, no", "ALAS, no"),
        ("ok", "Error: none", None),
        ("error", "done", "exit_code: 2"),
    ]
