tools:
  - class_name: rollscope.integrations.verl.TracedMCPSearchTool
    config:
      type: mcp
      rate_limit: 15 # calls a second, for the whole job
      timeout: 60
      retry_safe: true # a search changes nothing
    mcp:
      mcp_servers_config_path: examples/search/mcp_servers.json
      tool_selected_list: ["${oc.env:SEARCH_TOOL,tavily_search}"]
