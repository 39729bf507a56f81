"""MCP servers and MCP-Gyms as verl tools."""
