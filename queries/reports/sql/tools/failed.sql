SELECT
    step, trajectory_id, turn, position, status, left(arguments, 400) AS arguments,
    IF(length(error) > 600, left(error, 300) || e'\n…\n' || right(error, 300), error) AS error,
    -- A model can make up any number of tool names.
    CASE WHEN status NOT IN ('unknown_tool', 'malformed') THEN tool END AS tool,
    audit.signature(coalesce(tool_calls.error, '')) AS signature
FROM stored.tool_calls
WHERE status NOT IN ('ok', 'running')
