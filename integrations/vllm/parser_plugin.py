"""Makes `engine_kwargs.vllm.tool_parser_plugin` work.

`vllm serve` imports that file before it builds its OpenAI server. verl builds the same server without doing so.
"""

import functools
import importlib.util
import socket
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wrapt

from rollscope.integrations.errors import ConfigError, suggest
from rollscope.integrations.patching import Wrapper, wrap_family
from rollscope.tracer.text import describe_error

ENGINE_KWARGS = "actor_rollout_ref.rollout.engine_kwargs.vllm"
PLUGIN_KEY = f"{ENGINE_KWARGS}.tool_parser_plugin"


@functools.cache
def install() -> None:
    """In the process that starts the servers. It imports neither vLLM nor verl's server code by itself."""
    wrapt.register_post_import_hook(
        lambda module: wrap_family(module.vLLMReplica, launch_servers=_launch_servers),
        "verl.workers.rollout.vllm_rollout.vllm_async_server",
    )


def engine_settings(rollout_config: Any) -> dict[str, Any]:
    """verl hands each key to vLLM as a flag, for which a dash is as good as an underscore."""
    settings: Mapping[str, Any] = (rollout_config.get("engine_kwargs") or {}).get("vllm") or {}
    return {key.replace("-", "_"): value for key, value in settings.items()}


async def _launch_servers(original: Wrapper, replica: Any, /, *args: Any, **kwargs: Any) -> Any:
    from rollscope.integrations.actors import extend_actor

    if engine_settings(replica.config).get("tool_parser_plugin"):
        replica.server_class = extend_actor(replica.server_class, LoadsParserPlugin)
    return await original(replica, *args, **kwargs)


class LoadsParserPlugin:
    """A mixin for verl's `vLLMHttpServer`."""

    async def run_server(self, args: Any) -> Any:
        if args.tool_parser_plugin:
            load_plugin(args.tool_parser_plugin, args.tool_call_parser)
        return await super().run_server(args)  # type: ignore[misc]


def check_file(plugin: object) -> Path:
    """All that can be checked without importing vLLM."""
    path = Path(str(plugin)).expanduser()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path} on {socket.gethostname()}: {error.strerror}. Correct +{PLUGIN_KEY}. Every node "
            f"needs the file, and a relative path starts at {Path.cwd()}."
        ) from None
    if path.suffix != ".py":
        raise ConfigError(f"{path} is no .py file. Correct +{PLUGIN_KEY}.")
    try:
        compile(source, path, "exec")
    except (SyntaxError, ValueError) as error:
        raise _failed(path, error) from error
    return path


def load_plugin(plugin: str, parser: str | None) -> None:
    """As vLLM's own `import_tool_parser`, which only logs a failure. `parser` is the name that has to exist after."""
    path = check_file(plugin)
    known = set(registered_parsers())
    # vLLM looks a parser up by its module's name. The file's own name might hide a real module, as json.py would.
    spec: Any = importlib.util.spec_from_file_location(f"rollscope_vllm_plugin_{path.stem.replace('.', '_')}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise _failed(path, error) from error
    if parser and parser not in (names := registered_parsers()):
        if added := sorted(set(names) - known):
            advice = f"It registers {', '.join(added)}. Pass +{ENGINE_KWARGS}.tool_call_parser={added[0]}."
        else:
            advice = f'Decorate its class with @ToolParserManager.register_module("{parser}").'
        raise ConfigError(f"{path} does not register the tool parser {parser}. {advice}")


def check_builtin(parser: str) -> None:
    if parser not in (names := registered_parsers()):
        raise ConfigError(
            f"vLLM has no tool parser {parser}. {suggest(parser, names)} One of your own needs +{PLUGIN_KEY}=FILE."
        )


def registered_parsers() -> list[str]:
    home = "vllm.tool_parsers"
    if importlib.util.find_spec(home) is None:
        home = "vllm.entrypoints.openai.tool_parsers"  # as in vLLM 0.12
    manager = importlib.import_module(home).ToolParserManager
    return [*manager.tool_parsers, *getattr(manager, "lazy_parsers", ())]


def _failed(path: Path, error: BaseException) -> ConfigError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    where = f", line {lines[-1]}" if lines else ""
    return ConfigError(f"The tool parser plugin {path}{where} failed to load: {describe_error(error)}")
