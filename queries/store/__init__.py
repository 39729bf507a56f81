"""Opens runs as DuckDB views, and follows them as they grow."""

from rollscope.queries.store.database import CHECKS, QueryError, Store, connect, define_views

__all__ = ["CHECKS", "QueryError", "Store", "connect", "define_views"]
