"""The way from chat traffic to turns and calls, and what the adapters make of it. No framework is needed."""

import pytest

from rollscope.integrations.agents.chat import ChatRollout
from rollscope.integrations.agents.lightning_events import Event, record_events
from rollscope.integrations.agents.uni_agent import reports
from rollscope.integrations.agents.uni_agent.episode import Episode
from rollscope.tracer import Recorder
from support.runs import byte_tokenizer, one, tuples

TOKENIZER = byte_tokenizer()
TASK = {"role": "user", "content": "Count the files."}
CALLS = "SELECT turn, tool, source, status, result FROM tool_calls ORDER BY turn, position"


def calling(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "content": "Calling.", "tool_calls": calls}


def answer(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def ids(*messages):
    return TOKENIZER.encode("".join(f"{message['content']}\n" for message in messages)).ids


def exchange(chat, messages, reply, context="lead"):
    with chat.request(messages, ids(*messages), {}, context=context) as turn:
        turn.generated(ids(reply))
    chat.reply(turn, reply)


@pytest.fixture
def trajectory(run):
    return Recorder(run, tokenizer=TOKENIZER).trajectory("agent", step=1)


@pytest.mark.parametrize(
    "answers",
    [
        [answer("wc", "three files"), answer("ls", "a.py b.py c.py")],
        [answer("new-1", "a.py b.py c.py"), answer("new-2", "three files")],
    ],
)
def test_a_call_is_open_from_its_reply_to_the_request_that_answers_it(run, trajectory, answers):
    chat = ChatRollout(trajectory)
    exchange(chat, [TASK], reply := calling("ls", "wc", "rm"))
    exchange(chat, [{"role": "user", "content": "Something else."}], calling(), context="helper")
    assert tuples(run, "SELECT DISTINCT status FROM tool_calls") == [("running",)]
    exchange(chat, [TASK, reply, *answers], calling())
    assert tuples(run, CALLS) == [
        (0, "ls", "inferred", "ok", "a.py b.py c.py"),
        (0, "wc", "inferred", "ok", "three files"),
        (0, "rm", "inferred", "dropped", None),
    ]
    assert tuples(run, "SELECT tool FROM tool_calls WHERE delivered = result ORDER BY 1") == [("ls",), ("wc",)]


@pytest.mark.parametrize("has_toolbox", [True, False])
def test_a_reported_call_takes_the_inferred_ones_place(run, trajectory, has_toolbox):
    episode = Episode(trajectory)
    if has_toolbox:
        episode.take(reports.ToolboxOpened())
    exchange(episode.chat, [TASK], calling("ls", "wc"))
    episode.take(reports.CallStarted("key", "ls", {}))
    episode.take(reports.CallEnded("key", "slow", reports.Failure("timeout", "slow")))
    episode.take(reports.Ended(chains=[reports.Chain(ids(TASK), ids(calling()), [1] * 9, None, {})], reward=0.5))
    assert tuples(run, CALLS) == [(0, "ls", "observed", "timeout", "slow"), (0, "wc", "inferred", "dropped", None)]
    assert tuples(run, "SELECT status, reward FROM trajectories") == [("ok", 0.5)]


def test_a_failed_episode_ends_what_it_left_open(run, trajectory):
    episode = Episode(trajectory)
    exchange(episode.chat, [TASK], calling("ls"))
    episode.take(reports.Ended(reports.Failure.of(OSError("no sandbox"))))
    assert tuples(run, CALLS) == [(0, "ls", "inferred", "cancelled", None)]
    assert one(run, "FROM trajectories")["error"] == "OSError: no sandbox"


def model_request(at, messages, reply, output_ids=None):
    choice = {"message": reply, "token_ids": output_ids or ids(reply), "finish_reason": "stop"}
    response = {"prompt_token_ids": ids(*messages), "choices": [choice]}
    return Event("model_request", at, {"request": {"messages": messages}, "response": response, "latency_ms": 500})


@pytest.mark.parametrize(
    ("is_respelled", "merges", "rows", "findings"),
    [(False, True, 1, []), (True, True, 2, [("split_rollout", 1, len(ids(TASK)) + 8)]), (True, False, 2, [])],
)
def test_lightnings_rows_split_where_ids_do_not_extend(run, trajectory, is_respelled, merges, rows, findings):
    reply = calling("ls")
    events = [
        model_request(101, [TASK], reply, [*ids(reply)[:-1], 0] if is_respelled else None),
        model_request(103, [TASK, reply, answer("ls", "a.py b.py c.py")], calling()),
        Event("reward", 104, {"value": 1}),
    ]
    record_events(trajectory, events, 105, merges=merges)
    trajectory.end()
    assert tuples(run, "SELECT count(*), sum(trained_tokens) FROM segments") == [(rows, 18)]
    assert tuples(run, "SELECT kind, turn, token FROM findings") == findings
    assert tuples(run, "SELECT epoch(started_at), epoch(ended_at) FROM tool_calls") == [(101, 102.5)]
    assert tuples(run, "SELECT reward, end_reason FROM trajectories") == [(1, "answered")]


def test_an_open_call_shows_where_the_runner_waits(trajectory):
    episode = Episode(trajectory)
    exchange(episode.chat, [TASK], calling("ls"))
    episode.take(reports.Waiting("runner", ["agent.py:7 in run"], "process 12 on b"))
    episode.take(reports.Waiting("framework", ["framework.py:9 in _run_session"]))
    (call,) = episode.chat.open_calls()
    assert (call.task, call.remote_stack) == (None, ["agent.py:7 in run"])
    assert "process 12 on b" in call.progress
    episode.take(reports.Waiting("runner", []))
    assert call.remote_stack == ["framework.py:9 in _run_session"]
