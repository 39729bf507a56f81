"""Imports count each model call and tool call once, and give a status only on evidence."""

import json

import pytest

from support.exported import invoke
from support.runs import tuples

START = 1_760_000_000_000_000_000
USAGE = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 70, "gen_ai.usage.output_tokens": 7}
CHAT = {"gen_ai.operation.name": "chat"}


def span(number, parent, during, attributes, *, scope="app", error=None):
    return scope, {
        "traceId": "cd" * 16,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}",
        "name": f"span {number}",
        "startTimeUnixNano": START + during[0] * 10**6,
        "endTimeUnixNano": START + during[1] * 10**6,
        "attributes": attributes,
        "status": {"code": 2, "message": error} if error else {},
    }


def tool(name, **more):
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **more}


def said(*messages, direction="input"):
    return {f"gen_ai.{direction}.messages": json.dumps([{"role": role, "parts": parts} for role, *parts in messages])}


@pytest.fixture
def imported(tmp_path):
    def load(*spans):
        scopes = [{"scope": {"name": scope}, "spans": [one]} for scope, one in (span(1, 0, (0, 999), {}), *spans)]
        (file := tmp_path / "trace.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": scopes}]}))
        assert invoke("import", file, "--into", tmp_path / "runs").exit_code == 0
        assert tuples(tmp_path / "runs", "SELECT count(*) FROM spans") == [(len(spans) + 1,)]
        return lambda query: tuples(tmp_path / "runs", query)

    return load


def test_spans_around_one_model_call_are_one_turn(imported):
    request = json.dumps({"contents": [{"role": "user", "parts": [{"text": "Tides?"}]}]})
    arguments = {"gcp.vertex.agent.tool_call_args": '{"port": "Brest"}', "gcp.vertex.agent.tool_response": "high"}
    query = imported(
        span(2, 1, (1, 90), USAGE | {"gcp.vertex.agent.llm_request": request}),
        span(3, 2, (2, 89), {"http.method": "POST"}),
        span(4, 3, (3, 20), CHAT, error="429"),
        span(5, 3, (21, 40), CHAT),
        span(6, 2, (50, 60), tool("tides", **arguments)),
        span(7, 2, (61, 62), tool("(merged tools)")),
    )
    assert query("SELECT status, prompt_tokens, output_tokens, prompt_text FROM turns ORDER BY turn") == [
        ("error", None, None, None),
        ("ok", 70, 7, "user\nTides?\n"),
    ]
    assert query("SELECT turn, tool, arguments, result FROM tool_calls") == [(1, "tides", '{"port": "Brest"}', "high")]


def test_a_span_around_several_replies_adds_no_tokens(imported):
    total = USAGE | {"gen_ai.usage.output_tokens": 14}
    query = imported(span(2, 1, (1, 90), total), span(3, 2, (2, 9), USAGE), span(4, 2, (10, 19), USAGE))
    assert query("SELECT count(*), sum(output_tokens) FROM turns") == [(2, 14)]


@pytest.mark.parametrize(("scope", "turns"), [("sdk", 1), ("app", 2)])
def test_two_instrumentations_of_one_request_are_one_turn(imported, scope, turns):
    query = imported(span(2, 1, (1, 90), USAGE), span(3, 1, (2, 89), USAGE, scope=scope))
    assert query("SELECT count(*) FROM turns") == [(turns,)]


def test_a_call_through_mcp_is_one_call_and_a_sub_agent_is_a_context(imported):
    query = imported(
        span(2, 1, (1, 9), CHAT),
        span(3, 1, (10, 50), tool("sea_ask")),
        span(4, 3, (11, 49), {"mcp.method.name": "tools/call", "gen_ai.tool.name": "ask"}, error="refused"),
        span(5, 4, (12, 19), CHAT),
        span(6, 4, (20, 29), tool("grep")),
        span(7, 1, (60, 69), CHAT),
    )
    assert query("SELECT turn, context, parent_turn FROM turns ORDER BY turn") == [
        (0, 0, None),
        (1, 1, None),
        (2, 0, 0),
    ]
    assert query("SELECT turn, tool, error FROM tool_calls ORDER BY turn") == [
        (0, "sea_ask", "refused"),
        (1, "grep", None),
    ]


