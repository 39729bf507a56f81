"""verl's tool loop, recorded with or without the traced manager."""

from typing import Any

from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop

from rollscope.integrations.verl.hooks.install import install_hooks


class TracedToolAgentLoop(ToolAgentLoop):
    """A `ToolAgentLoop` for an `agent_loop_config_path` file, or a base class for your own loop.

    On its own it records turns, tool calls and outputs. A loop is never told its reward or whether it is validation,
    so those need `TracedAgentLoopManager`. With both, nothing is recorded twice.
    """

    recorded_by_rollscope = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        install_hooks()
