"""Opens runs as DuckDB views, and follows them as they grow."""

from rollscope.queries.store.database import QueryError, Store, connect, define_views
from rollscope.queries.store.extensions import Views, add_views

__all__ = ["QueryError", "Store", "Views", "add_views", "connect", "define_views"]
