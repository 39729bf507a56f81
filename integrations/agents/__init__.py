"""Recording for agent frameworks that put a chat gateway between the agent and the model. See docs/agents.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollscope.integrations.agents.uni_agent.adapter import TracedUniAgent as TracedUniAgent


def __getattr__(name: str) -> Any:
    """Loaded on first use, since a job has at most one of these frameworks installed."""
    if name != "TracedUniAgent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.uni_agent.adapter").TracedUniAgent
