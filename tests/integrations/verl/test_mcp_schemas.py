"""Schemas that a chat template cannot render, tool lists that change, and an MCP SDK that is too old."""

import json
import shutil

import pytest
from transformers import AutoTokenizer
from verl.utils.dataset.rl_dataset import RLHFDataset

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.mcp import sdk
from rollscope.integrations.verl.tools.mcp_schema import fitted
from support.any_verl import since_verl, traced_worker
from support.mcp_tools import load_tools, mcp_entry, use
from support.scripted import ScriptedServer, make_batch, make_config

# Like gpt-oss's, it joins a default to a string, which fails for anything but text.
JOINS_DEFAULTS = (
    "{% for tool in tools or [] %}{% for name, item in tool.function.parameters.properties.items() %}"
    "{{ name }} ({{ item.description }}){% if item.default is defined %}{{ ' = ' + item.default }}{% endif %}\n"
    "{% endfor %}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def picky_model(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "picky")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = JOINS_DEFAULTS
    tokenizer.save_pretrained(directory)
    return directory


async def test_only_the_schema_that_the_template_cannot_render_is_simplified(picky_model, http_server, tmp_path):
    tools = [mcp_entry(tmp_path, http_server.entry, selected=["echo", "look"])]
    server = ScriptedServer(picky_model, {"go": ["Done."]})
    await traced_worker(make_config(picky_model, tmp_path, tools=tools), server).generate_sequences(make_batch(["go"]))
    prompt = server.tokenizer.decode(next(iter(server.prompts.values()))[0])
    assert "repeat (Default: 1.)" in prompt
    assert "text () = " in prompt


@since_verl(0, 8)
def test_the_dataset_keeps_its_rows(picky_model, http_server, tmp_path):
    load_tools(tmp_path, http_server.entry, selected=["echo"])
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "go"}]}))
    settings = {"R.multi_turn.tool_config_path": str(tmp_path / "tools.yaml"), "data.filter_overlong_prompts": True}
    config = make_config(picky_model, tmp_path, settings | {"data.filter_overlong_prompts_workers": None})
    dataset = RLHFDataset([str(rows)], AutoTokenizer.from_pretrained(picky_model), config.data)
    assert (len(dataset), len(dataset.tool_schemas)) == (1, 1)


def test_the_last_resort_is_what_a_native_tool_can_have():
    level = {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": 1}
    tool = {"function": {"name": "zoom", "parameters": {"properties": {"level": level}}}}
    plain = fitted(tool, lambda form: "anyOf" not in json.dumps(form))["function"]["parameters"]["properties"]
    assert plain == {"level": {"type": "integer", "description": "Default: 1."}}
    assert fitted(tool, lambda _: False) == tool


async def test_a_changed_tool_list_is_reported_once(http_server, tmp_path, recorder, caplog):
    caplog.set_level("WARNING", logger="rollscope")  # Importing vLLM raises the level of pytest's handler too.
    echo = load_tools(tmp_path, http_server.entry, selected=["echo"], timeout=77)["echo"]
    echo.client._known_tools = [tool for tool in echo.client._known_tools if tool.name != "look"]
    for _ in range(2):
        assert await use(echo, recorder, text="hi") == "hi"
        await echo.client.close()
    assert caplog.text.count("has added, removed or changed the tools 'look'.") == 1


def test_the_sdk_that_verls_lock_file_pins_is_refused_with_advice(http_server, tmp_path, monkeypatch):
    monkeypatch.setattr(sdk, "version", {"mcp": "1.27.2", "fastmcp": "4.2.10", "opentelemetry-sdk": "1.40.0"}.get)
    with pytest.raises(ConfigError, match=r"(?s)has mcp 1\.27\.2 .* add --with 'fastmcp.* opentelemetry-api==1\.40"):
        load_tools(tmp_path, http_server.entry)
