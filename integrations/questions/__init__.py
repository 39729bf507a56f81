"""Users' own questions, put through outside systems: a judge model, a Ray cluster, and coding agents over MCP."""
