"""rollscope for verl. See docs/verl.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollscope.integrations.verl.compressing_loop import CompressingAgentLoop as CompressingAgentLoop
    from rollscope.integrations.verl.compressing_loop import SummarizerAgentLoop as SummarizerAgentLoop
    from rollscope.integrations.verl.compressing_loop import ToolSlidingWindowAgentLoop as ToolSlidingWindowAgentLoop
    from rollscope.integrations.verl.context_managers import ContextManager as ContextManager
    from rollscope.integrations.verl.context_managers import ContextState as ContextState
    from rollscope.integrations.verl.manager import TracedAgentLoopManager as TracedAgentLoopManager
    from rollscope.integrations.verl.mcp_search_tool import TracedMCPSearchTool as TracedMCPSearchTool
    from rollscope.integrations.verl.mcp_tool import TracedMCPTool as TracedMCPTool
    from rollscope.integrations.verl.tool_loop import TracedToolAgentLoop as TracedToolAgentLoop
    from rollscope.integrations.verl.worker import TracedAgentLoopWorker as TracedAgentLoopWorker

# Loaded on first use: verl imports `preflight`, and with it this package, while it is itself being imported.
_MODULES = {
    "CompressingAgentLoop": "compressing_loop",
    "ContextManager": "context_managers",
    "ContextState": "context_managers",
    "SummarizerAgentLoop": "compressing_loop",
    "ToolSlidingWindowAgentLoop": "compressing_loop",
    "TracedAgentLoopManager": "manager",
    "TracedAgentLoopWorker": "worker",
    "TracedMCPSearchTool": "mcp_search_tool",
    "TracedMCPTool": "mcp_tool",
    "TracedToolAgentLoop": "tool_loop",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
