"""A real MCP server that misbehaves on request: python mcp_server.py stdio|http|sse [PORT]"""

import asyncio
import base64
import collections
import io
import json
import os
import sys
from typing import Literal

import mcp_types
import uvicorn
from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.server.dependencies import get_http_request
from fastmcp.tools import ToolResult
from PIL import Image
from pydantic import BaseModel
from starlette.responses import JSONResponse, PlainTextResponse

server = FastMCP("test", list_page_size=4)
runs = collections.Counter()
episodes = {}


@server.tool
async def echo(text: str = "", sleep: float = 0, repeat: int = 1, fault: str = "") -> ToolResult:
    """`fault` is for `Faults` below."""
    runs[text] += 1
    await asyncio.sleep(sleep)
    return ToolResult(text * repeat)


@server.tool(annotations={"readOnlyHint": True})
async def look(text: str = "", fault: str = "") -> str:
    runs[text] += 1
    return text


@server.tool
async def times_run(text: str) -> int:
    return runs[text]


@server.tool
async def refuse(text: str) -> str:
    raise ToolError(text)


@server.tool
async def die(text: str = "") -> str:
    print(f"fatal: {text} {os.environ.get('SERVICE_TOKEN', '')}", file=sys.stderr, flush=True)
    os._exit(3)


@server.tool
async def count(context: Context) -> int:
    number = (await context.get_state("count") or 0) + 1
    await context.set_state("count", number)
    return number


@server.tool
async def whoami(context: Context, fail: bool = False, fault: str = "") -> str:
    try:
        request = get_http_request()
        identity = f"{request.url} {dict(request.headers)}"
    except RuntimeError:
        identity = f"{sys.argv} {dict(os.environ)}"
    await context.info(identity)
    if fail:
        raise ToolError(identity)
    return identity


@server.tool
async def everything(context: Context) -> ToolResult:
    await context.report_progress(1, 2, "half way")
    await context.warning("a log line")
    await asyncio.sleep(0.05)
    png = io.BytesIO()
    Image.new("RGB", (3, 2)).save(png, "PNG")
    content = [
        mcp_types.TextContent(text="some text"),
        mcp_types.ImageContent(data=base64.b64encode(png.getvalue()).decode(), mime_type="image/png"),
        mcp_types.AudioContent(data="AAAA", mime_type="audio/wav"),
        mcp_types.ResourceLink(name="notes", uri="file:///notes"),
        mcp_types.EmbeddedResource(resource=mcp_types.TextResourceContents(uri="file:///a", text="embedded")),
    ]
    return ToolResult(content, {"answer": 42}, meta={"request_meta": dict(context.request_context.meta)})


class Point(BaseModel):
    x: int


@server.tool
async def typed(points: list[Point], limit: int | None = None, mode: Literal["a", "b"] = "a") -> str:
    return repr((points, limit, mode))


@server.tool
async def search(query: str, fault: str = "") -> ToolResult:
    """Answers with its query, so that a test can choose the reply."""
    return ToolResult(query)


@server.tool
async def walk(context: Context) -> str:
    """A gym's move: three of them reach the goal."""
    episode = episodes[get_http_request().headers["x-episode"]]
    episode["steps"] += 1
    return f"world {episode['seed']} step {episode['steps']}"


@server.custom_route("/control/{endpoint}", methods=["GET", "POST"])
async def control(request):
    key, endpoint = request.headers["mcp-session-id"], request.path_params["endpoint"]
    if endpoint == "initial_state":
        return JSONResponse({"world": episodes.setdefault(key, {"seed": None, "steps": 0})["seed"]})
    if endpoint == "reset_session" and key in episodes:
        episodes[key] = {"seed": (await request.json())["seed"], "steps": 0}
    done = episodes[key]["steps"] >= 3
    return JSONResponse({"terminated": done, "truncated": False, "total_reward": float(done)})


class Faults:
    """Fails a call as its `fault` argument says: `STATUS`, `cut`, `drop` or `hang`, then `xN` for only N times.

    POST /faults sets the same for other methods, as in {"initialize": "503x1"}.
    """

    def __init__(self, app):
        self.app, self.by_method, self.seen = app, {}, collections.Counter()
        self.episode_of_session = {}

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self.app(scope, receive, send)
        body = b""
        while (event := await receive()).get("more_body"):
            body += event["body"]
        body += event.get("body", b"")
        message = json.loads(body or "{}")
        if scope["path"] == "/faults":
            self.by_method = message
            self.seen.clear()
            return await PlainTextResponse("")(scope, receive, send)

        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        parameters = message.get("params") or {}
        arguments = parameters.get("arguments") or {}
        fault, _, times = (arguments.get("fault") or self.by_method.get(message.get("method"), "")).partition("x")
        key = (message.get("method"), json.dumps(arguments))
        if fault and times:
            self.seen[key] += 1
        if not fault or self.seen[key] > int(times or 10**9):
            return await self.app(self._with_episode(scope), replay, self._noting_episode(parameters, send))
        return await self._fail(fault, scope, replay, send)

    async def _fail(self, fault, scope, receive, send):
        if fault.isdecimal():
            headers = {"Retry-After": "1"} if fault == "429" else {}
            body = f"refused {scope['query_string'].decode()} {dict(scope['headers']).get(b'authorization')}"
            await PlainTextResponse(body, int(fault), headers)(scope, receive, send)
        elif fault == "hang":
            await asyncio.sleep(3600)
        else:
            if fault == "cut":
                headers = [(b"content-type", b"application/json"), (b"content-length", b"999")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": b'{"jsonrpc": "2.0", "resu', "more_body": True})
            send.__self__.transport.abort()

    def _noting_episode(self, parameters, send):
        episode = parameters.get("clientInfo", {}).get("_extra", {}).get("session_id")

        async def note(event):
            if episode and (session := dict(event.get("headers", ())).get(b"mcp-session-id")):
                self.episode_of_session[session] = episode.encode()
            await send(event)

        return note

    def _with_episode(self, scope):
        episode = self.episode_of_session.get(dict(scope["headers"]).get(b"mcp-session-id"), b"")
        return {**scope, "headers": [*scope["headers"], (b"x-episode", episode)]}


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        print("A banner on stdout, as careless servers print.", flush=True)
        server.run("stdio", show_banner=False, log_level="critical")
    else:
        app = Faults(server.http_app(transport=sys.argv[1]))
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical", interface="asgi3")
