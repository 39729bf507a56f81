"""A hang at any wait of any shape of loop is named with its line."""

import asyncio
import itertools
import sys
from contextvars import ContextVar

from rollscope.queries import Store, problems
from support import shapes
from support.runs import soon
from support.scripted import make_batch

_plan = ContextVar("plan")


async def test_a_hang_planted_at_each_wait_of_each_shape_is_named_with_its_line(model, tmp_path, run, monkeypatch):
    planted = {}

    async def pause():
        group, hangs_at, counter = _plan.get()
        if next(counter) == hangs_at:
            caller = sys._getframe(1)
            planted[group] = f"{caller.f_code.co_filename}:{caller.f_lineno} in {caller.f_code.co_qualname}"
            await asyncio.Event().wait()
        await asyncio.sleep(0)

    async def roll_out(worker, group, hangs_at):
        """Returns how often it paused."""
        _plan.set((group, hangs_at, counter := itertools.count()))
        await worker.generate_sequences(make_batch(["Find the harbour."], uid=[group]))
        return next(counter)

    monkeypatch.setattr(shapes, "pause", pause)
    hung = []
    for name, loop_class in shapes.SHAPES.items():
        worker = shapes.shape_worker(model, tmp_path, loop_class)
        waits = await roll_out(worker, name, None)
        hung += [asyncio.create_task(roll_out(worker, f"{name} {number}", number)) for number in range(waits)]
        # The next shape takes this one's name in verl's registry.
        await soon(lambda count=len(hung): len(planted) == count)  # noqa: B008

    store = Store(run)

    def all_are_named():
        store.refresh()
        found = problems(store, after=1)
        calls = [call for problem in found for call in problem.calls]
        return len(calls) == len(hung) and all(call.stack and call.cause == "waiting" for call in calls) and found

    found = await soon(all_are_named)
    groups = dict(store.connection.sql("SELECT trajectory_id, group_id FROM trajectories").fetchall())
    for task in hung:
        task.cancel()

    assert len(planted) > 40
    for problem in found:
        assert problem.details[0].endswith("pause")
        for call in problem.calls:
            caller = call.stack[next(index for index, frame in enumerate(call.stack) if frame.endswith("pause")) - 1]
            assert caller == planted.pop(groups[call.trajectory_id])
    assert planted == {}
    assert {call.kind for problem in found for call in problem.calls} == {"rollout", "tool", "generate"}
