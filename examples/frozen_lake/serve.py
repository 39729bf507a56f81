"""Eval Protocol's Frozen Lake, on loopback. Run it in an environment of its own, as it needs an older MCP SDK."""

import os
import sys
from pathlib import Path

# Eval Protocol imports LiteLLM, which would download a price list, and can fail to import when that fails.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
import eval_protocol

# The gym imports its adapter as a top-level module.
sys.path.insert(0, str(Path(eval_protocol.__file__).parent / "mcp_servers" / "frozen_lake"))
from frozen_lake_mcp import FrozenLakeMcp

os.environ["PORT"] = os.environ.get("LAKE_PORT", "8000")
gym = FrozenLakeMcp()
gym.mcp.settings.host = "127.0.0.1"  # Its default is every interface.
gym.run(transport="streamable-http")
