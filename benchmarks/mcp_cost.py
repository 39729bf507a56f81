"""Client CPU for each MCP call: PYTHONPATH=tests python benchmarks/mcp_cost.py

A tool that does nothing is called 8 at a time. The server is another process, and is not counted. The recorder's
writer process is not counted either.
"""

import asyncio
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from fastmcp import Client
from fastmcp.mcp_config import RemoteMCPServer, StdioMCPServer

from rollscope.tracer import Recorder
from support.mcp_tools import TRANSPORTS, TestServer, load_tools, use

CALLS, AT_ONCE, REPEATS = 200, 8, 11


async def milliseconds_each(make_call, calls=CALLS, at_once=AT_ONCE):
    async def caller():
        for _ in range(calls // at_once):
            assert await make_call() == "hi"

    started = time.process_time()
    await asyncio.gather(*(caller() for _ in range(at_once)))
    return (time.process_time() - started) / calls * 1000


async def compare(server, directory):
    def new_client():
        return Client(
            (StdioMCPServer if server.transport == "stdio" else RemoteMCPServer)(**server.entry).to_transport()
        )

    async def bare(client):
        return (await client.call_tool_mcp("echo", {"text": "hi"})).content[0].text

    async def reconnecting(client):
        async with client:
            return await bare(client)

    with contextlib.redirect_stdout(io.StringIO()):
        echo = load_tools(directory, server.entry)["echo"]
    with Recorder(directory / server.transport) as recorder, recorder.trajectory("benchmark"):
        async with new_client() as lasting:
            ways = {"bare": lambda: bare(lasting), "ours": lambda: use(echo, text="hi")}
            _, *rounds = [
                {name: await milliseconds_each(way) for name, way in ways.items()} for _ in range(REPEATS + 1)
            ]
        # One at a time, since verl's client disconnected only when no call was in flight.
        shared = new_client()
        await reconnecting(shared)
        again = await milliseconds_each(lambda: reconnecting(shared), calls=40, at_once=1)
        await shared.close()

    bare_ms, ours_ms = (statistics.median(figures[name] for figures in rounds) for name in ways)
    ratios = [figures["ours"] / figures["bare"] for figures in rounds]
    ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{server.transport:<10}{bare_ms:>10.2f} ms{ours_ms:>10.2f} ms   {ratio:<22}{again:>9.1f} ms")


def main():
    print(f"{'':<10}{'bare fastmcp':>13}{'rollscope':>13}   {'ratio':<22}{'reconnecting':>12}")
    for transport in TRANSPORTS:
        with tempfile.TemporaryDirectory() as scratch, TestServer(transport) as server:
            asyncio.run(compare(server, Path(scratch)))


if __name__ == "__main__":
    main()
