"""Opens runs as DuckDB views, and follows them as they grow."""

from rollscope.queries.store.database import define_views
from rollscope.queries.store.extensions import Views, add_views
from rollscope.queries.store.store import QueryError, Store, connect

__all__ = ["QueryError", "Store", "Views", "add_views", "connect", "define_views"]