def test_what_a_tools_span_lacks_comes_from_the_messages(imported):
    written = {"type": "tool_call", "id": "c1", "name": "tides", "arguments": {"port": "Brest"}}
    answer = {"type": "tool_call_response", "id": "c1", "response": "high"}
    query = imported(
        span(2, 1, (1, 9), CHAT | said(("user", "Tides?")) | said(("assistant", written), direction="output")),
        span(3, 1, (10, 19), tool("tides")),
        span(4, 1, (20, 29), CHAT | said(("user", "Tides?"), ("assistant", written), ("user", answer))),
    )
    ((arguments, delivered),) = query("SELECT arguments, delivered FROM tool_calls")
    assert (json.loads(arguments), delivered) == ({"port": "Brest"}, "high")
    assert query("SELECT prompt_text FROM turns WHERE turn = 1") == [("tool\nhigh\n",)]


LONG = "High water at Brest is at six, and low water at noon."


@pytest.mark.parametrize(
    ("result", "shown", "findings"),
    [
        ('{"output": {"tide": "high", "m": 6.1}}', '{"tide":"high","m":6.1}', []),
        ('{"tide": "\\u00e9tale", "late": null}', "{'tide': 'étale', 'late': None}", []),
        ('{"output": "a\\nb"}', '{"result": "a\\nb"}', []),
        (f"content='{LONG}' name='tides'", LONG, []),
        (LONG, LONG[:30], ["cut_result"]),
        ('{"tide": "high", "m": 6.1}', '{"tide": "low", "why": "The tool was not asked."}', ["undelivered_result"]),
    ],
)
def test_a_result_counts_as_shown_however_it_is_spelled(imported, result, shown, findings):
    query = imported(
        span(2, 1, (1, 9), CHAT | said(("user", "Tides?"))),
        span(3, 1, (10, 19), tool("tides", **{"output.value": result})),
        span(4, 1, (20, 29), CHAT | said(("user", "Tides?"), ("assistant", "Looking."), ("tool", shown))),
    )
    assert query("SELECT kind FROM findings") == [(kind,) for kind in findings]


def step(name, result=None):
    answer = "" if result is None else f"\nuser\n<tool_response>\n{result}\n</tool_response>\nassistant\n"
    return f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>{answer}'


def dump(tmp_path, *outputs, **more):
    lines = [{"input": "Go.", "output": text, "score": 1, "uid": f"g_0_{n}"} | more for n, text in enumerate(outputs)]
    (file := tmp_path / "1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return invoke("import", file, "--into", tmp_path / "runs")


@pytest.mark.parametrize(
    ("carried", "outcome"),
    [
        (step("a", "[gone]") + step("b", "Error: no"), ("error", "Error: no")),  # a sliding window
        (step("b", "two"), ("ok", "two")),  # a summary, which keeps only the last reply
        (step("a", "[gone]") + step("b", "[gone]"), ("lost", None)),
        ("", ("lost", None)),
    ],
)
def test_the_call_before_a_compression_gets_its_result_from_the_next_sequence(tmp_path, carried, outcome):
    dump(tmp_path, step("a", "one") + step("b"), carried + step("c"))
    assert tuples(tmp_path / "runs", "SELECT turn, tool, status, result FROM tool_calls ORDER BY turn") == [
        (0, "a", "ok", "one"),
        (1, "b", *outcome),
        (2, "c", "dropped", None),
    ]


@pytest.mark.parametrize("result", ["(truncated)...tail", "head...(truncated)", "head...(truncated)...tail", "whole"])
def test_a_result_that_verl_cut_is_marked(tmp_path, result):
    dump(tmp_path, step("a", result) + "Done.")
    marked = tuples(tmp_path / "runs", "SELECT extras ->> 'truncated' FROM tool_calls")
    assert marked == [(None if result == "whole" else "true",)]


@pytest.mark.parametrize("score", ["good", None, {"acc": 1}, [1, 0]])
def test_a_score_that_is_no_number_is_reported(tmp_path, score):
    output = dump(tmp_path, "Done.", score=score).output
    assert "1.jsonl, line 1: the score is not a number" in output
    assert "1 scores are no numbers" in output
    assert tuples(tmp_path / "runs", "SELECT reward FROM trajectories") == [(None,)]
