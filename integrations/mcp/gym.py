"""One episode of an Eval Protocol MCP-Gym. Moves go over MCP. Seeding, reward and termination go over plain HTTP."""

import asyncio
import uuid
from typing import Any

import httpx2

from rollscope.integrations.mcp.clock import running_timeout
from rollscope.integrations.mcp.faults import Fault
from rollscope.integrations.mcp.http import network_fault, ssl_context, status_fault
from rollscope.integrations.mcp.servers import Server
from rollscope.integrations.mcp.settings import Settings

# MCP-Gym takes the seed 0 for no seed, which would give each rollout of a group a different world.
SEED_FOR_ZERO = 2**31 - 1


class Episode:
    def __init__(self, server: Server, seed: int | None, settings: Settings) -> None:
        self.server, self._settings = server, settings
        self._seed = SEED_FOR_ZERO if seed == 0 else seed
        self._id = uuid.uuid4().hex
        self._lock = asyncio.Lock()
        self.first_observation: Any = None
        self.total_reward = 0.0

    @property
    def client_info(self) -> dict[str, Any]:
        """The gym finds an episode by this, not by the MCP session. Without it, every move gets a new world."""
        return {"_extra": {"session_id": self._id, "seed": self._seed}}

    async def start(self) -> None:
        """Create and seed the episode, once."""
        async with self._lock:
            if self.first_observation is None:
                try:
                    await self._request("initial_state")  # Resetting an episode that does not exist yet does nothing.
                    await self._request("reset_session", {"seed": self._seed})
                    self.first_observation = await self._request("initial_state")
                except Fault as fault:
                    raise fault.before_the_call() from None

    async def advance(self) -> tuple[float, dict[str, Any]]:
        """The reward since the last look, and the episode's status. The total also covers a look that failed."""
        async with self._lock:
            status = await self._request("status")
            try:
                total = float(status["total_reward"])
            except (KeyError, TypeError, ValueError):
                raise Fault("/control/status has no total_reward", str(status)[:1000]) from None
            reward, self.total_reward = total - self.total_reward, total
            return reward, status

    async def _request(self, endpoint: str, body: object = None) -> Any:
        """All of these are safe to repeat, as an episode is reset only before its first move."""
        retries = 0
        try:
            async with running_timeout(self._settings.timeout):
                while True:
                    try:
                        return await self._request_once(endpoint, body)
                    except Fault as fault:
                        if not fault.is_transient or retries == self._settings.max_retries:
                            raise
                        await asyncio.sleep(fault.retry_after or 0.1 * 2**retries)
                        retries += 1
        except TimeoutError:
            summary = f"no answer from /control/{endpoint} within {self._settings.timeout:g} s"
            raise Fault(summary, error_type="timeout") from None

    async def _request_once(self, endpoint: str, body: object) -> Any:
        url = httpx2.URL(self.server.url)
        url = url.copy_with(path=f"{url.path.rstrip('/').rpartition('/')[0]}/control/{endpoint}")
        headers = {**dict(self.server.headers), "mcp-session-id": self._id}
        try:
            async with httpx2.AsyncClient(verify=ssl_context(), timeout=None) as client:
                response = await client.request("POST" if body else "GET", url, json=body, headers=headers)
        except httpx2.RequestError as error:
            raise network_fault(error) from None
        if not response.is_success:
            fault = status_fault(response, response.content, had_session=False)
            fault.summary += f" from /control/{endpoint}"
            raise fault
        try:
            return response.json()
        except ValueError:
            raise Fault(f"/control/{endpoint} did not answer in JSON", response.text[:1000]) from None
