"""MCP servers that nobody here wrote, and the examples that use them: `make test-outside`."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from verl.workers.rollout.replica import TokenOutput

from rollscope.demo.runner import free_port, is_listening
from rollscope.integrations.verl import TracedAgentLoopWorker
from support.mcp_tools import load_tools, use
from support.runs import eventually, one, tuples
from support.scripted import call, load_tokenizer, make_batch, make_config

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".venv" / "outside"
EVERYTHING = str(INSTALLED / "everything/node_modules/.bin/mcp-server-everything")


@contextmanager
def listening(command, port, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        eventually(lambda: is_listening(port))
        yield
    finally:
        process.kill()
        process.wait()


async def test_server_everything(tmp_path, recorder, run):
    # Over stdio only: its HTTP transports cannot be told to listen on loopback alone.
    tools = load_tools(tmp_path, {"command": EVERYTHING, "args": ["stdio"]})
    texts = await asyncio.gather(*(use(tools["echo"], recorder, message=str(number)) for number in range(50)))
    assert texts == [f"Echo: {number}" for number in range(50)]

    await use(tools["get-tiny-image"], recorder)
    await use(tools["get-structured-content"], recorder, location="Chicago")
    await use(tools["trigger-long-running-operation"], recorder, duration=1, steps=4)
    await use(tools["get-sum"], recorder, a="not a number")

    def recorded(tool):
        return one(run, f"FROM tool_calls WHERE tool = '{tool}'")

    assert "image" in [block["type"] for block in recorded("get-tiny-image")["metadata"]["content"]]
    assert "temperature" in recorded("get-structured-content")["metadata"]["structuredContent"]
    assert [event["attributes"]["progress"] for event in recorded("trigger-long-running-operation")["events"]][:3] == [
        1,
        2,
        3,
    ]
    assert recorded("get-sum")["status"] == "error"


async def test_server_time(tmp_path, recorder, run):
    tools = load_tools(tmp_path, {"command": str(INSTALLED / "time/bin/mcp-server-time")})
    answer = await use(
        tools["convert_time"], recorder, source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"
    )
    assert "T21:00" in json.loads(answer)["target"]["datetime"]
    assert (await use(tools["get_current_time"], recorder, timezone="Nowhere")).startswith("Error")
    assert tuples(run, "SELECT status FROM tool_calls ORDER BY started_at") == [("ok",), ("error",)]


class PathFinder:
    """A model server that reads the first lake in its prompt, and walks the shortest way across it."""

    def __init__(self, model):
        self.tokenizer, self.lakes = load_tokenizer(model), {}

    async def generate(self, request_id, *, prompt_ids, **_):
        text = self.tokenizer.decode(prompt_ids)
        first, _ = json.JSONDecoder().raw_decode(text[text.index('{"position"') :])
        lake = self.lakes[request_id] = tuple(first["grid"].split())
        action = self._path(lake)[text.count("<tool_response>")]
        return TokenOutput(
            token_ids=[*self.tokenizer.encode(call("lake_move", action=action)), self.tokenizer.eos_token_id]
        )

    @staticmethod
    def _path(lake):
        queue = deque([(0, 0, [])])
        while lake[queue[0][0]][queue[0][1]] != "G":
            row, column, path = queue.popleft()
            for action, down, right in (("DOWN", 1, 0), ("RIGHT", 0, 1), ("UP", -1, 0), ("LEFT", 0, -1)):
                if 0 <= row + down < 4 and 0 <= column + right < 4 and lake[row + down][column + right] != "H":
                    queue.append((row + down, column + right, [*path, action]))
        return queue[0][2]


async def test_the_frozen_lake_example_with_eval_protocols_gym(model, tmp_path, run, monkeypatch):
    example, port = shutil.copytree(ROOT / "examples/frozen_lake", tmp_path / "examples/frozen_lake"), free_port()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAKE_PORT", str(port))
    subprocess.run([sys.executable, example / "make_dataset.py", tmp_path], check=True)
    dataset = [row for row in pq.read_table("train.parquet").to_pylist()[:8] for _ in range(4)]
    overrides = {"R.multi_turn.tool_config_path": str(example / "tools.yaml"), "R.multi_turn.max_assistant_turns": 16}

    with listening([INSTALLED / "gym/bin/python", example / "serve.py"], port, env=os.environ):
        player = PathFinder(model)
        worker = TracedAgentLoopWorker(
            make_config(model, tmp_path, overrides | {"data.max_response_length": 4096}), player
        )
        batch = make_batch([row["prompt"] for row in dataset], extra_info=[row["extra_info"] for row in dataset])
        output = await worker.generate_sequences(batch)

    assert output.batch["rm_scores"].sum(-1).tolist() == pytest.approx([1.0] * 32)
    assert tuples(run, "SELECT DISTINCT end_reason, reward FROM trajectories") == [("env_done", 1.0)]
    assert 4 <= len(set(player.lakes.values())) <= 8  # The rollouts of a row share a lake.
