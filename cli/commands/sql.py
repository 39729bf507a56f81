"""rollscope sql"""

from pathlib import Path

import click

from rollscope.cli.common import BadInput, directory_argument, open_store
from rollscope.cli.formats import FORMATS
from rollscope.queries import QueryError
from rollscope.queries.console.user_sql import run_query


@click.command()
@directory_argument
@click.argument("query")
@click.option("--format", "output_format", type=click.Choice(list(FORMATS)), default="table", show_default=True)
def sql(directory: Path, query: str, output_format: str) -> None:
    """Run a DuckDB query over the views. `SHOW TABLES` lists them, and `DESCRIBE turns` gives one's columns."""
    store = open_store(directory)
    try:
        for line in FORMATS[output_format](run_query(store, query)):
            click.echo(line)
    except QueryError as error:
        store.recover_from(error)  # Damage that a later row met is then named too.
        raise BadInput(error) from None
