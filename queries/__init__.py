"""The reading side: runs as DuckDB views, and typed answers to common questions. See docs/queries.md."""

from rollscope.queries.replay import Replay, load_replay
from rollscope.queries.store import QueryError, Store, connect
from rollscope.queries.stuck import problems, stuck_calls
from rollscope.tracer.diagnosis import OpenCall, Problem
from rollscope.tracer.layout import RunError

__all__ = [
    "OpenCall",
    "Problem",
    "QueryError",
    "Replay",
    "RunError",
    "Store",
    "connect",
    "load_replay",
    "problems",
    "stuck_calls",
]
