"""Builds workers around a scripted server on any supported verl."""

import pytest
from verl.experimental.agent_loop import AgentLoopWorker

from rollscope.integrations import verl as traced
from rollscope.integrations.verl import versions


def since_verl(*release):
    return pytest.mark.skipif(release > versions.VERSION, reason=f"It needs verl {'.'.join(map(str, release))}.")


def make_worker(worker_class, config, server, reward_handles=None):
    if versions.VERSION >= (0, 8):
        return worker_class(config, server, None, reward_handles)
    # 0.7's worker makes its own client, unless a subclass has set one.
    with_client = type(worker_class.__name__, (worker_class,), {"server_manager": server})
    return with_client(config, [], None, reward_handles)


def stock_worker(*arguments):
    return make_worker(AgentLoopWorker, *arguments)


def traced_worker(*arguments):
    return make_worker(traced.TracedAgentLoopWorker, *arguments)


# For `ray.init`, beside the environment of `private_ray`.
LOCAL_RAY = {"address": "local", "num_cpus": 2, "include_dashboard": False, "object_store_memory": 100_000_000}
