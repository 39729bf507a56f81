"""Time in which the worker stood still is not the server's. `time.sleep` stands for whatever blocks its event loop."""

import asyncio
import time

import pytest

from rollscope.integrations.mcp.clock import running_timeout
from rollscope.integrations.mcp.http import KEEPALIVE_SECONDS
from rollscope.integrations.mcp.limiter import LATE_SECONDS, CallQueue, TokenBucket
from support.mcp_tools import load_tools, use


async def while_blocked(calls, seconds, times=1, after_iterations=0):
    tasks = [asyncio.create_task(call) for call in calls]
    for _ in range(after_iterations):
        await asyncio.sleep(0)
    for _ in range(times):
        await asyncio.sleep(0.02 if times > 1 else 0)
        time.sleep(seconds)
    return await asyncio.gather(*tasks)


async def test_a_deadline_outlasts_a_pause_and_still_ends():
    answered = False
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with running_timeout(0.4):
            time.sleep(0.6)
            await asyncio.sleep(0.01)
            answered = True
            await asyncio.sleep(3600)
    assert answered


async def test_a_pause_longer_than_the_timeout_fails_no_call(server, tmp_path, recorder):
    echo = load_tools(tmp_path, server.entry, selected=["echo"], timeout=3, max_retries=0)["echo"]
    while await use(echo, recorder, text="up") != "up":  # A stdio server takes a while to start.
        pass
    calls = [use(echo, recorder, text=str(number), sleep=0.3) for number in range(10)]
    assert await while_blocked(calls, 3.2) == list(map(str, range(10)))
    await echo.client.close()


@pytest.mark.long
@pytest.mark.parametrize(("seconds", "times"), [(12, 1), (6, 5)])
@pytest.mark.parametrize("is_connected", [False, True])
async def test_long_pauses_among_a_hundred_calls(server, tmp_path, recorder, seconds, times, is_connected):
    echo = load_tools(tmp_path, server.entry, selected=["echo"], timeout=10)["echo"]
    if is_connected:
        await asyncio.gather(*(use(echo, recorder) for _ in range(30)))
    calls = [use(echo, recorder, text=str(number), sleep=0.3) for number in range(100)]
    assert await while_blocked(calls, seconds, times, after_iterations=8) == list(map(str, range(100)))
    await echo.client.close()


async def test_a_connection_that_the_server_closed_during_a_pause_runs_each_call_once(http_server, tmp_path, recorder):
    tools = load_tools(tmp_path, http_server.entry, selected=["echo", "times_run"], max_retries=0)
    await asyncio.gather(*(use(tools["echo"], recorder, sleep=0.2) for _ in range(30)))
    texts, tasks = [f"after idling {number}" for number in range(30)], []
    for text in texts:  # One for each iteration of the loop, so that the pause finds a call at every stage.
        tasks.append(asyncio.create_task(use(tools["echo"], recorder, text=text)))
        await asyncio.sleep(0)
    time.sleep(KEEPALIVE_SECONDS + 3.5)  # uvicorn closes an idle connection after 5 s.
    assert await asyncio.gather(*tasks) == texts
    assert {await use(tools["times_run"], recorder, text=text) for text in texts} == {"1"}
    await tools["echo"].client.close()


async def test_the_rate_limit_and_the_order_hold_after_a_pause():
    rate, starts = 40, {}
    bucket = TokenBucket(rate, 1)
    queues = [CallQueue(bucket, rate), CallQueue(bucket, rate)]  # as two workers of a job have

    async def start(number):
        await queues[number % 2].wait()
        starts[number] = time.monotonic()

    await while_blocked(map(start, range(50)), 1.5, after_iterations=3)
    for worker in (0, 1):
        assert [number for number in starts if number % 2 == worker] == list(range(worker, 50, 2))
    most_in_half_a_second = max(sum(0 <= at - first < 0.5 for at in starts.values()) for first in starts.values())
    assert most_in_half_a_second <= rate * (0.5 + LATE_SECONDS) + 1 + len(queues)


async def test_a_cancelled_call_leaves_the_queue():
    queue = CallQueue(TokenBucket(20, 1), 20)
    first, second, third = (asyncio.create_task(queue.wait()) for _ in range(3))
    await first
    second.cancel()
    await asyncio.wait_for(third, 30)
