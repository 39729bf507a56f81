"""Describes a run and the public interface as plain data, so that a later release can be compared with an earlier."""

import dataclasses
import importlib.util
import inspect
import json
import re
from pathlib import Path

import click

from rollscope.cli import main
from rollscope.integrations.mcp.settings import Settings
from rollscope.integrations.verl.options import Options
from rollscope.queries import connect

PACKAGES = ("rollscope.tracer", "rollscope.queries", "rollscope.integrations.verl")
FUNCTIONS = ("rollscope.tracer.raw.decode", "rollscope.queries.audit.trained_sequences")
MODULES = ("rollscope.integrations.verl.preflight", "rollscope.integrations.verl.record_all")


def rows_by_view(directory, views=None):
    with connect(directory) as database:
        return {
            view: [json.loads(row) for (row,) in database.sql(f"SELECT to_json(row) FROM {view} AS row").fetchall()]
            for view in views or [name for (name,) in database.sql("SHOW TABLES").fetchall()]
        }


def public_names(directory):
    """One line for each name, parameter, flag, option, column and page."""
    names = {f"module {name}" for name in MODULES if importlib.util.find_spec(name)}
    exported = [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    for path in (*exported, *FUNCTIONS):
        module, _, name = path.rpartition(".")
        names.update(_python_names(path, getattr(importlib.import_module(module), name)))
    names.update(_command_names("rollscope", main))
    names.update(f"option +rollscope.{field.name}" for field in dataclasses.fields(Options))
    names.update(f"mcp setting {field.name}" for field in dataclasses.fields(Settings))
    with connect(directory) as database:
        for (view,) in database.sql("SHOW TABLES").fetchall():
            names.update(
                f"column {view}.{name} {kind}" for name, kind, *_ in database.sql(f"DESCRIBE {view}").fetchall()
            )
    app = Path(importlib.util.find_spec("rollscope.dashboard.app").origin).read_text()
    return names | {f"page /{path}" for path in re.findall(r'url_path="(\w+)"', app)}


def _python_names(path, value):
    yield f"name {path}"
    if inspect.isclass(value):
        if dataclasses.is_dataclass(value):
            yield from (f"name {path}.{field.name}" for field in dataclasses.fields(value))
        own = {name for cls in value.__mro__ if cls.__module__.startswith("rollscope.") for name in vars(cls)}
        for name in own:
            if not name.startswith("_") or (name == "__init__" and path.endswith(("Recorder", "Store", "Tool"))):
                yield from _python_names(f"{path}.{name}", getattr(value, name))
    elif inspect.isfunction(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            yield f"parameter {path}({parameter.name})"
            if is_positional:
                yield f"parameter {path}({parameter.name}) at {position}"
            if parameter.default is not parameter.empty:
                yield f"parameter {path}({parameter.name}) is optional"


def _command_names(path, command):
    yield f"command {path}"
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"flag {path} {flag}" for flag in (*option.opts, *option.secondary_opts))
            yield from (f"flag {path} {option.opts[0]} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from _command_names(f"{path} {name}", command.get_command(None, name))
