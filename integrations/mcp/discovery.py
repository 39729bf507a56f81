"""Lists servers' tools at start-up, from code that is not async."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import mcp_types

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.mcp.connection import Connection
from rollscope.integrations.mcp.faults import Fault
from rollscope.integrations.mcp.servers import Server

# Every worker asks at the same moment, which a rate limit may answer with a 429.
ATTEMPTS = 4
LONGEST_PAUSE = 30.0


def list_tools(servers: list[Server], timeout: float) -> dict[Server, list[mcp_types.Tool]]:
    """The connections live and die on an event loop of their own. One that outlived it would hang its next user."""

    async def ask_all() -> list[list[mcp_types.Tool] | str]:
        return await asyncio.gather(*(_ask(server, timeout) for server in servers))

    with ThreadPoolExecutor(max_workers=1) as thread:  # The caller's thread may be running a loop already.
        answers = thread.submit(lambda: asyncio.run(ask_all())).result()
    if problems := [answer for answer in answers if isinstance(answer, str)]:
        raise ConfigError("\n".join(problems))
    return {server: tools for server, tools in zip(servers, answers, strict=True) if not isinstance(tools, str)}


async def _ask(server: Server, timeout: float) -> list[mcp_types.Tool] | str:
    """The server's tools, or what to tell the user."""
    attempt = 0
    while True:
        connection = Connection(server, stateful=False, connect_timeout=timeout)
        try:
            await connection.ready()
            return connection.tools
        except Fault as fault:
            attempt += 1
            pause = fault.retry_after or 0.1 * 2**attempt
            is_hopeless = not fault.is_transient or fault.error_type in ("timeout", "server_exited")
            if is_hopeless or attempt == ATTEMPTS or pause > LONGEST_PAUSE:
                return f"{server.file}: mcpServers.{server.name} at {server.address}: {fault}\n{_advice(server, fault)}"
        finally:
            connection.close()
            await asyncio.wait([connection.task])
        await asyncio.sleep(pause)


def _advice(server: Server, fault: Fault) -> str:
    if server.transport == "stdio":
        return 'Check "command", "args" and "cwd". The server gets only PATH, HOME and what is in "env".'
    if fault.error_type in ("401", "403"):
        return 'Check the credential in "headers" or "auth_token".'
    return f'Start the server, or correct "url" and "type" (it was tried as "{server.transport}").'
