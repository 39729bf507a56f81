import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from verl.tools import tool_registry

from rollscope.integrations.mcp.search import read_reply
from rollscope.integrations.verl.tools.tool_config import accept_mcp_entries
from support.mcp_tools import load_tools, use
from support.runs import one

HITS = [
    {"title": "It's [1]", "url": "https://a.test", "content": "Rate limit exceeded is an error."},
    {"title": "B", "snippet": "b"},
]
FORMATTED = "[1] It's [1]\nhttps://a.test\nRate limit exceeded is an error.\n\n[2] B\nb"
AS_TEXT = "Detailed Results:\n\nTitle: A\nURL: https://a.test\nContent: too many requests"


@pytest.mark.parametrize(
    ("reply", "text", "status", "total"),
    [
        (json.dumps({"query": "q", "results": HITS}), FORMATTED, "success", 2),
        (repr({"query": "q", "answer": None, "results": HITS}), FORMATTED, "success", 2),
        (json.dumps({"web": {"results": HITS}}), FORMATTED, "success", 2),
        (json.dumps({"answer": "Yes.", "results": HITS}), f"Answer: Yes.\n\n{FORMATTED}", "success", 2),
        (AS_TEXT, AS_TEXT, "success", 1),
        ('{"results": []}', "No results.", "success", 0),
        ("", "No results.", "success", 0),
        ('{"results": [], "detail": "No matching documents"}', "No results.", "success", 0),
        ("Standard error: a measure of spread.", "Standard error: a measure of spread.", "success", 1),
        ('{"title": "A", "url": "u", "content": "c", "items": []}', "[1] A\nu\nc", "success", 1),
        ('{"results": [], "error": "Rate limit exceeded"}', "Error: the search failed", "rate_limited", 0),
        ('{"detail": {"error": "This request exceeds your plan\'s usage limit."}}', "Error:", "rate_limited", 0),
        ("429 Too Many Requests", "Error:", "rate_limited", 0),
        ("Tavily API error: Invalid key", "Error:", "error", 0),
    ],
)
async def test_replies(http_server, tmp_path, recorder, run, reply, text, status, total):
    shown = await use(load_tools(tmp_path, http_server.entry, "TracedMCPSearchTool")["search"], recorder, query=reply)
    assert shown == text if status == "success" else shown.startswith(text)
    call = one(run, "FROM tool_calls")
    metrics = call["metadata"]
    assert (metrics["query_count"], metrics["status"], metrics["total_results"]) == (1, status, total)
    assert (call["status"], metrics["api_request_error"] is None) == (
        ("ok", True) if status == "success" else ("error", False)
    )
    assert metrics["content"][0]["text"] == reply


@pytest.mark.parametrize(
    ("tool", "arguments"), [("search", {"query": "q", "fault": "429"}), ("refuse", {"text": "rate limited"})]
)
async def test_a_rate_limit_outside_the_text_is_not_empty(http_server, tmp_path, recorder, run, tool, arguments):
    await use(
        load_tools(tmp_path, http_server.entry, "TracedMCPSearchTool", max_retries=0)[tool], recorder, **arguments
    )
    call = one(run, "FROM tool_calls")
    assert (call["status"], call["metadata"]["status"]) == ("error", "rate_limited")


keys = st.sampled_from(["results", "data", "error", "status", "title", "content", "answer"])
replies = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(keys, inner)
)


@given(st.lists(st.text() | replies.map(json.dumps) | replies.map(repr), max_size=3), replies)
def test_any_reply_gives_either_text_or_an_error(texts, structured):
    reply = read_reply(texts, structured)
    assert bool(reply.text) != bool(reply.error)


async def test_the_example(http_server, recorder, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    for name, value in {"URL": http_server.entry["url"], "TOOL": "search", "API_KEY": "a-test-key"}.items():
        monkeypatch.setenv(f"SEARCH_{name}", value)
    accept_mcp_entries()
    (search,) = tool_registry.load_all_tools("examples/search/tools.yaml", None)
    assert await use(search, recorder, query=json.dumps(HITS), fault="502x1") == FORMATTED
