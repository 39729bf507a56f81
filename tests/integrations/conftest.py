import functools
from contextlib import ExitStack

import pytest

from support.mcp_tools import TRANSPORTS, TestServer


@pytest.fixture(scope="session")
def shared_server():
    """One server for each transport, for the tests that leave it alive."""
    with ExitStack() as running:
        yield functools.cache(lambda transport: running.enter_context(TestServer(transport)))


@pytest.fixture(params=TRANSPORTS)
def server(request, shared_server):
    return shared_server(request.param)


@pytest.fixture(params=["http", "sse"])
def remote_server(request, shared_server):
    yield shared_server(request.param)
    shared_server(request.param).set_faults({})


@pytest.fixture
def http_server(shared_server):
    return shared_server("http")
