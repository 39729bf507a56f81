SELECT
    step, CASE WHEN status NOT IN ('unknown_tool', 'malformed') THEN tool END AS tool, status,
    audit.signature(coalesce(error, '')) AS signature,
    count(*) AS count,
    max({trajectory_id: trajectory_id, turn: turn, error: left(error, 400), arguments: left(arguments, 400)}, 3) AS examples
FROM stored.tool_calls
WHERE status NOT IN ('ok', 'running')
GROUP BY ALL
