"""One token bucket for all of a job's workers, in a small Ray actor."""

import asyncio
import hashlib
from typing import Any

import ray

from rollscope.integrations.mcp.clock import running_timeout
from rollscope.integrations.mcp.limiter import TokenBucket
from rollscope.integrations.mcp.servers import Server
from rollscope.tracer.losses import logger

ANSWER_TIMEOUT = 60.0  # The first answer includes the start of the actor's process.


class JobLimiter:
    """Outside a Ray job there is only this process, and the bucket is local."""

    def __init__(self, server: Server, rate: float, burst: int) -> None:
        self._rate, self._burst = rate, burst
        self._local = TokenBucket(rate, burst)
        identity = repr((server.url, server.command, server.headers, rate, burst))
        self._name = f"rollscope_rate_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        self._actor: asyncio.Future[Any] | None = None

    async def reserve(self) -> float:
        if not ray.is_initialized():
            return await self._local.reserve()
        if self._actor is None or self._actor.get_loop() is not asyncio.get_running_loop():
            self._actor = asyncio.get_running_loop().run_in_executor(None, self._find_actor)
        actor = self._actor
        try:
            async with running_timeout(ANSWER_TIMEOUT):
                return float(await (await asyncio.shield(actor)).reserve.remote())
        except (ray.exceptions.RayError, TimeoutError, ValueError) as error:
            if self._actor is actor:  # The actor dies with the worker that made it. The next call makes another.
                logger.warning(
                    "rollscope: the job's rate limiter failed, so waiting calls use this worker's: %r", error
                )
                self._actor = None
            return await self._local.reserve()

    def _find_actor(self) -> Any:
        name = f"{self._name}_{ray.get_runtime_context().get_job_id()}"
        return (
            ray.remote(TokenBucket).options(name=name, get_if_exists=True, num_cpus=0).remote(self._rate, self._burst)
        )
