"""The `--limit` option of commands that print a list."""

from collections.abc import Sequence
from typing import TypeVar

import click

T = TypeVar("T")

limit_option = click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Print only the first N.")


def first(items: Sequence[T], limit: int | None, name: str) -> Sequence[T]:
    """What is left out is said on stderr, so that JSON on stdout stays JSON."""
    if limit is not None and len(items) > limit:
        click.echo(f"(These are {limit:,} of {len(items):,} {name}. Raise --limit for more.)", err=True)
    return items[:limit]
