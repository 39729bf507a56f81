"""Starts `mcp_server`, and makes verl tools of it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import yaml

from rollscope.demo.runner import free_port, is_listening
from rollscope.integrations.verl import versions
from rollscope.integrations.verl.tools.tool_config import accept_mcp_entries
from support.runs import eventually

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
TRANSPORTS = ["stdio", "http", "sse"]


class TestServer:
    __test__ = False

    def __init__(self, transport):
        self.transport, self.port, self.process = transport, free_port(), None

    @property
    def entry(self):
        """For an mcpServers file."""
        if self.transport == "stdio":
            return {"command": sys.executable, "args": ["-P", SCRIPT, "stdio"]}
        return {"url": f"http://127.0.0.1:{self.port}/{'sse' if self.transport == 'sse' else 'mcp'}"}

    def start(self):
        if self.transport != "stdio":
            command = [sys.executable, "-P", SCRIPT, self.transport, str(self.port)]
            self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
            eventually(lambda: is_listening(self.port))
        return self

    def kill(self, *_):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def set_faults(self, by_method):
        httpx2.post(f"http://127.0.0.1:{self.port}/faults", json=by_method, trust_env=False)

    __enter__, __exit__ = start, kill


def mcp_entry(directory, servers, class_name="TracedMCPTool", selected=None, **config):
    """An entry for a tool config. `servers` is one server's entry, or several by name."""
    servers = {"test": servers} if "url" in servers or "command" in servers else servers
    path = directory / "servers.json"
    path.write_text(json.dumps({"mcpServers": servers}))
    return {
        "class_name": class_name if "." in class_name else f"rollscope.integrations.verl.{class_name}",
        "config": {"type": "mcp", **config},
        "mcp": {"mcp_servers_config_path": str(path), "tool_selected_list": selected},
    }


def load_tools(directory, *arguments, **options):
    """By name, loaded as verl loads them."""
    path = directory / "tools.yaml"
    path.write_text(yaml.safe_dump({"tools": [mcp_entry(directory, *arguments, **options)]}))
    accept_mcp_entries()
    return {tool.name: tool for tool in versions.tool_registry().initialize_tools_from_config(str(path))}


async def use(tool, recorder=None, **arguments):
    """Call a tool as verl does, in a new trajectory if given a recorder. Returns the text for the model."""
    if recorder is not None:
        with recorder.trajectory("agent"):
            return await use(tool, **arguments)
    instance, _ = await tool.create()
    try:
        return (await tool.execute(instance, arguments))[0].text
    finally:
        await tool.release(instance)


async def other_tasks_end():
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, pending = await asyncio.wait(others, timeout=30)
        assert not pending
