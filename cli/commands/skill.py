"""rollscope skill"""

from importlib import resources

import click


@click.command()
def skill() -> None:
    """Print a short guide for coding agents. Save it as SKILL.md where your agent keeps its skills."""
    click.echo(resources.files("rollscope.cli").joinpath("SKILL.md").read_text(encoding="utf-8"), nl=False)
