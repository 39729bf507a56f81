"""Calls one server's tools: the rate limit, the deadline, the session, and the retries that are safe."""

import asyncio
import random
import weakref
from typing import Any

import mcp_types

from rollscope.integrations.mcp.connection import Connection
from rollscope.integrations.mcp.faults import Fault
from rollscope.integrations.mcp.gym import Episode
from rollscope.integrations.mcp.limiter import Limiter
from rollscope.integrations.mcp.report import Report
from rollscope.integrations.mcp.results import check_size
from rollscope.integrations.mcp.servers import Server
from rollscope.integrations.mcp.settings import Settings
from rollscope.tracer import ToolCall, Trajectory

FIRST_BACKOFF_SECONDS = 0.5
# A handshake may outlast the calls that wait for it, so that a slow server still starts under a short `timeout`.
MIN_CONNECT_SECONDS = 60.0

_jitter = random.Random()  # The global generator belongs to training.


class ServerClient:
    def __init__(self, server: Server, settings: Settings, limiter: Limiter | None) -> None:
        self.server, self.settings, self._limiter = server, settings, limiter
        self.connect_timeout = max(settings.timeout, MIN_CONNECT_SECONDS)
        self._shared: dict[asyncio.AbstractEventLoop, Connection] = {}
        self._sessions: weakref.WeakKeyDictionary[Trajectory, Connection] = weakref.WeakKeyDictionary()
        self.episodes: weakref.WeakKeyDictionary[Trajectory, Episode] = weakref.WeakKeyDictionary()

    async def call(
        self,
        tool: mcp_types.Tool,
        arguments: dict[str, Any],
        meta: dict[str, Any],
        call: ToolCall,
        trajectory: Trajectory,
    ) -> mcp_types.CallToolResult:
        """Raises only `Fault`. The deadline covers connecting, calling and backing off, but not our own queue."""
        report, loop = Report(call, self.server), asyncio.get_running_loop()
        meta, remaining = {**meta, **report.trace_context()}, self.settings.timeout
        try:
            for retries in range(self.settings.max_retries + 1):
                started, queued_before = loop.time(), call.queued_seconds()
                try:
                    result = await self._attempt(tool.name, arguments, meta, report, trajectory, started + remaining)
                except Fault as fault:
                    report.attempted(fault)
                    pause = max(fault.retry_after or 0, FIRST_BACKOFF_SECONDS * 2**retries * _jitter.uniform(0.5, 1))
                    remaining -= loop.time() - started - (call.queued_seconds() - queued_before) + pause
                    if retries == self.settings.max_retries or remaining <= 0 or not self._may_retry(tool, fault):
                        raise
                    with report.phase("backoff"):
                        await asyncio.sleep(pause)
                else:
                    report.attempted(None)
                    check_size(result)
                    return result
            raise AssertionError("The last attempt returns or raises.")
        finally:
            report.finish()

    async def close(self) -> None:
        """Close this event loop's shared connection. That also happens by itself when the loop ends."""
        if connection := self._shared.pop(asyncio.get_running_loop(), None):
            connection.close()
            await asyncio.wait([connection.task])

    async def _attempt(
        self,
        tool: str,
        arguments: dict[str, Any],
        meta: dict[str, Any],
        report: Report,
        trajectory: Trajectory,
        deadline: float,
    ) -> mcp_types.CallToolResult:
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                with report.phase("connect"):
                    connection = await self._connect(trajectory)
                # Only now, or calls would pile up behind a slow handshake and then leave all at once.
                if self._limiter is not None:
                    left = deadline - asyncio.get_running_loop().time()
                    timeout.reschedule(None)
                    with report.phase("queue"):
                        await asyncio.sleep(await self._limiter.reserve())
                    timeout.reschedule(asyncio.get_running_loop().time() + left)
                    await connection.ready()  # It may have closed meanwhile.
                with report.phase("call"):
                    result: mcp_types.CallToolResult = await connection.call(tool, arguments, meta, report)
                    return result
        except TimeoutError:
            was_sent = report.last_phase == "call"
            summary = f"no {'answer' if was_sent else 'connection'} within {self.settings.timeout:g} s"
            raise Fault(summary, error_type="timeout", may_have_run=was_sent) from None

    async def _connect(self, trajectory: Trajectory) -> Connection:
        if episode := self.episodes.get(trajectory):
            await episode.start()
        connection = self._shared_connection() if self.settings.session == "shared" else self._session_of(trajectory)
        await connection.ready()
        return connection

    def _shared_connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        connection = self._shared.get(loop)
        if connection is None or connection.fault is not None:
            self._shared = {other: kept for other, kept in self._shared.items() if not other.is_closed()}
            connection = self._shared[loop] = Connection(
                self.server, stateful=False, connect_timeout=self.connect_timeout
            )
        return connection

    def _session_of(self, trajectory: Trajectory) -> Connection:
        connection = self._sessions.get(trajectory)
        if connection is not None and connection.fault is not None and connection.was_open:
            # A new session would be a new episode, with nothing to tell the model so.
            summary = f"this rollout's session is lost ({connection.fault.summary})"
            raise Fault(summary, connection.fault.detail, error_type="session_lost", may_have_run=False)
        if connection is None or connection.fault is not None:
            connection = self._sessions[trajectory] = self._open_session(trajectory)
            trajectory.on_end(connection.close)
        return connection

    def _open_session(self, trajectory: Trajectory) -> Connection:
        episode = self.episodes.get(trajectory)
        client_info = episode.client_info if episode else None
        return Connection(self.server, stateful=True, connect_timeout=self.connect_timeout, client_info=client_info)

    def _may_retry(self, tool: mcp_types.Tool, fault: Fault) -> bool:
        safe, hints = self.settings.retry_safe, tool.annotations
        if safe is None:
            safe = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        return fault.is_transient and (
            not fault.may_have_run or (safe if isinstance(safe, bool) else tool.name in safe)
        )
