"""The `rollscope` command. Exit status: 0 fine, 1 something was found, 2 wrong use or unreadable input."""

import importlib
import pkgutil

import click

from rollscope.cli import commands

# A trailing underscore lets a module be named after a keyword.
_MODULES = {module.name.removesuffix("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}


class _LazyGroup(click.Group):
    """Imports only the command that is asked for, so that `stuck` does not wait for what `export` needs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (name := _MODULES.get(cmd_name)) is None:
            return None
        command: click.Command = getattr(importlib.import_module(f"{commands.__name__}.{name}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollscope")
def main() -> None:
    """A flight recorder for verl agent rollouts. DIR is one run, or a folder of runs."""
