tools:
  - class_name: rollscope.integrations.verl.TracedMCPTool
    config:
      type: mcp
      session: mcp_gym
      timeout: 30
    mcp:
      mcp_servers_config_path: examples/frozen_lake/mcp_servers.json
