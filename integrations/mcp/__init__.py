"""An MCP client for training loads. It knows nothing of verl. See docs/mcp.md."""
