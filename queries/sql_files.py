"""Finds the SQL that each folder keeps in its own sql/. "reports/tools/stats" is reports/sql/tools/stats.sql."""

import functools
import re
from pathlib import Path

_QUERIES = Path(__file__).parent


class Sql(str):
    """The text of a query that was put together in Python, where a file's name would otherwise go."""


def sql_folder(room: str) -> Path:
    return (_QUERIES.parent if room == "maintenance" else _QUERIES) / room / "sql"


@functools.cache
def read_sql(name: str) -> str:
    """`#include other` stands for the text of the file with that name."""
    room, _, path = name.partition("/")
    text = (sql_folder(room) / f"{path}.sql").read_text(encoding="utf-8")
    return re.sub(r"#include ([\w/]+)", lambda match: read_sql(match[1]), text)
