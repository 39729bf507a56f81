"""Real verl training on a CPU: a tiny model learns Frozen Lake through an MCP server."""
