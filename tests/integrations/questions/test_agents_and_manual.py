"""The MCP server, a scan on Ray, and every example of docs/questions.md and of the skill."""

import json
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.exceptions import ToolError

from rollscope.demo.private_ray import ray_environment
from support.exported import invoke
from support.runs import rollscope, tuples

MANUAL = (Path(__file__).parents[3] / "docs/questions.md").read_text()
BLOCK = re.compile(r"(?s)```(\w+) ?(\S*)\n(.*?)```")
LABELS = "SELECT trajectory_id, name, value::TEXT, source, note FROM labels ORDER BY ALL"


def test_the_manuals_examples(run, rollouts, endpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, name, text in sorted(BLOCK.findall(MANUAL), key=lambda block: not block[1]):  # The files come first.
        text = text.replace("$ID", rollouts.right[0][:12])
        if name:
            Path(name).write_text(text)
        elif language == "sql":
            assert tuples(run, text), text
        elif language != "json":  # The next test starts that server.
            for line in text.splitlines():
                result = invoke(*shlex.split(line)[1:])
                assert (result.exit_code, bool(result.stdout)) == (0, True), (line, result.output)
    assert [
        json.loads(line)["trajectory_id"] for line in Path("good.jsonl").read_text().splitlines()
    ] == rollouts.right[:1]
    assert tuples(run, "SELECT count(*) FROM labels WHERE source = 'check' AND value = 'true'") == [(4,)]

    query, check = (text for *_, text in BLOCK.findall(invoke("skill").stdout))
    assert tuples(run, query)[0][1:3] == ("fetch", 4)
    Path("skill.py").write_text(check)
    assert invoke("scan", run, "skill.py").exit_code == 0


async def test_an_mcp_client_gets_from_the_tool_that_fails_most_to_one_of_its_calls(run, rollouts, tmp_path):
    (config,) = (text for language, _, text in BLOCK.findall(MANUAL) if language == "json")
    arguments = ["-m", "rollscope.cli", *json.loads(config)["mcpServers"]["rollscope"]["args"]]
    async with Client(StdioTransport(sys.executable, arguments, cwd=str(tmp_path), keep_alive=False)) as client:

        async def ask(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content[0].text

        assert all(tool.annotations.read_only_hint for tool in await client.list_tools())
        assert "error" in json.loads(await ask("describe"))["views"]["tool_calls"]
        query = "SELECT tool, trajectory_id, turn FROM tool_calls ORDER BY count(error) OVER (PARTITION BY tool) DESC"
        tool, rollout, turn = json.loads(await ask("sql", query=f"-- Which tool fails most?\n{query}"))["rows"][0]
        shown = await ask("show", trajectory_id=rollout, turns=[turn, turn])
        assert tool == "fetch"
        assert all(text in shown for text in ("call fetch", '{"page":', "HTTP 503"))

        assert "2 of 40 rows" in json.loads(await ask("sql", query="FROM messages", limit=2))["left_out"]
        assert len(await ask("sql", query="SELECT repeat('x', 9999) FROM range(999)", limit=999)) < 21_000
        assert {hit["trajectory_id"] for hit in json.loads(await ask("search", pattern="give up"))["hits"]} == set(
            rollouts.giving_up
        )
        assert "failed_call" in await ask("findings")
        assert "stuck" in await ask("stuck")
        for query in ("DROP VIEW turns", f"FROM read_text('{__file__}')"):
            with pytest.raises(ToolError, match="This tool"):
                await ask("sql", query=query)


@pytest.mark.long
def test_a_scan_on_ray_gives_equal_labels(run, rollouts, tmp_path):
    files = {name: text for _, name, text in BLOCK.findall(MANUAL) if name.startswith("checks.")}
    files["checks.py"] += "\n@check\ndef inverse(rollout):\n    return 1 / rollout.reward\n"
    files["checks.sql"] += "SELECT trajectory_id, count(*) AS said FROM messages GROUP BY ALL"
    copy = shutil.copytree(run, tmp_path / "copy/project/experiment")
    for name, text in files.items():
        (file := tmp_path / name).write_text(text)
        here = invoke("scan", run, file)
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray puts Unix sockets below it.
            there = rollscope("scan", copy, file, "--ray", env=ray_environment(Path(scratch)), timeout=600)
        assert (there.returncode, there.stdout) == (here.exit_code, here.stdout), there.stderr
    assert tuples(copy, LABELS) == tuples(run, LABELS)
    assert len(tuples(copy, LABELS)) == 28
