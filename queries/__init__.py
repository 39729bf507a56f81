"""The reading side: runs as DuckDB views, and typed answers to common questions. See docs/queries.md."""

from rollscope.queries.replay import Replay, load_replay
from rollscope.queries.store import QueryError, Store, connect
from rollscope.queries.stuck import OpenCall, stuck_calls
from rollscope.tracer.layout import RunError

__all__ = ["OpenCall", "QueryError", "Replay", "RunError", "Store", "connect", "load_replay", "stuck_calls"]
