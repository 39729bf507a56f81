"""rollscope for verl. See docs/verl.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollscope.integrations.verl.loops.compressing_loop import CompressingAgentLoop as CompressingAgentLoop
    from rollscope.integrations.verl.loops.compressing_loop import SummarizerAgentLoop as SummarizerAgentLoop
    from rollscope.integrations.verl.loops.compressing_loop import (
        ToolSlidingWindowAgentLoop as ToolSlidingWindowAgentLoop,
    )
    from rollscope.integrations.verl.loops.context_managers import ContextManager as ContextManager
    from rollscope.integrations.verl.loops.context_managers import ContextState as ContextState
    from rollscope.integrations.verl.loops.tool_loop import TracedToolAgentLoop as TracedToolAgentLoop
    from rollscope.integrations.verl.manager import TracedAgentLoopManager as TracedAgentLoopManager
    from rollscope.integrations.verl.tools.mcp_search_tool import TracedMCPSearchTool as TracedMCPSearchTool
    from rollscope.integrations.verl.tools.mcp_tool import TracedMCPTool as TracedMCPTool
    from rollscope.integrations.verl.worker import TracedAgentLoopWorker as TracedAgentLoopWorker

# Loaded on first use: verl imports `preflight`, and with it this package, while it is itself being imported.
_MODULES = {
    "CompressingAgentLoop": "loops.compressing_loop",
    "ContextManager": "loops.context_managers",
    "ContextState": "loops.context_managers",
    "SummarizerAgentLoop": "loops.compressing_loop",
    "ToolSlidingWindowAgentLoop": "loops.compressing_loop",
    "TracedAgentLoopManager": "manager",
    "TracedAgentLoopWorker": "worker",
    "TracedMCPSearchTool": "tools.mcp_search_tool",
    "TracedMCPTool": "tools.mcp_tool",
    "TracedToolAgentLoop": "loops.tool_loop",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name].startswith("tools.mcp"):
        from rollscope.integrations.mcp.sdk import require_sdk

        require_sdk()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
