"""Finds the line on which a slow scorer waits. verl runs scorers in other processes, beyond the await chain."""

import asyncio
import contextvars
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rollscope.integrations.tasks import spawn
from rollscope.tracer import Reward
from rollscope.tracer.stuck.frames import coroutine_frames, variable_of
from rollscope.tracer.stuck.stacks import await_chain, every_task

FIRST_LOOK_SECONDS = 1.0
MAX_LOOK_INTERVAL = 30.0
ANSWER_TIMEOUT = 5.0
# What tells one rollout from another, on the V1 trainer and on the legacy one.
_IDENTITY = ("uid", "session_id", "priority")


class ScorerStacks:
    def __init__(self, actors: list[Any] | None) -> None:
        self._actors = [actor for actor in actors or () if hasattr(actor, "__ray_call__")]
        self._open: dict[Reward, tuple[str, ...]] = {}
        self._next_look: dict[Reward, float] = {}
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def watching(self, reward: Reward, dataset: Mapping[str, Any]) -> Iterator[None]:
        self._open[reward] = tuple(str(dataset[key]) for key in _IDENTITY if key in dataset)
        self._next_look[reward] = time.time() + FIRST_LOOK_SECONDS
        if self._actors and (self._task is None or self._task.done()):
            self._task = spawn(self._look_while_needed(), contextvars.Context())
        try:
            yield
        finally:
            del self._open[reward], self._next_look[reward]

    async def _look_while_needed(self) -> None:
        while self._open:
            await asyncio.sleep(FIRST_LOOK_SECONDS)
            now = time.time()
            if any(now >= due for due in self._next_look.values()):
                for reward in self._open:
                    age = now - (reward.row.started_at or 0) / 1e6
                    self._next_look[reward] = now + min(age, MAX_LOOK_INTERVAL)
                await asyncio.gather(*map(self._ask, self._actors))

    async def _ask(self, actor: Any) -> None:
        with suppress(Exception):  # An actor whose event loop is blocked does not answer.
            stacks = await asyncio.wait_for(actor.__ray_call__.remote(_stacks_by_rollout), ANSWER_TIMEOUT)
            for reward, identity in self._open.items():
                reward.remote_stack = stacks.get(identity, reward.remote_stack)


def _stacks_by_rollout(_actor: object) -> dict[tuple[str, ...], list[str]]:
    """Runs in a reward actor, in a thread beside its event loop."""
    stacks = {}
    for task in every_task():
        batches = (variable_of(frame, "data") for frame in coroutine_frames(task.get_coro()))
        if columns := next((batch.non_tensor_batch for batch in batches if hasattr(batch, "non_tensor_batch")), None):
            stacks[tuple(str(columns[key][-1]) for key in _IDENTITY if key in columns)] = await_chain(task)
    return stacks
