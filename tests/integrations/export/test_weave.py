"""Against a mock of what W&B documents for its agents endpoint. The hosted service is never contacted."""

import json

import pytest

from rollscope.integrations.export.settings import weave_destination
from support import exported
from support.exported import invoke, received_spans
from support.receivers import Answer, Receiver

KEY = "0123456789abcdef" * 2 + "01234567"
ACCOUNT = {"WANDB_API_KEY": KEY, "WANDB_ENTITY": "team"}


@pytest.fixture
def weave():
    def check_key(number, headers):
        return None if headers.get("wandb-api-key") == KEY else Answer(401, f"unknown key {headers['wandb-api-key']}")

    with Receiver(path="/agents/otel/v1/traces", script=check_key) as receiver:
        yield receiver


def test_the_request_has_what_the_agent_view_reads(run, rollouts, sample_spans, weave):
    other_receivers = {"OTEL_EXPORTER_OTLP_HEADERS": "x-collector-key=not-for-weave"}
    assert invoke("export", "weave", run, "--endpoint", weave.url, env=ACCOUNT | other_receivers).exit_code == 0
    assert received_spans(weave) == sample_spans
    assert "x-collector-key" not in weave.headers
    assert {(s["resource"]["wandb.entity"], s["resource"]["wandb.project"]) for s in weave.spans} == {
        ("team", "project")
    }

    spans = [span["attributes"] for span in weave.spans if span["trace_id"] == rollouts["compressed"]]
    assert {(span["gen_ai.conversation.id"], span["gen_ai.agent.name"]) for span in spans} == {
        (rollouts["compressed"], "tool_agent")
    }
    by_operation = {span.get("gen_ai.operation.name"): span for span in spans}
    assert {"invoke_agent", "chat", "execute_tool"} <= by_operation.keys()
    agent = by_operation["invoke_agent"]
    assert agent["weave.compaction.items_before"] > agent["weave.compaction.items_after"] == len(exported.QUESTION)
    assert agent["weave.compaction.summary"].startswith("sliding_window")
    assert json.loads(agent["gen_ai.input.messages"])[-1]["parts"] == [{"type": "text", "content": "Where is Ys?"}]
    assert by_operation["execute_tool"]["gen_ai.tool.call.result"] == exported.RESULT
    assert not any(KEY.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())

    invoke("export", "weave", run, "--endpoint", weave.url, "--project", "other", env=ACCOUNT)
    assert sum(span["resource"]["wandb.project"] == "other" for span in weave.spans) == len(sample_spans)


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"WANDB_API_KEY": "wrong-0123456789"}, "Check WANDB_API_KEY"),
        ({"WANDB_API_KEY": None}, "Set WANDB_API_KEY"),
        ({"WANDB_ENTITY": None}, "Set WANDB_ENTITY"),
        ({"WF_TRACE_SERVER_URL": None}, "--endpoint"),
    ],
)
def test_what_is_missing_or_rejected_gives_one_line(run, rollouts, weave, change, fix):
    result = invoke("export", "weave", run, env=ACCOUNT | {"WF_TRACE_SERVER_URL": weave.url} | change)
    (line,) = result.output.splitlines()
    assert (result.exit_code, weave.spans) == (2, [])
    assert fix in line
    assert "0123456789" not in line


def test_a_server_of_ones_own_is_found_from_its_base_url(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1/")
    assert weave_destination().endpoint == "http://127.0.0.1:1/traces/agents/otel/v1/traces"
