"""What rollscope relies on in verl. It is checked at start-up, since a hook that has moved would record nothing."""

import inspect
from typing import Any

import verl

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.verl import versions

_LOOPS = "verl.experimental.agent_loop"
# For each class, its coroutine methods and the parameters that each must begin with.
HOOKS: dict[str, dict[str, tuple[str, ...]]] = {
    f"{_LOOPS}.AgentLoopManager": {"_init_agent_loop_workers": ()},
    f"{_LOOPS}.AgentLoopWorker": {
        "generate_sequences": ("batch",),
        "_run_agent_loop": ("sampling_params", "trajectory"),
        "_agent_loop_postprocess": ("output",),
        "_compute_score": (),
    },
    f"{_LOOPS}.AgentLoopBase": {"run": ("sampling_params",)},
    f"{_LOOPS}.ToolAgentLoop": {
        "_handle_pending_state": ("agent_data",),
        "_handle_generating_state": ("agent_data",),
        "_handle_processing_tools_state": ("agent_data",),
        "_call_tool": ("tool_call", "tools_kwargs", "agent_data"),
    },
    f"{_LOOPS}.tool_parser.ToolParser": {"extract_tool_calls": ("responses_ids", "tools")},
    "verl.tools.base_tool.BaseTool": {"create": (), "execute": ("instance_id", "parameters"), "release": ()},
    versions.CLIENT_CLASS: {"generate": ("request_id", "prompt_ids", "sampling_params")},
}
if versions.HAS_FUNCTION_TOOLS:
    HOOKS["verl.tools.function_tool.FunctionTool"] = {"call": ("parameters",)}
# Plain functions that rollscope calls or replaces.
FUNCTIONS = (
    f"{_LOOPS}.agent_loop.resolve_config_path",
    f"{versions.TOOL_REGISTRY}.initialize_tools_from_config",
    "verl.trainer.constants_ppo.get_ppo_ray_runtime_env",
    "verl.utils.config.validate_config",
)


def check() -> None:
    changes = [change for name, methods in HOOKS.items() for change in _changes(name, methods)]
    changes += [change for name in FUNCTIONS if (change := _absence(name))]
    if changes:
        raise ConfigError(
            f"This verl ({verl.__version__}) differs where rollscope hooks in, so it cannot be recorded: "
            f"{'; '.join(changes)}. Upgrade rollscope, or install one of verl {', '.join(versions.TESTED)}."
        )


def _absence(name: str) -> str | None:
    try:
        versions.load(name)
    except (ImportError, AttributeError) as error:
        return f"{name} cannot be imported ({error})"
    return None


def _changes(name: str, methods: dict[str, tuple[str, ...]]) -> list[str]:
    if absence := _absence(name):
        return [absence]
    cls = versions.load(name)
    found = {method: _change(getattr(cls, method, None), leading) for method, leading in methods.items()}
    return [f"{cls.__name__}.{method} {change}" for method, change in found.items() if change]


def _change(method: Any, leading: tuple[str, ...]) -> str | None:
    if method is None:
        return "is gone"
    if not inspect.iscoroutinefunction(method):
        return "is no coroutine"
    parameters = list(inspect.signature(method).parameters.values())[1:]
    for expected, parameter in zip(leading, [*parameters, *[None] * len(leading)], strict=False):
        if parameter is not None and parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            break  # Somebody else's wrapper, which passes everything on.
        if parameter is None or parameter.name != expected:
            return f"no longer begins with the parameters {', '.join(leading)}"
    return None
