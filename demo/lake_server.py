"""Frozen Lake as an MCP server on loopback. Each session is one episode.

python -m rollscope.demo.lake_server PORT STALL_SECONDS
"""

import asyncio
import itertools
import sys
from typing import Any

from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.tools import ToolResult

from rollscope.demo.lake import STEPS, Cell

STALLED_CALL = 30  # Late enough for other rollouts to have something to show.


def create_server(stall_seconds: float) -> FastMCP:
    server, call_numbers = FastMCP("Frozen Lake"), itertools.count(1)

    @server.tool
    async def move(direction: str, context: Context) -> ToolResult:
        """Take one step: up, down, left or right."""
        if next(call_numbers) == STALLED_CALL:
            notice = f"The demo's lake server stalls this one call for {stall_seconds:g} s on purpose."
            print(notice, flush=True)
            await context.report_progress(0, stall_seconds, notice)
            await asyncio.sleep(stall_seconds)

        if direction not in STEPS:
            raise ToolError("Go up, down, left or right.")
        meta: Any = context.request_context.meta if context.request_context else None
        cell = Cell.named(await context.get_state("cell") or (meta or {}).get("start", "A1"))
        if not cell.is_ice:
            raise ToolError("The game is over.")
        cell = cell.after(direction)
        await context.set_state("cell", cell.name)
        state = {"cell": cell.name, "game_over": not cell.is_ice, "won": cell.is_goal}
        return ToolResult(cell.describe(), structured_content=state)

    return server


if __name__ == "__main__":
    port, stall = int(sys.argv[1]), float(sys.argv[2])
    create_server(stall).run("http", host="127.0.0.1", port=port, show_banner=False, log_level="critical")
