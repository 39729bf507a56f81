"""The `rollscope` command. Exit status: 0 fine, 1 something was found, 2 wrong use or unreadable input."""

import click

from rollscope.cli.demo import demo
from rollscope.cli.sql import sql
from rollscope.cli.stuck import stuck
from rollscope.cli.ui import ui
from rollscope.cli.watch import watch


@click.group(commands=[demo, sql, stuck, ui, watch], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollscope")
def main() -> None:
    """A flight recorder for verl agent rollouts. DIR is one run, or a folder of runs."""
