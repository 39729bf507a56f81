SELECT
    step, trajectory_id, turn, position, status, left(error, 400) AS error, left(arguments, 400) AS arguments,
    -- A model can make up any number of tool names.
    CASE WHEN status NOT IN ('unknown_tool', 'malformed') THEN tool END AS tool,
    audit.signature(coalesce(error, '')) AS signature
FROM stored.tool_calls
WHERE status NOT IN ('ok', 'running')
